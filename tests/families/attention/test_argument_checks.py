"""The library's own checks, reached through plans for an SM, which need no GPU."""

import itertools
import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attngen

pytestmark = pytest.mark.usefixtures("library_dir")

FP8, E5M2, FP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def ints(*shape):
    return tensor(*shape, dtype=torch.int32)


def floats(*shape):
    return tensor(*shape, dtype=torch.float32)


def octets(*shape):
    return tensor(*shape, dtype=torch.uint8)


def strided(shape, strides, offset=0, dtype=torch.bfloat16):
    return tensor(1 << 42, dtype=dtype).as_strided(shape, strides, offset)


def caches(dim, dtype, page=16):
    return {name: tensor(9, page, 2, dim, dtype=dtype) for name in ("k_cache", "v_cache")}


Q, KV = (2, 100, 8, 128), (2, 100, 2, 128)
DENSE = {"q": tensor(*Q), "k": tensor(*KV), "v": tensor(*KV)}
PAGED = {
    "q": tensor(*Q),
    **caches(128, torch.bfloat16),
    "page_table": ints(2, 20),
    "kv_lens": ints(2),
    "causal": True,
}
NVFP4 = caches(64, FP4) | {
    name: tensor(9, 16, 2, 8, dtype=FP8) for name in ("k_block_scales", "v_block_scales")
}

MASK = attngen.Mask(octets(1, 1, 7, 7), (16, 16), ints(1, 1, 100, 4))
RANGES = {"key_ranges": ints(2, 100, 2)}
LISTS = {"key_blocks": ints(2, 2, 3), "key_block_size": 32}
QUERY_BIAS = {"query_distance_bias": tensor(2, 100, 8, 9)}
QUERY_LISTS = {"query_key_blocks": ints(2, 100, 1, 3), "key_block_size": 32}


def dense(sm, **changes):
    return attngen.explain(attngen.attention, sm=sm, **DENSE | changes)


def paged(sm, **changes):
    return attngen.explain(attngen.paged_attention, sm=sm, **PAGED | changes)


