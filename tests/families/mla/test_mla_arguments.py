"""What the library and the CPU path refuse. The library answers through `explain`, which needs no GPU."""

from functools import partial

import pytest
import torch

import attngen
from attngen import mla

FP8 = torch.float8_e4m3fn


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


ints, floats, packed = (partial(zeros, dtype=dtype) for dtype in (torch.int32, torch.float32, torch.uint8))

PAGED = {"cache": zeros(4, 16, 1, 576), "page_table": ints(2, 2), "kv_lens": ints(2) + 3}
ROTATION = {"rope": (floats(8, 32), floats(8, 32)), "q_pe": zeros(2, 3, 4, 64)}
CALLS = {
    mla.append: {"latent": zeros(2, 3, 512), "k_pe": zeros(2, 3, 64)} | PAGED | ROTATION,
    mla.load: PAGED | {"count": 5},
    mla.decode: {"q": zeros(2, 3, 4, 576), "scale": 0.1, "causal": True} | PAGED,
    mla.sparse: {"q": zeros(3, 4, 576), "cache": PAGED["cache"], "indices": ints(3, 8), "scale": 0.1},
    mla.schedule: {"kv_lens": ints(2)},
}
NO_ROTATION, BY_SLOTS = (
    dict.fromkeys(ROTATION),
    {"page_table": None, "kv_lens": None, "slot_mapping": ints(2, 3)},
)


def faults(operations, *cases):
    """Each case is the name that the error must have, and a change; or a change of one argument alone."""
    cases = [case if isinstance(case, tuple) else (next(iter(case)), case) for case in cases]
    return [
        pytest.param(operation, *case, id=f"{operation.__name__}-{case[0]}")
        for operation in operations
        for case in cases
    ]


def shifted(*shape):
    return zeros(torch.Size(shape).numel() + 1)[1:].view(shape)


WITH_PAGES, ATTENDING = (mla.append, mla.load, mla.decode), (mla.decode, mla.sparse)
EVERYWHERE = [
    *faults(
        (*WITH_PAGES, mla.sparse),
        {"cache": zeros(4, 16, 2, 576)},
        {"cache": zeros(4, 16, 1, 576, dtype=torch.int8)},
        {"cache": packed(4, 16, 1, 576)},
        {"cache_scale": floats(1)},
        {"cache_scale": floats(2), "cache": zeros(4, 16, 1, 576, dtype=FP8)},
    ),
    *faults(
        WITH_PAGES,
        {"cache": zeros(4, 0, 1, 576)},
        {"page_table": ints(3, 2)},
        {"page_table": ints(2, 2).long()},
        {"kv_lens": ints(2).long()},
    ),
    *faults(
        [mla.append],
        {"latent": zeros(6, 512)},
        {"k_pe": zeros(2, 2, 64)},
        {"k_pe": zeros(2, 3, 64).half()},
        {"cache": zeros(4, 16, 1, 512)},
        {"cache": packed(4, 16, 1, 656), "latent": zeros(2, 3, 448)},
        {"k_pe": None, "cache": zeros(4, 16, 1, 512)},
        {"q_pe": zeros(2, 3, 4, 192)},
        {"q_pe_out": zeros(2, 3, 5, 64)},
        {"q_pe_out": zeros(2, 3, 4, 64), "q_pe": None},
        {"k_pe_out": zeros(2, 3, 32)},
        {"k_pe_out": zeros(2, 3, 64)} | NO_ROTATION,
        {"rope": None},
        {"rope": (floats(8, 33), floats(8, 33))},
        {"positions": ints(2, 4)},
        {"kv_lens": None},
        {"slot_mapping": ints(2, 3)},
        {"q_lens": ints(3)},
        ("latent", {"cu_seqlens_q": ints(3)}),
        ("positions", BY_SLOTS),
    ),
    *faults(
        [mla.load],
        {"count": -1},
        {"start": -1},
        {"dtype": FP8},
        {"out": zeros(5, 512)},
        {"out": zeros(4, 576)},
    ),
    *faults(
        ATTENDING,
        {"q": zeros(576)},
        {"rope_dim": 576},
        {"rope_dim": -64},
        {"cache": zeros(4, 16, 1, 512)},
        {"scale": 0.0},
        {"scale": 1e39},
        {"scale": 1e-50},
        {"softcap": -1.0},
        {"softcap": float("nan")},
        {"sinks": floats(5)},
        {"out": zeros(3, 4, 576)},
        {"out": zeros(7, 4, 512)},
        {"return_softmax": "both"},
    ),
    *faults(
        [mla.decode],
        {"schedule": ints(2)},
        {"max_seqlen_q": None, "cu_seqlens_q": ints(3), "q": zeros(6, 4, 576)},
    ),
    *faults(
        [mla.sparse],
        {"indices": ints(2, 8)},
        {"indices": ints(3, 8).long()},
        {"counts": ints(4)},
        {"extra_cache": PAGED["cache"]},
        {"extra_indices": ints(3, 8)},
        {"extra_counts": ints(3)},
        {"extra_cache": packed(4, 16, 1, 656), "extra_indices": ints(3, 8)},
    ),
    *faults([mla.schedule], {"kv_lens": ints(2, 1)}, {"out": ints(2)}),
]
ON_A_GPU = [
    *faults((*WITH_PAGES, mla.sparse), {"cache": shifted(4, 16, 1, 576)}),
    *faults(
        [mla.append],
        {"latent": shifted(2, 3, 512)},
        {"latent": zeros(2, 3, 520), "cache": zeros(4, 16, 1, 584)},
        {"k_pe": zeros(2, 3, 65)[..., :64]},
        {"k_pe_out": zeros(2, 1, 64).expand(2, 3, 64)},
        {"q_pe": shifted(2, 3, 4, 64)},
        {"cache": zeros(1, 16, 1, 576).expand(4, 16, 1, 576)},
    ),
    *faults([mla.load], {"out": shifted(5, 576)}, {"start": 2**31}),
]
BAD_VALUES = [
    *faults(
        [mla.decode],
        {"max_seqlen_q": 2, "cu_seqlens_q": torch.tensor([0, 3, 4]).int(), "q": zeros(6, 4, 576)},
        {"cu_seqlens_q": torch.tensor([0, 3, 7]).int(), "max_seqlen_q": 6, "q": zeros(6, 4, 576)},
    ),
    *faults(WITH_PAGES, {"page_table": ints(2, 2) + 4}, {"kv_lens": ints(2) + 33}),
    *faults(
        [mla.append], {"slot_mapping": ints(2, 3) + 64, "page_table": None, "kv_lens": None} | NO_ROTATION
    ),
    *faults(
        [mla.sparse],
        {"counts": ints(3) + 9},
    ),
    *faults((*WITH_PAGES, mla.sparse), {"cache_scale": floats(1), "cache": zeros(4, 16, 1, 576, dtype=FP8)}),
]


