"""What the library and the CPU path refuse. The library answers through `explain`, which needs no GPU."""

import json
from functools import partial

import pytest
import torch

import attngen

FP8 = torch.float8_e4m3fn


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


ints, floats = partial(zeros, dtype=torch.int32), partial(zeros, dtype=torch.float32)


def caches(dim, dtype):
    return {name: zeros(4, 16, 2, dim, dtype=dtype) for name in ("k_cache", "v_cache")}


def lists(*tokens):
    return torch.tensor(tokens, dtype=torch.int32).repeat(2, 2, 1)


def append_arguments():
    tokens = {"q": zeros(2, 3, 8, 64), "k": zeros(2, 3, 2, 64), "v": zeros(2, 3, 2, 64)}
    where = {"page_table": ints(2, 2), "kv_lens": ints(2) + 3}
    return tokens | caches(64, torch.bfloat16) | where | {"rope": (floats(32, 32), floats(32, 32))}


CALLS = {
    attngen.append_kv: append_arguments,
    attngen.rope.rotate: lambda: {
        "x": zeros(3, 8, 64),
        "rope": (floats(9, 8), floats(9, 8)),
        "positions": ints(3),
    },
    attngen.merge: lambda: {"outs": [zeros(3, 8, 64)] * 2, "softmaxes": [floats(3, 8)] * 2},
    attngen.move_kv: lambda: {
        "caches": zeros(2, 4, 16, 2, 64),
        "page_table": ints(2, 2),
        "prefix_lens": ints(2),
        "accepted": ints(2, 5),
    },
    attngen.compact_kv: lambda: {
        "caches": zeros(2, 4, 16, 2, 64),
        "page_table": ints(2, 2),
        "chosen": lists(1, 4, -1),
    },
}
BY_SLOTS = {"page_table": None, "kv_lens": None, "slot_mapping": ints(2, 3)}
NO_ROPE = {"rope": None, "q": None}
FLAT = BY_SLOTS | NO_ROPE | {"k": zeros(6, 2, 64), "v": zeros(6, 2, 64), "slot_mapping": ints(6)}


def faults(operation, *rows):
    return [
        pytest.param(operation, named, change, id=f"{operation.__name__}-{named}") for named, change in rows
    ]