DENSE_REFUSALS = [
    ("q must be float16, bfloat16, float8_e4m3fn or int8, got float32", {"q": floats(*Q)}),
    ("(q is float64)", {"q": tensor(*Q, dtype=torch.float64)}),
    ("k must be bfloat16 like q, got float16", {"k": tensor(*KV, dtype=torch.float16)}),
    ("k must be bfloat16 like q, got float8_e4m3fn", {"k": tensor(*KV, dtype=FP8)}),
    ("v must be bfloat16 like k, got float16", {"v": tensor(*KV, dtype=torch.float16)}),
    ("or come with cu_seqlens_q, got [100, 8, 128]", {"q": tensor(100, 8, 128)}),
    ("or come with cu_seqlens_q, got []", {"q": tensor()}),
    ("q must have at most 6 axes, got 7", {"q": tensor(*[1] * 7)}),
    ("q must have shape [tokens, heads, dim] with cu_seqlens_q", {"cu_seqlens_q": ints(3)}),
    ("k must have shape [keys, kv_heads, dim] with cu_seqlens_k", {"cu_seqlens_k": ints(3)}),
    ("cu_seqlens_q must have shape [batch + 1], got [0]", {"q": tensor(9, 8, 128), "cu_seqlens_q": ints(0)}),
    ("[batch + 1] = [3], got [4]", {"k": tensor(9, 2, 128), "v": tensor(9, 2, 128), "cu_seqlens_k": ints(4)}),
    ("= [2, any, any, any], got [3, 100, 2, 128]", {"k": tensor(3, 100, 2, 128)}),
    ("v must have shape [batch, keys, kv_heads, dim_v] = [2, 100, 2, any]", {"v": tensor(2, 99, 2, 128)}),
    ("divides q's 8, got 3", {"k": tensor(2, 100, 3, 128), "v": tensor(2, 100, 3, 128)}),
    ("divides q's 8, got 0", {"k": tensor(2, 100, 0, 128), "v": tensor(2, 100, 0, 128)}),
    ("q must have at least one head", {"q": tensor(2, 100, 0, 128)}),
    ("k must have q's head size, 128, got 64", {"k": tensor(2, 100, 2, 64)}),
    ("q must have a head size that is a multiple of 8, up to 512, got 100", {"q": tensor(2, 100, 8, 100)}),
    ("v must have a head size that is a multiple of 8, up to 512, got 520", {"v": tensor(2, 100, 2, 520)}),
    ("q must have a last stride of 1", {"q": tensor(2, 100, 8, 256)[..., ::2]}),
    ("k must have strides that are multiples of 16 bytes", {"k": tensor(2, 100, 2, 129)[..., :128]}),
    ("k must span less than 2^40 bytes", {"k": strided(KV, (1 << 39, 256, 128, 1))}),
    ("q must span fewer than 2^29 tokens", {"q": strided((2, 1 << 29, 1, 128), (0, 0, 0, 1))}),
    ("q must have fewer than 2^31 rows", {"q": strided((2, 1 << 27, 8, 128), (0, 0, 0, 1))}),
    ("out must have shape [batch, tokens, heads, dim_v] = [2, 100, 8, any]", {"out": tensor(*KV)}),
    ("out must be bfloat16 like q, got float8_e4m3fn", {"out": tensor(*Q, dtype=FP8)}),
    ("out is written, so it must not overlap itself", {"out": tensor(1, 100, 8, 128).expand(Q)}),
    ("out is written, so it must not overlap itself", {"out": strided(Q, (102400, 1024, 64, 1))}),
    ("kv_lens must be int32, got int64", {"kv_lens": tensor(2, dtype=torch.int64)}),
    ("kv_starts must have shape [batch] = [2], got [3]", {"kv_starts": ints(3)}),
    ("q_lens must have a last stride of 1", {"q_lens": ints(4)[::2]}),
    ("max_seqlen_q must be at least 0, got -1", {"max_seqlen_q": -1}),
    ("max_seqlen_q must be at least q's 100 tokens", {"max_seqlen_q": 99}),
    ("scale must be positive and finite", {"scale": 0}),
    *(("scale must be from 1e-30 to 1e+30", {"scale": x}) for x in (-1.0, math.inf, math.nan, 1e60)),
    *(("softcap must be finite and at least 0", {"softcap": x}) for x in (-1.0, math.inf, math.nan)),
    ("softcap must fit float32", {"softcap": 1e-60}),
    ("window's left side must be at least 0, got -1", {"window": (-1, 0)}),
    ("window's right side must be at least 0, got -1", {"window": (4, -1), "causal": True}),
    ("window must be a pair (left, right), got 4", {"window": 4}),
    (
        "alibi_slopes must have shape [heads] = [8] or shape [batch, heads] = [2, 8]",
        {"alibi_slopes": floats(3, 8)},
    ),
    ("alibi_slopes must be float32, got bfloat16", {"alibi_slopes": tensor(8)}),
    (
        "sinks must have shape [heads] = [8] or shape [batch, tokens, heads] = [2, 100, 8]",
        {"sinks": floats(2, 8)},
    ),
    ("return_softmax must be 'lse', 'stats' or None, got True", {"return_softmax": True}),
    ("backend must be 'blackwell', 'hopper', 'portable' or None, got 'ampere'", {"backend": "ampere"}),
    ("chunk_size must be at least 0, got -1", {"chunk_size": -1}),
    ("key_ranges must have shape [batch, tokens, 2] = [2, 100, 2]", {"key_ranges": ints(100, 2)}),
    ("key_ranges must be int32, got float32", {"key_ranges": floats(2, 100, 2)}),
    ("key_ranges must have a last stride of 1", {"key_ranges": ints(2, 2, 100).mT}),
    ("mask.blocks must be uint8, got int32", {"mask": MASK._replace(blocks=ints(1, 1, 7, 7))}),
    ("(mask.blocks is bool)", {"mask": MASK._replace(blocks=tensor(1, 1, 7, 7, dtype=torch.bool))}),
    ("= [2, 8, any, any], got [3, 2, 7, 7]", {"mask": MASK._replace(blocks=octets(3, 2, 7, 7))}),
    ("mask.blocks must have shape [batch | 1, heads | 1, ", {"mask": MASK._replace(blocks=octets())}),
    ("mask.blocks must have a last stride of 1", {"mask": MASK._replace(blocks=MASK.blocks.mT)}),
    ("block_size must be a pair (tokens, keys)", {"mask": MASK._replace(block_size=(16, 0))}),
    ("block_size must be a pair (tokens, keys)", {"mask": MASK._replace(block_size=16)}),
    ("mask.bits must be int32, got uint8", {"mask": MASK._replace(bits=octets(1, 1, 100, 16))}),
    ("tokens | 1, words] = [2, 8, any, any], got [1, 2", {"mask": MASK._replace(bits=ints(1, 2, 100, 4))}),
    ("bias must be bfloat16 or float32, got float16", {"bias": tensor(1, 1, 1, 100, dtype=torch.float16)}),
    ("bias must have shape [batch | 1, heads | 1, tokens | 1, keys | 1]", {"bias": tensor(8, 100, 100)}),
    ("bias must have a last stride of 1", {"bias": tensor(1, 8, 100, 100).mT}),
    ("distance_bias must be float32, got bfloat16", {"distance_bias": tensor(8, 5)}),
    ("[heads, 2 * reach + 1] = [8, any], got [2, 5]", {"distance_bias": floats(2, 5)}),
    ("distance_bias must have an odd number of columns, got 4", {"distance_bias": floats(8, 4)}),
    ("distance_bias must have an odd number of columns, got 0", {"distance_bias": floats(8, 0)}),
    ("distance_bias must have a last stride of 1", {"distance_bias": floats(5, 8).T}),
]

