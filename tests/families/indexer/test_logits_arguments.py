"""What the library and the CPU path refuse. The library answers through `explain`, which needs no GPU."""

import json
from functools import partial

import pytest
import torch

import attngen
from attngen import indexer
from attngen.compat import deep_gemm


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


ints, octets, fp8 = (partial(zeros, dtype=dtype) for dtype in (torch.int32, torch.uint8, torch.float8_e4m3fn))
FP4_Q, FP4_K = (octets(3, 8, 32), ints(3, 8)), (octets(9, 32), ints(9))
PAGING = {"cache": octets(4, 16, 1, 68), "page_table": ints(2, 2)}

CALLS = {
    indexer.logits: {"q": fp8(3, 8, 64), "k": (fp8(9, 64), zeros(9)), "weights": zeros(3, 8)}
    | {"starts": ints(3), "ends": ints(3)},
    indexer.paged_logits: PAGING | {"q": fp8(2, 3, 8, 64), "weights": zeros(6, 8), "kv_lens": ints(2) + 20},
    indexer.schedule: {"kv_lens": ints(2, 3)},
    indexer.quantize: {"x": zeros(3, 64)},
    indexer.append: PAGING | {"k": zeros(2, 3, 64), "kv_lens": ints(2) + 3},
    indexer.gather: PAGING | {"cu_seqlens_k": torch.tensor([0, 2, 5], dtype=torch.int32), "tokens": 5},
}


def faults(operation, *rows):
    return [
        pytest.param(operation, *row, id=f"{operation.__name__}-{row[0]}-{i}") for i, row in enumerate(rows)
    ]


REFUSED_EVERYWHERE = [
    *faults(
        indexer.logits,
        ("q", {"q": zeros(3, 8, 64)}),
        ("q", {"q": fp8(3, 8, 48)}),
        ("q", {"q": fp8(3, 65, 64), "weights": zeros(3, 65)}),
        ("q", {"q": fp8(1, 3, 8, 64)}),
        ("q_scales", {"q": FP4_Q[0], "k": FP4_K}),
        ("q_scales", {"q": (fp8(3, 8, 64), ints(3, 8))}),
        ("k", {"k": FP4_K}),
        ("k", {"k": (fp8(9, 32), zeros(9))}),
        ("k_scales", {"k": fp8(9, 64)}),
        ("k_scales", {"k": (fp8(9, 64), zeros(8))}),
        ("weights", {"weights": zeros(3, 7)}),
        ("weights", {"weights": zeros(3, 8, dtype=torch.float16)}),
        ("starts", {"starts": ints(3).long()}),
        ("ends", {"ends": ints(4)}),
        ("max_keys", {"max_keys": -1}),
        ("out_dtype", {"out_dtype": torch.float16}),
        ("out", {"out": zeros(3, 8)}),
        ("out", {"out": zeros(1, 9).expand(3, 9)}),
        ("out", {"out": zeros(3, 9), "max_keys": 5}),
        ("out", {"out": zeros(3, 9), "out_dtype": torch.bfloat16}),
    ),
    *faults(
        indexer.paged_logits,
        ("cache", {"cache": octets(4, 16, 1, 36)}),
        ("cache", {"cache": octets(4, 24, 1, 68)}),
        ("cache", {"cache": octets(4, 32, 1, 68)[:, ::2]}),
        ("page_table", {"page_table": ints(3, 2)}),
        ("kv_lens", {"kv_lens": ints(2, 2)}),
        ("kv_lens", {"kv_lens": ints(2).long()}),
        ("weights", {"weights": zeros(3, 2, 8)}),
        ("indices", {"indices": ints(2)}),
        ("schedule", {"schedule": ints(5, 3)}),
        ("schedule", {"schedule": ints(1, 2)}),
    ),
    *faults(
        indexer.schedule,
        ("next_n", {"kv_lens": ints(2)}),
        ("kv_lens", {"next_n": 2}),
        ("blocks", {"blocks": 0}),
        ("out", {"out": ints(5, 2), "blocks": 5}),
    ),
    *faults(
        indexer.quantize,
        ("x", {"x": zeros(3, 160)}),
        ("x", {"x": zeros(64)}),
        ("x", {"x": ints(3, 64)}),
        ("format", {"format": "int8"}),
    ),
    *faults(
        indexer.append,
        ("cache", {"cache": octets(4, 16, 1, 132)}),
        ("kv_lens", {"kv_lens": None}),
        ("slot_mapping", {"slot_mapping": ints(2, 3)}),
        ("slot_mapping", {"slot_mapping": ints(6), "page_table": None, "kv_lens": None}),
        ("k", {"cu_seqlens_q": ints(3)}),
    ),
    *faults(
        indexer.gather,
        ("tokens", {"tokens": -1}),
        ("page_table", {"cu_seqlens_k": ints(4)}),
        ("cu_seqlens_k", {"cu_seqlens_k": ints(0)}),
    ),
]
BAD_LAYOUTS = [
    *faults(
        indexer.logits,
        ("q", {"q": fp8(3, 8, 72)[..., :64]}),
        ("k", {"k": (fp8(9, 80)[:, 1:65], zeros(9))}),
        ("k_scales", {"k": (fp8(9, 64), zeros(10)[1:])}),
        ("out", {"out": zeros(9, 3).T}),
    ),
    *faults(indexer.paged_logits, ("cache", {"cache": octets(4, 1092)[:, :1088].view(4, 16, 1, 68)})),
]
ONE_TOKEN = {"q": fp8(2, 1, 8, 64), "weights": zeros(2, 8), "indices": ints(2)}
BAD_VALUES = [
    *faults(
        indexer.paged_logits,
        ("kv_lens", {"kv_lens": ints(2) + 33}),
        ("page_table", {"page_table": ints(2, 2) + 4}),
        ("indices", ONE_TOKEN | {"page_table": torch.tensor([[0, 1], [0, 2]], dtype=torch.int32)}),
    ),
    *faults(indexer.append, ("kv_lens", {"kv_lens": ints(2) + 33})),
    *faults(indexer.gather, ("cu_seqlens_k", {"tokens": 4})),
]


