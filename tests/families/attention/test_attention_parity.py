"""The CPU path and the library refuse the same attention calls."""

import pytest
import torch
from hypothesis import given, settings
from tests.support.parity import assert_same_verdict, spoiled_calls

import attngen

FP8 = torch.float8_e4m3fn


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


Q, K, CACHE = zeros(2, 3, 4, 32), zeros(2, 5, 2, 32), zeros(4, 16, 2, 32)
DENSE = {"q": Q, "k": K, "v": K.clone()}
PAGED = {"q": Q, "k_cache": CACHE, "v_cache": CACHE.clone(), "page_table": ints([[0, 1], [2, 3]])}
PAGED |= {"kv_lens": ints([20, 5]), "causal": True}
SCORES = {"causal": True, "scale": 0.1, "softcap": 5.0, "alibi_slopes": torch.ones(4), "sinks": torch.ones(4)}
LENGTHS = {"q_lens": ints([3, 1]), "kv_starts": ints([0, 1]), "kv_lens": ints([5, 2]), "max_seqlen_q": 3}
RAGGED = {"q": Q[0], "k": K[0], "v": K[1], "cu_seqlens_q": ints([0, 1, 3]), "cu_seqlens_k": ints([0, 2, 5])}
PATTERNS = {"chunk_size": 2, "key_ranges": zeros(2, 3, 2, dtype=torch.int32), "bias": zeros(2, 4, 3, 5)}
PATTERNS |= {"distance_bias": torch.zeros(4, 3), "mask": attngen.Mask.from_bool(zeros(1, 1, 3, 5) == 0)}
SCALES = {"k_scale": torch.ones(2), "v_scale": torch.ones(2, 2)}
NARROW = {name: tensor.to(FP8) for name, tensor in DENSE.items()} | SCALES | {"q_scale": torch.ones(4)}
SKIPPING = {"fast_fp8": True, "skip_softmax": 10.0, "skip_counts": zeros(2, dtype=torch.int64)}
DRAFTS = {"tree_mask": ints([[[1], [3], [5]]] * 2), "cache_indirection": zeros(1, 2, 32, dtype=torch.int32)}
CALLS = [
    (attngen.attention, DENSE | SCORES | {"window": (2, 0), "return_softmax": "lse", "out": Q.clone()}),
    (attngen.attention, DENSE | LENGTHS | {"batch_invariant": True}),
    (attngen.attention, RAGGED | {"max_seqlen_q": 2}),
    (attngen.attention, DENSE | PATTERNS),
    (attngen.attention, NARROW | SKIPPING | {"out_dtype": FP8, "out_scale": torch.ones(())}),
    (attngen.attention_qkv, {"qkv": zeros(2, 3, 8, 32), "kv_heads": 2}),
    (attngen.attention_kv, {"q": Q, "kv": zeros(2, 5, 2, 2, 32)}),
    (attngen.paged_attention, PAGED | SCALES | DRAFTS),
    (attngen.paged_attention, PAGED | {"window": (4, 0), "kept_tokens": 2, "ring_size": 16}),
    (attngen.paged_attention, PAGED | {"key_blocks": ints([[[0, 1]], [[0, -1]]]), "key_block_size": 16}),
]
ABOUT_VALUES = (
    "but needs to be in [",
    "but need to be in [",
    "rows of its own",
    "must cover a sequence's",
    "must be positive and finite",
    "twice",
)


@settings(max_examples=600)
@given(spoiled_calls(CALLS))
def test_the_same_calls_are_refused(library_dir, call):
    assert_same_verdict(*call, ABOUT_VALUES)


@pytest.mark.parametrize("on_cpu", [True, False], ids=["cpu", "library"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("scale", {"scale": 1e39}),
        ("head", {"q": Q[:, :, :0]}),
        ("causal", {"causal": "no"}),
        ("head size", {"q": zeros(2, 3, 4, 100), "k": zeros(2, 5, 2, 100), "v": zeros(2, 5, 2, 100)}),
        ("bias must cover", {"bias": zeros(1, 1, 3, 4)}),
        ("bias must cover", {"bias": zeros(1, 1, 2, 5)}),
        ("mask must cover", {"mask": attngen.Mask.from_bool(zeros(1, 1, 3, 4) == 0)}),
        ("mask must cover", {"mask": attngen.Mask.from_bool(zeros(1, 1, 2, 5) == 0)}),
        ("mask must cover", {"mask": attngen.Mask.from_blocks(zeros(1, 1, 1, 1) == 0, (4, 4))}),
    ],
)
def test_both_refuse(library_dir, on_cpu, name, change):
    with pytest.raises((TypeError, ValueError), match=name):
        attngen.attention(**DENSE | change) if on_cpu else attngen.explain(
            attngen.attention, sm=90, **DENSE | change
        )