PAGED_REFUSALS = [
    ("k_cache must be bfloat16, float8_e4m3fn, float8_e5m2, int8 or float4", caches(128, torch.float16)),
    ("v_cache must be int8 like k_cache", {"k_cache": tensor(9, 16, 2, 128, dtype=torch.int8)}),
    (
        "v_cache must be float8_e5m2 like k_cache",
        caches(128, FP8) | {"k_cache": caches(128, E5M2)["k_cache"]},
    ),
    ("k_cache must be float8_e4m3fn like q", {"q": tensor(*Q, dtype=FP8), **caches(128, E5M2)}),
    ("k_cache must have a page size of at least 1", caches(128, torch.bfloat16, page=0)),
    ("a multiple of 16, up to 512, got 72", {"q": tensor(2, 1, 8, 72), **caches(72, FP8)}),
    ("a multiple of 32, up to 512, got 48", {"q": tensor(2, 1, 8, 48), **caches(24, FP4)}),
    ("page_table must have shape [batch, pages] = [2, any], got [3, 20]", {"page_table": ints(3, 20)}),
    ("page_table must be int32, got int64", {"page_table": tensor(2, 20, dtype=torch.int64)}),
    ("a row of page_table must span fewer than 2^29 tokens", {"page_table": ints(2, 1 << 25)}),
    ("page_table needs kv_lens", {"kv_lens": None}),
    (
        "k_scale must have one value or shape [kv_heads] = [2] or shape [batch, kv_heads] = [2, 2], got [8]",
        {"k_scale": floats(8)},
    ),
    ("an FP4 k_cache needs k_block_scales", caches(64, FP4)),
    ("v_block_scales needs an FP4 v_cache, got bfloat16", {"v_block_scales": NVFP4["v_block_scales"]}),
    ("= [9, 16, 2, 8], got [9, 16, 2, 4]", NVFP4 | {"k_block_scales": tensor(9, 16, 2, 4, dtype=FP8)}),
    ("multiples of 2 bytes", NVFP4 | {"k_block_scales": tensor(9, 16, 2, 9, dtype=FP8)[..., :8]}),
    ("out_scale needs an FP8 or FP4 output", {"out_scale": floats(1)}),
    ("out_scale must have one value, got [2]", {"out_dtype": FP8, "out_scale": floats(2)}),
    ("an FP4 out needs out_block_scales", {"out_dtype": FP4}),
    ("out_dtype must be torch.bfloat16, ", {"out_dtype": torch.float32}),
    ("out must have out_dtype", {"out_dtype": FP8, "out": tensor(*Q)}),
    ("tree_mask needs causal attention", {"tree_mask": ints(2, 100, 4), "causal": False}),
    ("tree_mask must have shape [batch, tokens, words] = [2, 100, any]", {"tree_mask": ints(2, 4)}),
    ("tree_mask must have from 1 to", {"tree_mask": ints(2, 100, 0)}),
    ("requests * beams = the batch, 2, got 2 * 2", {"cache_indirection": ints(2, 2, 320)}),
    (
        "cache_indirection must have a first stride of beams times its second",
        {"q": tensor(4, 1, 8, 128), "page_table": ints(4, 20), "kv_lens": ints(4)}
        | {"cache_indirection": ints(2, 3, 320)[:, :2]},
    ),
    ("kept_tokens needs a window with a left side", {"kept_tokens": 4}),
    ("kept_tokens must be at least 0", {"kept_tokens": -4, "window": (8, 0)}),
    ("ring_size needs a window with a left side", {"ring_size": 128, "window": (None, 0)}),
    ("the queries: 112 slots, got 111", {"ring_size": 111, "window": (8, 0), "kept_tokens": 4}),
    ("ring_size must fit the 320 slots", {"ring_size": 321, "window": (8, 0)}),
    (
        "ring_size and kv_starts exclude each other",
        {"ring_size": 128, "window": (8, 0), "kv_starts": ints(2)},
    ),
    ("key_ranges and tree_mask exclude each other", RANGES | {"tree_mask": ints(2, 100, 4)}),
    ("distance_bias and tree_mask exclude", {"distance_bias": floats(8, 5), "tree_mask": ints(2, 100, 4)}),
    *(
        (f"{next(iter(option))} and {name} exclude each other", option | {name: 128, "window": (8, 0)})
        for option in (RANGES, LISTS, QUERY_LISTS)
        for name in ("ring_size", "kept_tokens")
    ),
    ("query_distance_bias and bias exclude each other", QUERY_BIAS | {"bias": tensor(1, 1, 1, 1)}),
    ("query_distance_bias must have shape", {"query_distance_bias": tensor(2, 100, 4, 9)}),
    ("query_distance_bias must be", {"query_distance_bias": tensor(2, 100, 8, 9, dtype=torch.float16)}),
    ("sinks must have shape", {"sinks": tensor(2, 99, 8, dtype=torch.float32)}),
    ("key_blocks and key_ranges exclude each other", LISTS | RANGES),
    ("key_blocks and query_key_blocks exclude each other", LISTS | QUERY_LISTS),
    ("key_block_size needs key_blocks or query_key_blocks", {"key_block_size": 16}),
    ("key_block_size must be at least 0, got -16", LISTS | {"key_block_size": -16}),
    *(("key_block_size must be a positive multiple of 4", LISTS | {"key_block_size": n}) for n in (None, 6)),
    ("key_blocks must list fewer than 2^29 keys, got 3 blocks", LISTS | {"key_block_size": 1 << 28}),
    ("[batch, kv_heads | 1, blocks] = [2, 2, any], got [2, 8, 3]", LISTS | {"key_blocks": ints(2, 8, 3)}),
    ("key_blocks must be int32, got int64", LISTS | {"key_blocks": tensor(2, 2, 3, dtype=torch.int64)}),
    (
        "query_key_blocks must have shape [batch, tokens, kv_heads | 1, blocks] = [2, 100, 2, any]",
        QUERY_LISTS | {"query_key_blocks": ints(2, 2, 3)},
    ),
]


