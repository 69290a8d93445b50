"""The CPU path and the library refuse the same calls of the indexer."""

import torch
from hypothesis import given, settings
from tests.support.parity import assert_same_verdict, spoiled_calls

from attngen import indexer

# Parts of the messages about values in tensors.
BAD_VALUES = ("must be in [", "must reach", "rows of its own", "have the same pages")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def fp8(*shape):
    return zeros(*shape, dtype=torch.float8_e4m3fn)


def with_pairs(operation, *names):
    """Takes the parts of those pairs as arguments of their own, so that each can be spoiled."""

    def call(**arguments):
        for name in names:
            arguments[name] = arguments[name], arguments.pop(f"{name}_scales")
        return operation(**arguments)

    return call


PAGING = {"cache": indexer.new_cache(4, 16, 32), "page_table": ints([0, 1], [2, 3])}
RANGES = {"starts": ints(0, 1), "ends": ints(5, 4)}
PACKED = RANGES | {"q": fp8(2, 4, 32), "q_scales": zeros(2, 4), "weights": zeros(2, 4), "max_keys": 6}
PAGED = PAGING | {"q": fp8(2, 1, 4, 32), "q_scales": zeros(2, 1, 4), "weights": zeros(2, 4), "max_keys": 24}
PAGED |= {"kv_lens": ints(20, 3), "indices": ints(0, 1), "schedule": ints([0, 0], [2, 0])}
LOGITS = {"clean": False, "out_dtype": torch.float32}
CHOICE = {"k": 3, "out": zeros(2, 3, dtype=torch.int32), "counts_out": ints(0, 0)}
SLOTS = {"page_table": PAGING["page_table"], "page_size": 16, "sequences": ints(1, 0), "relative": False}
BUDGET = {"budget": 256, "logits_dtype": torch.float32}
LISTS = {"blocks": ints([0, -1], [1, 0]), "block_size": 8}
LISTED = LISTS | LOGITS | {"max_keys": None, "out": zeros(2, 16)}
PRODUCT = {"a": fp8(2, 32), "a_scales": zeros(2, 1), "b": fp8(4, 32), "b_scales": zeros(4, 1)}

CALLS = [
    (
        with_pairs(indexer.logits, "q", "k"),
        PACKED | LOGITS | {"k": fp8(5, 32), "k_scales": zeros(5), "out": zeros(2, 6)},
    ),
    (with_pairs(indexer.paged_logits, "q"), PAGED | LOGITS | {"out": zeros(2, 24)}),
    (
        indexer.schedule,
        {"kv_lens": ints(9, 3), "next_n": 1, "indices": ints(0, 1), "blocks": 1, "out": ints([0, 0], [0, 0])},
    ),
    (with_pairs(indexer.logits, "q", "k"), PACKED | LISTED | {"k": fp8(5, 32), "k_scales": zeros(5)}),
    (with_pairs(indexer.paged_logits, "q"), PAGED | LISTED | {"indices": None, "schedule": None}),
    (indexer.topk, CHOICE | SLOTS | LISTS | {"scores": zeros(2, 16)}),
    (
        indexer.logit_maxima,
        RANGES | {"scores": zeros(2, 7), "block_size": 2, "last_blocks": 1, "out": zeros(2, 4)},
    ),
    (indexer.quantize, {"x": zeros(2, 256), "format": "fp8"}),
    (indexer.quantize, {"x": zeros(2, 3, 32), "format": "fp4"}),
    (indexer.append, PAGING | {"k": zeros(3, 32), "kv_lens": ints(20, 3), "cu_seqlens_q": ints(0, 1, 3)}),
    (indexer.append, {"k": zeros(2, 1, 32), "cache": PAGING["cache"], "slot_mapping": ints([5], [-1])}),
    (indexer.gather, PAGING | {"cu_seqlens_k": ints(0, 2, 5), "tokens": 6, "format": "fp8"}),
    (indexer.topk, RANGES | CHOICE | SLOTS | {"scores": zeros(2, 7), "compressed": True}),
    (
        with_pairs(indexer.select, "q", "keys"),
        PACKED | CHOICE | SLOTS | BUDGET | {"keys": fp8(5, 32), "keys_scales": zeros(5)},
    ),
    (with_pairs(indexer.paged_select, "q"), PAGED | CHOICE | BUDGET | {"budget": 512, "slots": True}),
    (indexer.gapped_gemm, PRODUCT | {"head_splits": (1, 2, 1), "out": zeros(2, 8)}),
]


def test_the_calls_are_valid():
    for operation, arguments in CALLS:
        operation(**arguments)


@settings(max_examples=600)
@given(spoiled_calls(CALLS))
def test_both_refuse_the_same_calls(library_dir, call):
    assert_same_verdict(*call, value_errors=BAD_VALUES)
