"""The CPU path and the library refuse the same calls, and autocast changes none."""

import pytest
import torch
from hypothesis import given, settings
from tests.support.parity import assert_same_verdict, spoiled_calls
from torch.utils._pytree import tree_leaves, tree_map_only

import attngen

FP8 = torch.float8_e4m3fn
ABOUT_VALUES = (
    "must be in [",
    "must be positive",
    "rows of its own",
    "but its request has",
    "needs to ascend",
    "accepted names",
    "but needs to be in [",
    "but needs to be at most",
)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def tokens(*leading):
    return {"q": normal(*leading, 4, 32), "k": normal(*leading, 2, 32), "v": normal(*leading, 2, 32)}


def caches(dim, dtype):
    return {name: torch.zeros(4, 4, 2, dim).to(dtype) for name in ("k_cache", "v_cache")}


TABLE, OFFSETS = ints([0, 1], [2, 3]), ints(0, 3, 6)
ROPE = {"rope": attngen.rope.plain(16, 16), "rope_interleaved": True}
MROPE = ROPE | {"positions": ints(*[range(6)] * 3), "mrope_sections": (4, 2, 2), "mrope_interleaved": True}
SCALES = {"k_scale": torch.ones(2, 2), "v_scale": torch.ones(1)}
PAGED = {"page_table": TABLE, "kv_lens": ints(5, 3), "q_lens": ints(3, 2)}
BLOCKS = {name: normal(4, 4, 2, 2, dtype=FP8) for name in ("k_block_scales", "v_block_scales")}
NORM = {"norm_eps": 1e-6, "q_norm_weight": normal(32), "k_norm_weight": torch.ones(32), "norm_v": True}
MOVED = {"caches": normal(2, 4, 4, 2, 8), "page_table": TABLE}
DRAFTS = MOVED | {"prefix_lens": ints(1, 2), "accepted": ints([1, 2], [0, -1])}
RING, STARTS = {"kept_tokens": 1, "ring_size": 6}, {"kv_starts": ints(1, 0)}
LSES, STATS = torch.zeros(2, 3, 4), torch.ones(2, 2, 3, 4, 2)
SAGE = {
    "dtype": torch.int8,
    "block_size": (2, 4),
    "smooth_k": True,
    "q_lens": ints(3, 2),
    "kv_lens": ints(2, 3),
}

CALLS = {
    "append_kv": [
        tokens(2, 3)
        | caches(32, torch.int8)
        | SCALES
        | PAGED
        | STARTS
        | ROPE
        | {"q_out": normal(2, 3, 4, 32)},
        tokens(6) | caches(16, torch.uint8) | BLOCKS | PAGED | RING | MROPE | {"cu_seqlens_q": OFFSETS},
        tokens(6)
        | caches(32, torch.bfloat16)
        | ROPE
        | {"slot_mapping": torch.arange(6), "positions": torch.arange(6)},
        tokens(2, 3) | caches(32, torch.float8_e5m2) | PAGED | NORM,
    ],
    "rotate": [{"x": normal(6, 2, 32), "out": normal(6, 2, 32)} | MROPE],
    "move_kv": [DRAFTS | STARTS, DRAFTS | RING],
    "compact_kv": [MOVED | STARTS | {"chosen": ints(*[[[1, 3], [2, -1]]] * 2)}],
    "merge": [
        {"outs": normal(2, 3, 4, 8), "softmaxes": LSES, "out": normal(3, 4, 8), "softmax_out": LSES[0]},
        {"outs": [normal(2, 3, 4, 8), normal(2, 3, 4, 8, dtype=torch.float16)], "softmaxes": STATS},
        {"outs": [normal(3, 4, 8)] * 2, "softmaxes": [*LSES], "out": normal(3, 4, 8)},
    ],
    "sage_quantize": [
        tokens(2, 3) | SAGE | STARTS,
        tokens(6) | SAGE | {"cu_seqlens_q": OFFSETS, "cu_seqlens_k": OFFSETS},
    ],
}
OPERATIONS = {name: getattr(attngen.rope if name == "rotate" else attngen, name) for name in CALLS}
PAIRS = [(OPERATIONS[name], call) for name, calls in CALLS.items() for call in calls]


@pytest.mark.usefixtures("library_dir")
@settings(max_examples=600)
@given(spoiled_calls(PAIRS))
def test_both_refuse_the_same_calls(call):
    assert_same_verdict(*call, ABOUT_VALUES)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("operation", "call"), PAIRS, ids=lambda value: getattr(value, "__name__", ""))
def test_autocast_changes_nothing(operation, call, dtype):
    def bytes_after():
        own = tree_map_only(torch.Tensor, torch.clone, call)
        tensors = [x for x in tree_leaves((operation(**own), own)) if isinstance(x, torch.Tensor)]
        return [x.contiguous().view(torch.uint8).tolist() for x in tensors]

    with torch.autocast("cpu", dtype=dtype):
        found = bytes_after()
    assert found == bytes_after()