@pytest.mark.parametrize(
    ("call", "message", "changes"),
    [(dense, *case) for case in DENSE_REFUSALS] + [(paged, *case) for case in PAGED_REFUSALS],
)
def test_a_bad_argument_is_refused_by_name(sm, call, message, changes):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(sm, **changes)


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_misaligned_address_is_refused(sm, name, device):
    shape = KV if name in "kv" else Q
    view = torch.empty(math.prod(shape) + 1, dtype=torch.bfloat16, device=device)[1:].view(shape)
    with pytest.raises(
        ValueError, match=f"^{name} must start at a multiple of 16 bytes, got an address 2 past"
    ):
        dense(sm, **{name: view})


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("q must be a tensor, got list", {"q": []}),
        ("kv_lens must be a tensor, got list", {"kv_lens": [1, 2]}),
        ("scale must be a float, got a tensor", {"scale": floats()}),
        ("causal must be a bool, got str", {"causal": "no"}),
        ("window's left side must be an int, got float", {"window": (1.5, 0)}),
        ("chunk_size must be an int, got float", {"chunk_size": 1.5}),
        ("mask must be an attngen.Mask, such as", {"mask": tensor(1, 1, 100, 100, dtype=torch.bool)}),
        ("mask.blocks must be a tensor, got NoneType", {"mask": MASK._replace(blocks=None)}),
        ("mask.bits must be a tensor, got list", {"mask": MASK._replace(bits=[1])}),
    ],
)
def test_a_wrong_python_type_is_refused_by_name(sm, message, changes):
    with pytest.raises(TypeError, match=message):
        dense(sm, **changes)


