"""Refuses attention calls whose shapes, dtypes or options are wrong. Reads no tensor's values."""

import math
from itertools import product

import torch
from torch import Tensor

from attngen._core.checks import INDEX, LENGTH_LIMIT, REAL, Shape, expect, expect_tensors
from attngen._core.formats import FP8, NVFP4_BLOCK, is_nvfp4, is_quantized
from attngen._core.overlap import is_same_view, require_apart, require_writable
from attngen._families.attention import mask, sage_scales
from attngen._families.attention.reference.problem import Problem, channels, factor_pair

_AT_LEAST_FLOAT32 = (torch.float32, torch.float64)
_BLOCK_SCALE = (FP8, torch.uint8)
_WIDEST_IN_PLACE = 256  # a wider V takes two launches, of which the second reads q again


def check(problem: Problem) -> None:
    _check_devices(problem)
    _check_queries(problem)
    _check_keys(problem)
    _check_scores(problem)
    _check_cache_scales(problem)
    _check_tree_and_beams(problem)
    _check_ring(problem)
    _check_masks(problem)
    _check_biases(problem)
    _check_key_blocks(problem)
    _check_8_bit_options(problem)
    _check_skipping(problem)
    _check_output(problem)
    _check_writes(problem)


def check_like_the_library(problem: Problem) -> None:
    """What `attngen.reference` could compute, but the CPU path refuses so that a GPU holds no surprise."""
    check(problem)
    for name in ("causal", "batch_invariant", "fast_fp8"):
        if not isinstance(value := getattr(problem, name), int):
            raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    if problem.page_table is not None:
        expect_tensors(kv_lens=problem.kv_lens)
    if (problem.key_block_size or 0) >= LENGTH_LIMIT:
        raise ValueError(f"key_block_size must stay under 2^29, got {problem.key_block_size}")
    if problem.heads == 0:
        raise ValueError("q must have at least one head, got 0")
    if problem.scale is not None and not 1e-30 <= problem.scale <= 1e30:
        raise ValueError(f"scale must be from 1e-30 to 1e30, got {problem.scale}")
    for name, value in (
        ("scale", problem.scale),
        ("softcap", problem.softcap),
        *product(["skip_softmax"], factor_pair(problem.skip_softmax)),
    ):
        if isinstance(value, bool):
            raise TypeError(f"{name} must be a float, got bool")
        if value and not 0 < torch.tensor(value, dtype=torch.float32, device="cpu") < math.inf:
            raise ValueError(f"{name} must fit float32, got {value}")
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


def _expect_count(name: str, value: int | None) -> None:
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < 0):
        raise ValueError(f"{name} is {value!r}, but needs to be None or an integer of at least 0")


def _check_devices(problem: Problem) -> None:
    expect_tensors(q=problem.q, k=problem.k, v=problem.v)
    for name, value in _tensors(problem).items():
        if value.device != problem.q.device:
            raise ValueError(f"{name} is on {value.device}, but needs to be on {problem.q.device}, like q")


def _tensors(problem: Problem) -> dict[str, Tensor]:
    arguments = dict(vars(problem))
    if problem.mask is not None:
        arguments["mask.blocks"], _, _, arguments["mask.bits"], _ = mask.unpack(problem.mask)
    if problem.sage is not None:
        arguments["sage.q"], arguments["sage.k"], arguments["sage.v"], *_ = sage_scales.unpack(problem.sage)
    return {name: value for name, value in arguments.items() if isinstance(value, Tensor)}


def _check_queries(problem: Problem) -> None:
    offsets = problem.cu_seqlens_q
    expect("cu_seqlens_q", offsets, INDEX, ("batch + 1",))
    if offsets is not None and len(offsets) == 0:
        raise ValueError("cu_seqlens_q is empty, but needs batch + 1 offsets")
    leading = ("batch", "tokens") if offsets is None else ("tokens",)
    expect("q", problem.q, (*REAL, FP8, torch.int8), (*leading, "heads", "dim"))
    if problem.q.shape[-1] == 0:
        raise ValueError("q has a head size of 0, but needs at least one channel")
    _expect_count("max_seqlen_q", problem.max_seqlen_q)
    for name in ("q_lens", "kv_starts", "kv_lens"):
        expect(name, getattr(problem, name), INDEX, (problem.batch,))


