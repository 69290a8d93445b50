"""Quantising q and k by block of tokens, and v by channel."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._core.cache_checks import expect_flags
from attngen._core.checks import REAL, expect_tensors
from attngen._core.formats import FP8, quantize
from attngen._core.page_map import as_bytes
from attngen._families.attention.reference.checks import check
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sage_usage import Usage, usage
from attngen._families.attention.reference.scales import by_token
from attngen._families.attention.sage_scales import SageScales, block_sizes, mark_as_codes

Quantized = tuple[Tensor, Tensor, Tensor, SageScales]

_LARGEST = {torch.int8: 127.0, FP8: 448.0}
_LEAST_MAGNITUDE = 2.0**-24


def sage_quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dtype: torch.dtype = torch.int8,
    block_size: tuple[int, int] = (64, 64),
    smooth_k: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
) -> Quantized:
    """`attngen.sage_quantize` in plain PyTorch. Tokens that are not in use become 0."""
    check_arguments(q, k, v, dtype, block_size)
    expect_flags(smooth_k=smooth_k)
    if q.dtype not in REAL:
        raise ValueError(f"q has dtype {q.dtype}, but needs float16 or bfloat16")
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    problem = Problem(q, k, v, q_lens=q_lens, kv_starts=kv_starts, kv_lens=kv_lens, **offsets)  # type: ignore[arg-type]
    check(problem)
    queries, keys = usage(problem)
    q, k, v = _in_use(q, queries), _in_use(k, keys), _in_use(v, keys)
    if smooth_k and problem.batch:
        counts = _by_sequence(keys.used[..., None, None].double(), keys, problem.batch, "sum")
        means = _by_sequence(k.double(), keys, problem.batch, "sum") / counts.clamp(min=1)
        k = _in_use(k - means.float()[keys.sequences], keys)
    q, q_scales = _by_token_block(q, queries, dtype, block_size[0])
    k, k_scales = _by_token_block(k, keys, dtype, block_size[1])
    v_scales = _scales(_by_sequence(v.abs(), keys, problem.batch, "amax"), FP8)
    v = _codes(v, keys, FP8, v_scales[keys.sequences] if problem.batch else None)
    mark_as_codes(q)
    blocks = stored_block(q, block_size[0]), stored_block(k, block_size[1])
    return q, k, v, SageScales(q_scales, k_scales, v_scales, blocks, bool(smooth_k))


def stored_block(x: Tensor, block: int) -> int:
    """How many tokens one stored scale stands for. A ragged tensor's blocks start wherever a request does."""
    return 1 if x.ndim == 3 else block


def check_arguments(q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, block_size: tuple[int, int]) -> None:
    """What has to hold before the results can be allocated."""
    expect_tensors(q=q, k=k, v=v)
    block_sizes("block_size", block_size)
    if dtype not in _LARGEST:
        raise ValueError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {dtype}")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim not in (3, 4):
            raise ValueError(
                f"{name} must have shape [batch, tokens, heads, dim] or [tokens, heads, dim], "
                f"got {list(tensor.shape)}"
            )


def _in_use(x: Tensor, tokens: Usage) -> Tensor:
    return x.float().masked_fill(~tokens.used[..., None, None], 0)


def _by_sequence(x: Tensor, tokens: Usage, batch: int, reduction: str) -> Tensor:
    rows, result = x.flatten(0, -3), x.new_zeros(batch, *x.shape[-2:])
    if batch == 0:
        return result
    return result.scatter_reduce(0, tokens.sequences.view(-1, 1, 1).expand_as(rows), rows, reduction)


def _by_token_block(x: Tensor, tokens: Usage, dtype: torch.dtype, block: int) -> tuple[Tensor, Tensor]:
    length, by_row = x.shape[-3], x.abs().amax(-1).mT
    block = min(block, max(length, 1))
    if x.ndim == 3:
        places = torch.arange(length, device=x.device)
        leaders = (places - (places - tokens.firsts) % block).expand_as(by_row)
        largest = torch.zeros_like(by_row).scatter_reduce(1, leaders, by_row, "amax").gather(1, leaders)
    else:
        by_row = pad(by_row, (0, -length % block))
        largest = torch.unflatten(by_row, -1, (by_row.shape[-1] // block, block)).amax(-1)
    scales = _scales(largest, dtype)
    return _codes(x, tokens, dtype, by_token(scales, stored_block(x, block), length)), scales.contiguous()


def _codes(x: Tensor, tokens: Usage, dtype: torch.dtype, scales: Tensor | None) -> Tensor:
    return as_bytes(quantize(x, dtype, scales)[0]).masked_fill(~tokens.used[..., None, None], 0).view(dtype)


def _scales(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    return magnitudes.clamp(min=_LEAST_MAGNITUDE) * (1 / _LARGEST[dtype])
