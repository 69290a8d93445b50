"""The checks of an attention call that its declaration cannot state. They read no tensor's values."""

import torch
from torch import Tensor

from attngen._core.checks import LENGTH_LIMIT, REAL, expect
from attngen._core.declared import check_declared
from attngen._core.formats import FP8, NVFP4_BLOCK, is_nvfp4, is_quantized
from attngen._core.overlap import require_apart
from attngen._families.attention.reference.problem import Problem, channels
from attngen_families.attention.attention import Attention

_AT_LEAST_FLOAT32 = (torch.float32, torch.float64)
_BLOCK_SCALE = (FP8, torch.uint8)
_WIDEST_IN_PLACE = 256  # a wider V takes two launches, of which the second reads q again


def check(problem: Problem) -> None:
    check_declared(problem, unallocated=("out",))
    _check_keys(problem)
    _check_beams_and_ring(problem)
    _check_patterns(problem)
    _check_8_bit_options(problem)
    _check_output(problem)


def check_like_the_library(problem: Problem) -> None:
    """What `attngen.reference` could compute, but the CPU path refuses so that a GPU holds no surprise."""
    check(problem)
    if (problem.key_block_size or 0) >= LENGTH_LIMIT:
        raise ValueError(f"key_block_size must stay under 2^29, got {problem.key_block_size}")
    if problem.heads == 0:
        raise ValueError("q must have at least one head, got 0")
    bound, tokens = problem.max_seqlen_q, problem.q.shape[-3]
    if problem.cu_seqlens_q is None and bound and bound < tokens:
        raise ValueError(f"max_seqlen_q must be at least q's {tokens} tokens a sequence, got {bound}")
    if problem.q.dtype not in _AT_LEAST_FLOAT32:  # which only the CPU path has, in any size
        _check_head_sizes(problem)


def _check_head_sizes(problem: Problem) -> None:
    most = 256 if problem.has_8_bit_queries else 512
    for name, tensor in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        multiple = 32 if is_nvfp4(tensor.dtype) else 16 // tensor.element_size()
        if not 0 < (dim := channels(tensor)) <= most or dim % multiple:
            raise ValueError(
                f"{name} must have a head size that is a multiple of {multiple}, up to {most}, got {dim}"
            )
    if is_nvfp4(problem.result_dtype) and problem.dim_v % 32:
        raise ValueError(f"an FP4 out needs a head size that is a multiple of 32, got {problem.dim_v}")


def _check_keys(problem: Problem) -> None:
    q, k, v, is_paged = problem.q, problem.k, problem.v, problem.page_table is not None
    k_name, v_name = ("k_cache", "v_cache") if is_paged else ("k", "v")
    if q.shape[-1] == 0:
        raise ValueError("q must have at least one channel, got a head size of 0")
    if is_paged and q.dtype == torch.int8:
        raise ValueError("q must not be int8 with a page_table: use float8_e4m3fn")
    dtype = k.dtype if is_paged and is_quantized(k.dtype) and not problem.has_8_bit_queries else q.dtype
    # Wide queries may read a 16-bit cache, which is how the kernels' inputs are evaluated in float64.
    expect(k_name, k, REAL[: REAL.index(dtype) + 1] if dtype in _AT_LEAST_FLOAT32 else (dtype,), k.shape)
    expect(v_name, v, (FP8 if q.dtype == torch.int8 else k.dtype,), v.shape)
    if channels(k) != q.shape[-1]:
        raise ValueError(f"{k_name} must have q's head size, {q.shape[-1]}, got {channels(k)}")
    if problem.kv_heads == 0 or problem.heads % problem.kv_heads:
        raise ValueError(
            f"{k_name} must have a number of heads that divides q's {problem.heads}, got {problem.kv_heads}"
        )
    if is_paged and k.shape[1] == 0:
        raise ValueError("k_cache must have a page size of at least 1, got 0")
    check_block_scales("k_block_scales", problem.k_block_scales, k.dtype, k.shape[:-1], channels(k))
    check_block_scales("v_block_scales", problem.v_block_scales, v.dtype, v.shape[:-1], channels(v))