@pytest.fixture
def explain(library_dir):
    return partial(attngen.explain, sm=90)


@pytest.mark.parametrize("operation", CALLS, ids=lambda operation: operation.__name__)
def test_a_right_call_is_planned(explain, operation):
    assert all(name.startswith("mla") for name in explain(operation, **CALLS[operation]))
    assert explain(operation, **CALLS[operation])


def test_a_given_schedule_saves_its_launch(explain):
    without, given = (explain(mla.decode, **CALLS[mla.decode], schedule=x) for x in (None, ints(3)))
    assert [name for name in without if not name.startswith("mla_schedule")] == given != without


def test_the_kernels_of_a_plan_do_not_depend_on_how_many_teams_fit(explain):
    def planned(tokens):
        return explain(mla.decode, **CALLS[mla.decode] | {"q": zeros(2, tokens, 64, 576)})

    assert planned(1) == planned(70) != planned(81)


def test_both_pools_may_be_packed(explain):
    pools = {"cache": packed(4, 16, 1, 656), "extra_cache": packed(9, 1, 656), "extra_indices": ints(3, 2)}
    [kernel] = explain(mla.sparse, **CALLS[mla.sparse] | pools)
    assert "packed" in kernel


def test_other_widths_are_refused_with_those_that_exist(explain):
    with pytest.raises(ValueError, match=r"512\+64.*got 448\+0"):
        explain(mla.sparse, zeros(3, 4, 448), zeros(9, 1, 448), ints(3, 8), scale=0.1, rope_dim=0)


@pytest.mark.parametrize(("operation", "named", "change"), EVERYWHERE + ON_A_GPU)
def test_the_library_names_a_bad_argument(explain, operation, named, change):
    with pytest.raises(ValueError, match=rf"\b{named}\b"):
        explain(operation, **CALLS[operation] | change)


@pytest.mark.parametrize(("operation", "named", "change"), EVERYWHERE + BAD_VALUES)
def test_the_cpu_path_names_a_bad_argument(operation, named, change):
    with pytest.raises(ValueError, match=rf"\b{named}\b"):
        operation(**CALLS[operation] | change)


@pytest.mark.parametrize(
    ("operation", "named", "change"),
    [
        *faults((*WITH_PAGES, mla.sparse), {"cache": None}),
        *faults(ATTENDING, {"q": None}, {"scale": None}),
        *faults([mla.decode, mla.load], {"page_table": None}, {"kv_lens": [3, 3]}),
        *faults([mla.sparse], {"indices": None}),
        *faults([mla.append], {"cache_scale": 0.5}, {"latent": None}),
    ],
)
def test_a_wrong_python_type_is_named(operation, named, change):
    with pytest.raises(TypeError, match=named):
        operation(**CALLS[operation] | change)