def _check_keys(problem: Problem) -> None:
    q, k, v = problem.q, problem.k, problem.v
    expect("cu_seqlens_k", problem.cu_seqlens_k, INDEX, (problem.batch + 1,))
    expect("page_table", problem.page_table, INDEX, (problem.batch, "pages"))
    leading: Shape
    if problem.page_table is None:
        k_name, v_name = "k", "v"
        leading = (problem.batch, "tokens") if problem.cu_seqlens_k is None else ("tokens",)
    else:
        k_name, v_name = "k_cache", "v_cache"
        leading = ("pages", "page_size")
        if q.dtype == torch.int8:
            raise ValueError("q is int8, but with a page_table needs 16 bits or float8_e4m3fn")
    is_cache_format = problem.page_table is not None and is_quantized(k.dtype)
    dtype = k.dtype if is_cache_format and not problem.has_8_bit_queries else q.dtype
    # Wide queries may read a 16-bit cache, which is how the kernels' inputs are evaluated in float64.
    dtypes = REAL[: REAL.index(dtype) + 1] if dtype in _AT_LEAST_FLOAT32 else (dtype,)
    expect(k_name, k, dtypes, (*leading, "kv_heads", "dim"))
    expect(v_name, v, (FP8 if q.dtype == torch.int8 else k.dtype,), (*k.shape[:-1], "dim_v"))
    if channels(k) != q.shape[-1]:
        raise ValueError(f"{k_name} has head size {channels(k)}, but needs q's, {q.shape[-1]}")
    if problem.kv_heads == 0 or problem.heads % problem.kv_heads:
        raise ValueError(f"{k_name} has {problem.kv_heads} heads, but needs a divisor of q's {problem.heads}")
    if problem.page_table is not None and k.shape[1] == 0:
        raise ValueError("k_cache has a page size of 0, but needs at least one token a page")


def _check_scores(problem: Problem) -> None:
    for name, value in (("scale", problem.scale), ("softcap", problem.softcap or None)):
        if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ValueError(f"{name} is {value!r}, but needs to be a positive, finite number")
    if problem.window is not None:
        if not isinstance(problem.window, tuple | list) or len(problem.window) != 2:
            raise ValueError(f"window is {problem.window!r}, but needs to be (left, right)")
        for side in problem.window:
            _expect_count("a side of window", side)
    expect(
        "alibi_slopes",
        problem.alibi_slopes,
        _AT_LEAST_FLOAT32,
        (problem.heads,),
        (problem.batch, problem.heads),
    )
    expect("sinks", problem.sinks, _AT_LEAST_FLOAT32, (problem.heads,))


def _check_cache_scales(problem: Problem) -> None:
    by_head = (problem.kv_heads,), (problem.batch, problem.kv_heads)
    for name, cache in (("k", problem.k), ("v", problem.v)):
        expect(
            f"{name}_scale", getattr(problem, f"{name}_scale"), _AT_LEAST_FLOAT32, (), (1,), (1, 1), *by_head
        )
        block_scales = getattr(problem, f"{name}_block_scales")
        check_block_scales(
            f"{name}_block_scales", block_scales, cache.dtype, cache.shape[:-1], channels(cache)
        )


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


def _check_tree_and_beams(problem: Problem) -> None:
    expect("tree_mask", problem.tree_mask, INDEX, (*problem.q.shape[:-2], "words"))
    if problem.tree_mask is not None and not problem.causal:
        raise ValueError("tree_mask needs causal=True")
    indirection = problem.cache_indirection
    expect("cache_indirection", indirection, INDEX, ("requests", "beams", "slots"))
    if indirection is not None and indirection.shape[:2].numel() != problem.batch:
        raise ValueError(
            f"cache_indirection has shape {list(indirection.shape)}, "
            f"but needs requests * beams to be the batch, {problem.batch}"
        )


def _check_ring(problem: Problem) -> None:
    for name in ("kept_tokens", "ring_size"):
        _expect_count(name, getattr(problem, name))
        if getattr(problem, name) and problem.window_left is None:
            raise ValueError(f"{name} needs a window with a left side")
    if not problem.ring_size or problem.page_table is None:
        return
    if problem.kv_starts is not None:
        raise ValueError("ring_size and kv_starts exclude each other")
    least = (problem.kept_tokens or 0) + (problem.window_left or 0) + max(problem.longest_query, 1)
    most = problem.page_table.shape[1] * problem.k.shape[1]
    if not least <= problem.ring_size <= most:
        raise ValueError(
            f"ring_size is {problem.ring_size}, but needs to hold the kept tokens, the window and the "
            f"queries ({least} slots) and to fit the page table ({most} slots)"
        )


def _exclude(problem: Problem, name: str, *others: str) -> None:
    for other in others:
        value = getattr(problem, other)
        if getattr(problem, name) is not None and (isinstance(value, Tensor) or value):
            raise ValueError(f"{name} and {other} exclude each other")


def _expect_matrices(
    problem: Problem, name: str, tensor: Tensor | None, dtypes: tuple[torch.dtype, ...], *last_axes: str
) -> None:
    leading: dict[Shape, None] = dict.fromkeys(product((problem.batch, 1), (problem.heads, 1)))
    expect(name, tensor, dtypes, *((*axes, *last_axes) for axes in leading))


