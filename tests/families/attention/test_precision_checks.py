"""Bad 8-bit calls and approximations are refused alike by the library and by the CPU path."""

import math
import re

import pytest
import torch

import attngen
from attngen import SageScales

pytestmark = pytest.mark.usefixtures("library_dir")

FP8, INT8, BF16 = torch.float8_e4m3fn, torch.int8, torch.bfloat16


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


def qkv(dtype, dim=128):
    return {
        name: zeros(2, 100, heads, dim, dtype=dtype) for name, heads in zip("qkv", (8, 2, 2), strict=True)
    }


def sage(**changes):
    return {"sage": SageScales(zeros(2, 8, 2), zeros(2, 2, 7), zeros(2, 128), (64, 16))._replace(**changes)}


def assert_refused(function, arguments, name, sm):
    for run in (function, lambda **given: attngen.explain(function, sm=sm, **given)):
        with pytest.raises((ValueError, TypeError), match=rf"\b{re.escape(name)}"):
            run(**arguments)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("k ", {"k": qkv(BF16)["k"]}),
        ("v ", {"v": qkv(BF16)["v"]}),
        ("v ", qkv(INT8)),
        ("q_scale", {"q_scale": zeros(4)}),
        ("q_scale", {"q_scale": zeros(3, 8)}),
        ("q_scale", {"q_scale": zeros(8, dtype=BF16)}),
        ("k_scale", {"k_scale": zeros(8)}),
        *((name, qkv(BF16) | {name: zeros(1)}) for name in ("q_scale", "k_scale", "v_scale", "out_scale")),
        ("fast_fp8", qkv(BF16) | {"fast_fp8": True}),
        ("sage", qkv(BF16) | sage()),
        ("sage must be", {"sage": (None, None, None, (1, 1))}),
        ("sage.q", sage(q=zeros(2, 8, 1))),
        ("sage.k", sage(k=zeros(2, 8, 7))),
        ("sage.k", sage(k=zeros(2, 2, 7, dtype=BF16))),
        ("sage.v", sage(v=zeros(3, 2, 128))),
        *(("sage.block_size", sage(block_size=size)) for size in (64, (0, 16), (64, 16.0))),
        ("bias", {"bias": zeros(1, 1, 100, 100, dtype=BF16)}),
        ("out_dtype", {"out_dtype": INT8}),
        ("out_dtype", {"out_dtype": torch.float16, "out": qkv(BF16)["q"]}),
        ("out_scale", {"out_scale": zeros(1)}),
        *(("skip_softmax", {"skip_softmax": x}) for x in (-1, math.nan, (1, math.inf), (1, 2, 3), "1")),
        ("skip_counts", {"skip_counts": zeros(2, dtype=torch.int64)}),
        ("skip_counts", {"skip_softmax": 1, "skip_counts": zeros(2, dtype=torch.int32)}),
        ("skip_counts", {"skip_softmax": 1, "skip_counts": zeros(3, dtype=torch.int64)}),
    ],
)
def test_attention_names_the_argument(sm, name, changes):
    assert_refused(attngen.attention, qkv(FP8) | changes, name, sm)


@pytest.mark.parametrize(
    ("name", "q_dtype", "cache_dtype"), [("int8", INT8, INT8), ("k_cache", FP8, INT8), ("k_cache", FP8, BF16)]
)
def test_paged_8_bit_queries_are_fp8_like_their_cache(sm, name, q_dtype, cache_dtype):
    cache, table = zeros(4, 16, 2, 128, dtype=cache_dtype), zeros(2, 2, dtype=torch.int32)
    arguments = {"q": qkv(q_dtype)["q"], "k_cache": cache, "v_cache": cache, "page_table": table}
    assert_refused(attngen.paged_attention, arguments | {"kv_lens": table[0], "causal": True}, name, sm)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("q ", qkv(FP8)),
        ("q ", {"q": zeros(100, 128, dtype=BF16)}),
        ("q ", {"cu_seqlens_q": zeros(3, dtype=torch.int32)}),
        ("k ", {"k": qkv(torch.float16)["k"]}),
        ("k ", {"k": qkv(BF16, 64)["k"]}),
        ("v ", {"v": qkv(BF16)["q"]}),
        ("v ", {"v": None}),
        ("dtype", {"dtype": BF16}),
        ("block_size", {"block_size": (0, 1)}),
        ("kv_lens", {"kv_lens": zeros(3, dtype=torch.int32)}),
    ],
)
def test_sage_quantize_names_the_argument(sm, name, changes):
    assert_refused(attngen.sage_quantize, qkv(BF16) | changes, name, sm)


@pytest.mark.parametrize("function", [attngen.attention, attngen.sage_quantize])
@pytest.mark.parametrize("dim", [72, 272])
def test_kernels_need_head_sizes_of_whole_chunks_up_to_256(sm, function, dim):
    tensors = qkv(FP8 if function is attngen.attention else BF16, dim)
    with pytest.raises(ValueError, match=f"multiple of 16, up to 256, got {dim}"):
        attngen.explain(function, sm=sm, **tensors)


def test_sage_scales_lead_even_one_query_to_a_prefill_kernel(sm):
    step = qkv(FP8) | {"q": zeros(2, 1, 8, 128, dtype=FP8)}
    assert attngen.explain(attngen.attention, sm=sm, **step)[0].startswith("decode")
    [kernel] = attngen.explain(attngen.attention, sm=sm, **step, **sage(q=None))
    assert kernel.startswith("prefill")