@pytest.mark.parametrize(
    ("call", "changes"),
    [
        (dense, {"q": tensor(2, 8, 100, 128).transpose(1, 2), "out": tensor(2, 8, 100, 128).transpose(1, 2)}),
        (dense, {"k": tensor(1, 100, 1, 128).expand(KV)}),
        (dense, {"q": strided((2, 1, 8, 128), (1024, 3, 128, 1))}),
        (dense, {"q": tensor(150, 8, 128), "cu_seqlens_q": ints(3), "max_seqlen_q": 1 << 40}),
        (dense, {"k": tensor(2, 0, 2, 128), "v": tensor(2, 0, 2, 128)}),
        (dense, {"window": (1 << 40, None), "softcap": 0, "scale": 1}),
        (dense, {"alibi_slopes": floats(8, 2).T, "sinks": floats(16)[::2], "return_softmax": "stats"}),
        (paged, {"k_scale": floats(), "v_scale": floats(1).expand(2, 2), **caches(128, torch.int8)}),
        (paged, NVFP4 | caches(64, torch.float4_e2m1fn_x2)),
        (paged, {"out_dtype": FP4, "out_block_scales": tensor(2, 100, 8, 8, dtype=torch.uint8)}),
        (paged, {"page_table": ints(4, 30)[::2, :20], **caches(128, torch.bfloat16, page=3)}),
        (paged, {"cache_indirection": ints(1, 2, 320), "tree_mask": ints(2, 100, 4)}),
        (paged, {"ring_size": 112, "window": (8, 0), "kept_tokens": 4}),
        (dense, RANGES | {"mask": MASK, "chunk_size": 1 << 40, "distance_bias": floats(8, 1)}),
        (dense, {"mask": attngen.Mask(octets(2, 8, 1, 100), (1 << 40, 1)), "bias": floats(2, 1, 1, 1)}),
        (dense, {"bias": tensor(1, 8, 100, 102)[..., 1:], "chunk_size": 0}),
        (dense, {name: tensor(2, 100, 2, 512) for name in "qkv"}),
        (paged, LISTS | {"key_blocks": ints(2, 1, 0), "tree_mask": ints(2, 100, 4)}),
        (
            paged,
            QUERY_LISTS
            | {"q": tensor(9, 8, 128), "cu_seqlens_q": ints(3), "query_key_blocks": ints(9, 2, 3)},
        ),
    ],
)
def test_an_unusual_but_legal_call_gets_kernels(sm, call, changes):
    assert call(sm, **changes)