def _check_masks(problem: Problem) -> None:
    _expect_count("chunk_size", problem.chunk_size)
    expect("key_ranges", problem.key_ranges, INDEX, (*problem.q.shape[:-2], 2))
    _exclude(problem, "key_ranges", "tree_mask", "ring_size", "kept_tokens")
    if problem.mask is not None:
        blocks, _, bits, keys = problem.mask
        _expect_count("mask.keys", keys)
        _expect_matrices(problem, "mask.blocks", blocks, (torch.uint8,), "query blocks", "key blocks")
        _expect_matrices(problem, "mask.bits", bits, INDEX, "tokens", "words")


def _check_biases(problem: Problem) -> None:
    dtypes = REAL if problem.q.dtype in _AT_LEAST_FLOAT32 else (problem.q.dtype, torch.float32)
    if problem.has_8_bit_queries:
        dtypes = _AT_LEAST_FLOAT32
    _expect_matrices(problem, "bias", problem.bias, dtypes, "tokens", "keys")
    table = problem.distance_bias
    expect("distance_bias", table, _AT_LEAST_FLOAT32, (problem.heads, "2 * reach + 1"))
    if table is not None and table.shape[1] % 2 == 0:
        raise ValueError(f"distance_bias has {table.shape[1]} columns, but needs an odd number")
    _exclude(problem, "distance_bias", "tree_mask")


def _check_key_blocks(problem: Problem) -> None:
    for name, leading in (("key_blocks", (problem.batch,)), ("query_key_blocks", problem.q.shape[:-2])):
        shapes: list[Shape] = [(*leading, heads, "blocks") for heads in dict.fromkeys((problem.kv_heads, 1))]
        expect(name, getattr(problem, name), INDEX, *shapes)
        _exclude(problem, name, "key_ranges", "ring_size", "kept_tokens")
    _exclude(problem, "key_blocks", "query_key_blocks")
    size = problem.key_block_size
    _expect_count("key_block_size", size)
    if problem.key_blocks is None and problem.query_key_blocks is None:
        if size:
            raise ValueError("key_block_size needs key_blocks or query_key_blocks")
    elif not size or size % 16:
        raise ValueError(f"key_block_size is {size}, but needs to be a positive multiple of 16")


def _check_8_bit_options(problem: Problem) -> None:
    if not problem.has_8_bit_queries:
        for name in ("q_scale", "sage", *(("k_scale", "v_scale") if problem.page_table is None else ())):
            if getattr(problem, name) is not None:
                raise ValueError(f"{name} needs an FP8 or INT8 q, but q is {problem.q.dtype}")
        if problem.fast_fp8:
            raise ValueError(f"fast_fp8 needs an FP8 or INT8 q, but q is {problem.q.dtype}")
    counts = dict.fromkeys((problem.heads, problem.kv_heads))
    by_head = [(*batch, heads) for batch in ((), (problem.batch,)) for heads in counts]
    expect("q_scale", problem.q_scale, _AT_LEAST_FLOAT32, (), (1,), (1, 1), *by_head)
    if (sage := problem.sage) is None:
        scales = problem.q_scale, problem.k_scale, problem.scale
        if problem.q.dtype == torch.int8 and all(scale is None for scale in scales):
            raise ValueError("an int8 q needs sage, q_scale, k_scale or scale")
        return
    sage_scales.require_true_scores(sage, problem.softcap, problem.sinks, problem.variant)
    for name, stored, block in zip("qk", (problem.q, problem.k), sage.block_size, strict=True):
        *batch, tokens, heads, _ = stored.shape
        expect(f"sage.{name}", getattr(sage, name), _AT_LEAST_FLOAT32, (*batch, heads, -(-tokens // block)))
    by_channel = problem.kv_heads, problem.dim_v
    expect("sage.v", sage.v, _AT_LEAST_FLOAT32, by_channel, (problem.batch, *by_channel))


def _check_skipping(problem: Problem) -> None:
    factors = factor_pair(problem.skip_softmax)
    for factor in factors:
        if factor is not None and not (isinstance(factor, int | float) and 0 <= factor < math.inf):
            raise ValueError(f"skip_softmax has {factor!r}, but needs finite factors of at least 0")
    if problem.skip_counts is not None and not any(factors):
        raise ValueError("skip_counts needs a positive factor in skip_softmax")
    expect("skip_counts", problem.skip_counts, (torch.int64,), (2,))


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
    expect("out_scale", problem.out_scale, _AT_LEAST_FLOAT32, (), (1,))
    check_block_scales("out_block_scales", problem.out_block_scales, dtype, leading, problem.dim_v)
    expect("out", problem.out, (dtype,), (*leading, problem.dim_v // (2 if is_nvfp4(dtype) else 1)))


def _check_writes(problem: Problem) -> None:
    others = _tensors(problem)
    for name in ("out", "out_block_scales", "skip_counts"):
        written = others.pop(name, None)
        require_writable(name, written)
        is_in_place = name == "out" and problem.dim_v <= _WIDEST_IN_PLACE and is_same_view(written, problem.q)
        require_apart(name, written, **(others | {"q": None} if is_in_place else others))