EVERYWHERE = [
    *faults(
        attngen.append_kv,
        ("k", {"k": zeros(6, 2, 64)}),
        ("k", {"cu_seqlens_q": ints(3)}),
        ("v", {"v": zeros(2, 3, 1, 64)}),
        ("v", {"v": zeros(2, 3, 2, 64, dtype=torch.float16)}),
        ("q", {"q": zeros(2, 4, 8, 64)}),
        ("q", {"rope": None}),
        ("norm_eps", {"norm_eps": 0.0}),
        ("norm_eps", {"norm_eps": -1e-6}),
        ("norm_v", {"norm_v": True}),
        ("k_norm_weight", {"k_norm_weight": floats(64)}),
        ("k_norm_weight", {"norm_eps": 1e-6, "k_norm_weight": floats(128)}),
        ("k_norm_weight", {"norm_eps": 1e-6, "k_norm_weight": floats(64).half()}),
        ("q_norm_weight", {"norm_eps": 1e-6, "q_norm_weight": floats(64), "q": None}),
        ("v_cache", caches(64, FP8) | {"v_cache": zeros(4, 16, 2, 64, dtype=torch.float8_e5m2)}),
        ("q_out", {"q_out": zeros(2, 3, 8, 32)}),
        ("q_out", {"q": None, "q_out": zeros(2, 3, 8, 64)}),
        ("k_cache", caches(64, torch.float16)),
        ("k_cache", caches(128, torch.bfloat16)),
        ("k_cache", {name: zeros(4, 0, 2, 64) for name in ("k_cache", "v_cache")}),
        ("v_cache", {"v_cache": zeros(5, 16, 2, 64)}),
        ("v_cache", {"v_cache": zeros(4, 16, 2, 64, dtype=FP8)}),
        ("k_block_scales", caches(32, torch.uint8)),
        ("v_block_scales", {"v_block_scales": zeros(4, 16, 2, 4, dtype=FP8)}),
        ("k_scale", {"k_scale": floats(3)}),
        ("k_scale", caches(64, torch.int8)),
        ("v_scale", caches(64, torch.int8) | {"k_scale": floats(1) + 1}),
        ("q", {"q": zeros(2, 3, 1, 64).expand(2, 3, 8, 64)}),
        ("k_cache", {"k_cache": zeros(1, 16, 2, 64).expand(4, 16, 2, 64)}),
        ("page_table", {"page_table": ints(2, 2).long()}),
        ("page_table", {"page_table": ints(3, 2)}),
        ("page_table", {"slot_mapping": ints(2, 3)}),
        ("kv_lens", {"kv_lens": None}),
        ("kv_lens", {"kv_lens": ints(2).long()}),
        ("q_lens", {"q_lens": ints(3)}),
        ("slot_mapping", BY_SLOTS | NO_ROPE | {"slot_mapping": ints(6)}),
        ("v", BY_SLOTS | NO_ROPE | {"v": zeros(3, 2, 64)}),
        ("slot_mapping", BY_SLOTS | NO_ROPE | {"slot_mapping": ints(3)}),
        ("q_lens", FLAT | {"q_lens": ints(2)}),
        ("k_scale", FLAT | {"k_scale": floats(2, 2) + 1}),
        ("kv_starts", BY_SLOTS | NO_ROPE | {"kv_starts": ints(2)}),
        ("kv_starts", {"kv_starts": ints(2), "ring_size": 8}),
        ("ring_size", BY_SLOTS | NO_ROPE | {"ring_size": 8}),
        ("ring_size", {"ring_size": 33}),
        ("ring_size", {"ring_size": 4, "kept_tokens": 4}),
        ("kept_tokens", {"kept_tokens": 4}),
        ("kept_tokens", {"ring_size": 4, "kept_tokens": -1}),
        ("cos", {"rope": (floats(32, 33), floats(32, 33))}),
        ("cos", {"rope": (floats(0, 32), floats(0, 32))}),
        ("cos", {"rope": (floats(32, 32).half(), floats(32, 32).half())}),
        ("sin", {"rope": (floats(32, 32), floats(31, 32))}),
        ("positions", BY_SLOTS),
        ("positions", {"positions": floats(2, 3)}),
        ("positions", {"positions": ints(3, 2, 3)}),
        ("positions", {"mrope_sections": (8, 12, 12)}),
        ("positions", NO_ROPE | {"positions": ints(2, 3)}),
        ("rope_interleaved", NO_ROPE | {"rope_interleaved": True}),
        ("positions", {"positions": ints(2, 3), "mrope_sections": (8, 12, 12)}),
        ("mrope_sections", NO_ROPE | {"mrope_sections": (8, 12, 12)}),
        ("mrope_sections", {"positions": ints(3, 2, 3), "mrope_sections": (8, 8, 8)}),
        ("mrope_sections", {"positions": ints(3, 2, 3), "mrope_sections": (16, 16)}),
        ("mrope_interleaved", {"mrope_interleaved": True}),
    ),
    *faults(attngen.rope.rotate, ("x", {"x": zeros(3, 64)}), ("out", {"out": floats(3, 8, 64)})),
    *faults(
        attngen.merge,
        ("outs", {"outs": []}),
        ("outs", {"outs": [zeros(8, 64)] * 2}),
        ("outs", {"outs": [zeros(3, 8, 64), ints(3, 8, 64)]}),
        ("outs", {"outs": [zeros(3, 8, 64), zeros(4, 8, 64)]}),
        ("outs", {"outs": zeros(0, 3, 8, 64), "softmaxes": floats(0, 3, 8)}),
        ("softmaxes", {"softmaxes": [floats(3, 8)] * 3}),
        ("softmaxes", {"softmaxes": floats(3, 3, 8)}),
        ("softmaxes", {"softmaxes": [floats(8, 3)] * 2}),
        ("softmaxes", {"softmaxes": [floats(3, 8), floats(3, 8, 2)]}),
        ("softmaxes", {"softmaxes": [zeros(3, 8)] * 2}),
        ("out", {"out": ints(3, 8, 64)}),
        ("out", {"out": zeros(3, 8, 32)}),
        ("softmax_out", {"softmax_out": floats(3, 8, 2)}),
    ),
    *faults(
        attngen.move_kv,
        ("caches", {"caches": []}),
        ("caches", {"caches": zeros(16, 2, 64)}),
        ("caches", {"caches": [zeros(4, 16, 2, 64), zeros(4, 8, 2, 64)]}),
        ("accepted", {"accepted": ints(2, 5).long()}),
        ("accepted", {"ring_size": 6, "kept_tokens": 2}),
        ("prefix_lens", {"prefix_lens": ints(3)}),
        ("page_table", {"page_table": ints(1, 2)}),
    ),
    *faults(
        attngen.compact_kv,
        ("caches", {"caches": []}),
        ("caches", {"caches": [zeros(4, 16, 2, 64), zeros(4, 16, 1, 64)]}),
        ("chosen", {"chosen": ints(2, 5)}),
        ("chosen", {"chosen": ints(2, 3, 1)}),
        ("chosen", {"chosen": lists(1).long()}),
        ("page_table", {"page_table": ints(1, 2)}),
        ("kv_starts", {"kv_starts": ints(3)}),
    ),
]