@pytest.mark.parametrize(
    ("lists", "family"),
    [(LISTS, "prefill"), (LISTS | {"alibi_slopes": floats(8)}, "decode"), (QUERY_LISTS, "decode")],
)
def test_lists_that_prefill_cannot_follow_run_on_decode_kernels(sm, lists, family):
    assert [kernel.split("_")[0] for kernel in paged(sm, **lists)] == [family]


@pytest.mark.parametrize(
    "option",
    [
        {"chunk_size": 7},
        RANGES,
        {"mask": MASK},
        {"bias": floats(1, 1, 1, 100)},
        {"distance_bias": floats(8, 3)},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_mask_or_bias_never_gets_a_kernel_that_leaves_it_out(sm, option):
    assert dense(sm, **option) != dense(sm)


@pytest.mark.parametrize("tokens", [1, 100])
def test_both_fp8_formats_of_a_cache_get_the_same_kernels(sm, tokens):
    q = tensor(2, tokens, 8, 128)
    assert paged(sm, q=q, **caches(128, E5M2)) == paged(sm, q=q, **caches(128, FP8))


@pytest.mark.parametrize("tokens", [1, 8, 100])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, FP8], ids=str)
def test_the_default_build_has_chunks_and_key_ranges_over_fp8_caches_of_every_size(sm, dtype, tokens):
    for dim in (64, 128, 192, 256) + (() if dtype == FP8 else (512,)):
        call = {"q": tensor(2, tokens, 8, dim, dtype=dtype), **caches(dim, FP8)}
        assert paged(sm, **call, chunk_size=64, key_ranges=ints(2, tokens, 2))


def test_an_empty_batch_needs_no_kernel(sm):
    assert dense(sm, **{name: value[:0] for name, value in DENSE.items()}) == []


@pytest.mark.parametrize(
    ("operation", "arguments", "message"),
    [
        (attngen.attention_qkv, {"qkv": tensor(2, 9, 2, 8, 128)}, "[batch, tokens, 3, heads, dim]"),
        (attngen.attention_qkv, {"qkv": tensor(2, 9, 5, 128), "kv_heads": 2}, "heads + 2 * 2, dim]"),
        (attngen.attention_qkv, {"qkv": tensor(2, 9, 6, 128), "kv_heads": 0}, "kv_heads must be a positive"),
        (attngen.attention_qkv, {"qkv": tensor(2, 9, 7, 128), "kv_heads": 2}, "divides q's 3, got 2"),
        (attngen.attention_kv, {"q": tensor(*Q), "kv": tensor(*KV)}, "[batch, tokens, 2, heads, dim]"),
        (attngen.attention_kv, {"q": tensor(*Q), "kv": tensor(3, 9, 2, 4, 128)}, "got [3, 9, 4, 128]"),
    ],
)
def test_a_bad_packed_shape_is_refused(sm, operation, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        attngen.explain(operation, sm=sm, **arguments)


@given(sizes=st.tuples(*[st.integers(1, 3)] * 3), steps=st.tuples(*[st.integers(0, 12)] * 3))
def test_an_accepted_output_never_overlaps_itself(sm, sizes, steps):
    q = tensor(*sizes, 128)
    rows = [sum(map(math.prod, zip(at, steps, strict=True))) for at in itertools.product(*map(range, sizes))]
    try:
        dense(sm, q=q, k=q, v=q, out=strided(q.shape, (*(128 * step for step in steps), 1)))
    except ValueError as error:
        assert "overlap" in str(error)
    else:
        assert len(set(rows)) == len(rows)


def test_a_card_without_kernels_gets_the_spec_entry():
    with pytest.raises(attngen.NoKernelError, match="75"):
        dense(75)


def test_a_plan_needs_an_sm_or_a_gpu():
    with pytest.raises(ValueError, match="sm is needed"):
        dense(None)