def check_block_scales(
    name: str, block_scales: Tensor | None, dtype: torch.dtype, leading: tuple[int, ...], dim: int
) -> None:
    if not is_nvfp4(dtype):
        if block_scales is not None:
            raise ValueError(f"{name} belongs to NVFP4 data, but the data is {dtype}")
    elif block_scales is None:
        raise ValueError(f"{name} is missing, but NVFP4 data needs it")
    elif dim % NVFP4_BLOCK:
        raise ValueError(f"{name} needs a head size that is a multiple of {NVFP4_BLOCK}, not {dim}")
    else:
        expect(name, block_scales, _BLOCK_SCALE, (*leading, dim // NVFP4_BLOCK))


def _check_beams_and_ring(problem: Problem) -> None:
    if problem.cache_indirection is not None and problem.size.requests * problem.size.beams != problem.batch:
        raise ValueError(
            f"cache_indirection must have requests * beams = the batch, {problem.batch}, "
            f"got {problem.size.requests} * {problem.size.beams}"
        )
    if not problem.ring_size or problem.page_table is None:
        return
    least = (problem.kept_tokens or 0) + (problem.window_left or 0) + max(problem.longest_query, 1)
    most = problem.page_table.shape[1] * problem.k.shape[1]
    if not least <= problem.ring_size <= most:
        raise ValueError(
            f"ring_size is {problem.ring_size}, but needs to hold the kept tokens, the window and the "
            f"queries ({least} slots) and to fit the page table ({most} slots)"
        )


def _check_patterns(problem: Problem) -> None:
    for name in ("bias", "query_distance_bias"):
        if (bias := getattr(problem, name)) is not None and problem.q.dtype not in _AT_LEAST_FLOAT32:
            dtypes = _AT_LEAST_FLOAT32 if problem.has_8_bit_queries else (problem.q.dtype, torch.float32)
            expect(name, bias, dtypes, bias.shape)
    if (table := problem.distance_bias) is not None and table.shape[1] % 2 == 0:
        raise ValueError(f"distance_bias must have an odd number of columns, got {table.shape[1]}")
    size = problem.key_block_size or 0
    if (problem.key_blocks is not None or problem.query_key_blocks is not None) and (not size or size % 4):
        raise ValueError(f"key_block_size must be a positive multiple of 4, got {size}")


def _check_8_bit_options(problem: Problem) -> None:
    fine = "q_token_scales", "k_token_scales", "v_channel_scales"
    if not problem.has_8_bit_queries:
        for name in ("q_scale", *fine, *(("k_scale", "v_scale") if problem.page_table is None else ())):
            if getattr(problem, name) is not None:
                label = Attention.parameters()[name].label
                raise ValueError(f"{label} needs an FP8 or INT8 q, but q is {problem.q.dtype}")
        if problem.fast_fp8:
            raise ValueError(f"fast_fp8 needs an FP8 or INT8 q, but q is {problem.q.dtype}")
    elif problem.dropout:
        raise ValueError(f"dropout needs a q of 16 bits, got {problem.q.dtype}")
    scales = (getattr(problem, name) for name in ("q_scale", "k_scale", "scale", *fine))
    if problem.q.dtype == torch.int8 and all(scale is None for scale in scales):
        raise ValueError("an int8 q needs sage, q_scale, k_scale or scale")
    for name, stored, given, block in (
        ("sage.q", problem.q, problem.q_token_scales, problem.q_token_block),
        ("sage.k", problem.k, problem.k_token_scales, problem.k_token_block),
    ):
        *batch, tokens, heads, _ = stored.shape
        expect(name, given, _AT_LEAST_FLOAT32, (*batch, heads, -(-tokens // (block or 1))))
    if (by_channel := problem.v_channel_scales) is not None and by_channel.shape[-1] != problem.dim_v:
        raise ValueError(f"sage.v must have v's head size, {problem.dim_v}, got {by_channel.shape[-1]}")


def _check_output(problem: Problem) -> None:
    if problem.return_softmax not in (None, False, "lse", "stats"):
        raise ValueError(f"return_softmax is {problem.return_softmax!r}, but needs 'lse', 'stats' or None")
    dtype, leading = problem.result_dtype, problem.q.shape[:-1]
    narrow = problem.has_8_bit_queries
    quantized = (narrow or problem.page_table is not None) and (dtype == FP8 or is_nvfp4(dtype))
    if dtype not in (REAL if narrow else (problem.q.dtype,)) and not quantized:
        name = "out" if problem.out_dtype is None else "out_dtype"
        if narrow:
            raise ValueError(f"{name} is {dtype}, but needs bfloat16, float16, FP8 or NVFP4")
        raise ValueError(f"{name} is {dtype}, but needs q's {problem.q.dtype} (or FP8 or NVFP4, if paged)")
    if problem.out_scale is not None and not quantized:
        raise ValueError(f"out_scale needs an FP8 or NVFP4 output, but the output is {dtype}")
    check_block_scales("out_block_scales", problem.out_block_scales, dtype, leading, problem.dim_v)
    expect("out", problem.out, (dtype,), (*leading, problem.dim_v // (2 if is_nvfp4(dtype) else 1)))
    if problem.dim_v > _WIDEST_IN_PLACE:
        require_apart("out", problem.out, q=problem.q)