@pytest.mark.parametrize(("operation", "name", "changes"), REFUSED_EVERYWHERE + BAD_LAYOUTS)
def test_the_library_names_the_argument(library_dir, operation, name, changes):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        attngen.explain(operation, sm=90, **CALLS[operation] | changes)


@pytest.mark.parametrize(("operation", "name", "changes"), REFUSED_EVERYWHERE + BAD_VALUES)
def test_the_cpu_path_names_the_argument(operation, name, changes):
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        operation(**CALLS[operation] | changes)


@pytest.mark.parametrize("operation", CALLS, ids=lambda operation: operation.__name__)
def test_the_unchanged_calls_are_taken_and_need_no_workspace(library_dir, operation):
    operation(**CALLS[operation])
    assert attngen.workspace_size(operation, sm=90, **CALLS[operation]) == 0


@pytest.mark.parametrize(("format", "changes"), [("fp8", {}), ("fp4", {"q": FP4_Q, "k": FP4_K})])
def test_each_sm_gets_its_back_end(library_dir, format, changes):
    for sm in json.loads((library_dir / "manifest.json").read_text())["sms"]:
        expected = f"indexer_sm{sm}_{'hopper' if sm == 90 else 'portable'}_{format}"
        assert attngen.explain(indexer.logits, sm=sm, **CALLS[indexer.logits] | changes) == [expected]


def test_a_given_schedule_saves_a_launch(library_dir):
    explain = partial(attngen.explain, indexer.paged_logits, sm=90, **CALLS[indexer.paged_logits])
    assert (len(explain()), len(explain(schedule=ints(133, 2)))) == (2, 1)


def test_the_drop_in_refuses_lengths_without_an_axis_of_queries():
    with pytest.raises(ValueError, match="context_lens"):
        deep_gemm.get_paged_mqa_logits_metadata(ints(2), 64, 132)