def shifted(*shape):
    return zeros(torch.Size(shape).numel() + 1)[1:].view(shape)


ON_A_GPU = [
    *faults(
        attngen.append_kv,
        *(
            (name, {name: shifted(*append_arguments()[name].shape)})
            for name in ("q", "k", "v", "k_cache", "v_cache")
        ),
        ("q_out", {"q_out": shifted(2, 3, 8, 64)}),
        ("k", {"k": zeros(2, 3, 2, 65)[..., :64]}),
        ("k", {"k": floats(2, 3, 2, 64)}),
        ("v", {"v": zeros(2, 3, 2, 520), "v_cache": zeros(4, 16, 2, 520)}),
        ("v", caches(64, FP8) | {"v": zeros(2, 3, 2, 72), "v_cache": zeros(4, 16, 2, 72, dtype=FP8)}),
        ("kv_lens", {"kv_lens": ints(4)[::2]}),
    ),
    *faults(attngen.merge, ("outs", {"outs": [zeros(3, 8, 60)] * 2}), ("out", {"out": shifted(3, 8, 64)})),
    *faults(
        attngen.move_kv,
        ("accepted", {"accepted": ints(2, 1025)}),
        ("caches", {"caches": zeros(4, 16, 2, 64)[..., ::2]}),
    ),
]

BAD_VALUES = [
    *faults(
        attngen.append_kv,
        ("page_table", {"page_table": ints(2, 2) + 4}),
        ("kv_lens", {"kv_lens": ints(2) + 33}),
        ("q_lens", {"q_lens": ints(2) + 4}),
        ("kv_starts", {"kv_starts": ints(2) - 1}),
        ("v_scale", {"v_scale": floats(2)}),
        ("rope", {"rope": (floats(2, 32), floats(2, 32))}),
        ("positions", {"positions": ints(2, 3) - 1}),
        ("slot_mapping", BY_SLOTS | NO_ROPE | {"slot_mapping": ints(2, 3) + 64}),
    ),
    *faults(
        attngen.move_kv,
        ("accepted", {"accepted": ints(2, 5) + 32}),
        ("accepted", {"accepted": ints(2, 5) + 8, "ring_size": 8}),
        ("prefix_lens", {"prefix_lens": ints(2) - 1}),
        ("page_table", {"page_table": ints(2, 2) - 1}),
    ),
    *faults(
        attngen.compact_kv,
        *(("chosen", {"chosen": lists(*bad)}) for bad in ((3, 2), (2, 2), (-1, 3), (0, -2), (0, 32))),
        ("page_table", {"page_table": ints(2, 2) + 4}),
    ),
]


@pytest.fixture
def explain(library_dir):
    return partial(attngen.explain, sm=json.loads((library_dir / "manifest.json").read_text())["sms"][0])


@pytest.mark.parametrize("operation", CALLS, ids=lambda operation: operation.__name__)
def test_a_right_call_gets_one_kernel_and_needs_no_workspace(explain, operation):
    (kernel,) = explain(operation, **CALLS[operation]())
    name = operation.__name__
    assert kernel.startswith({"rotate": "append_kv", "compact_kv": "move_kv"}.get(name, name))
    assert attngen.workspace_size(operation, **CALLS[operation](), **explain.keywords) == 0


@pytest.mark.parametrize(("operation", "named", "change"), EVERYWHERE + ON_A_GPU)
def test_the_library_names_a_bad_argument(explain, operation, named, change):
    with pytest.raises(ValueError, match=rf"\b{named}\b"):
        explain(operation, **CALLS[operation]() | change)


@pytest.mark.parametrize(("operation", "named", "change"), EVERYWHERE + BAD_VALUES)
def test_the_cpu_path_names_a_bad_argument(operation, named, change):
    with pytest.raises(ValueError, match=rf"\b{named}\b"):
        operation(**CALLS[operation]() | change)


@pytest.mark.parametrize(
    ("operation", "named", "change"),
    [
        *faults(attngen.append_kv, ("rope", {"rope": floats(2, 32, 32)}), ("k_scale", {"k_scale": 0.5})),
        *faults(attngen.merge, ("outs", {"outs": [(zeros(3, 8, 64), floats(3, 8))]})),
        *faults(attngen.move_kv, ("caches", {"caches": None}), ("accepted", {"accepted": [[0]]})),
    ],
)
def test_a_wrong_python_type_is_named(operation, named, change):
    with pytest.raises(TypeError, match=named):
        operation(**CALLS[operation]() | change)
