"""Quantising q and k by block of tokens, and v by channel."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._checks import REAL, expect_tensors
from attngen._sage_scales import SageScales, block_sizes

from ._attention_checks import check
from ._problem import Problem
from ._quantize import FP8, quantize
from ._scales import by_token
from ._sequences import Spans, key_spans, query_spans

Quantized = tuple[Tensor, Tensor, Tensor, SageScales]

_LARGEST = {torch.int8: 127.0, FP8: 448.0}
_LEAST_MAGNITUDE = 2.0**-24


class Usage(NamedTuple):
    """For each token of q or k, in its leading shape."""

    used: Tensor  # bool
    sequences: Tensor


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
    q, q_scales = _by_token_block(q, dtype, block_size[0])
    k, k_scales = _by_token_block(k, dtype, block_size[1])
    v_scales = _scales(_by_sequence(v.abs(), keys, problem.batch, "amax"), FP8)
    v, _ = quantize(v, FP8, v_scales[keys.sequences] if problem.batch else None)
    return q, k, v, SageScales(q_scales, k_scales, v_scales, block_size)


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


def usage(problem: Problem) -> tuple[Usage, Usage]:
    """Of the queries, and of the keys."""
    keys = key_spans(problem)
    if problem.cu_seqlens_k is None:
        keys = keys._replace(
            starts=keys.starts + problem.k.shape[1] * torch.arange(problem.batch, device="cpu")
        )
    return _usage(problem.q, query_spans(problem)), _usage(problem.k, keys)


def _usage(x: Tensor, spans: Spans) -> Usage:
    owners = torch.full((x.shape[:-2].numel(),), -1, device=x.device)
    for sequence, (start, length) in enumerate(
        zip(spans.starts.tolist(), spans.lengths.tolist(), strict=True)
    ):
        owners[start : start + length] = sequence
    owners = owners.view(x.shape[:-2])
    return Usage(owners >= 0, owners.clamp(min=0))


def _in_use(x: Tensor, tokens: Usage) -> Tensor:
    return x.float().masked_fill(~tokens.used[..., None, None], 0)


def _by_sequence(x: Tensor, tokens: Usage, batch: int, reduction: str) -> Tensor:
    rows, result = x.flatten(0, -3), x.new_zeros(batch, *x.shape[-2:])
    if batch == 0:
        return result
    return result.scatter_reduce(0, tokens.sequences.view(-1, 1, 1).expand_as(rows), rows, reduction)


def _by_token_block(x: Tensor, dtype: torch.dtype, block: int) -> tuple[Tensor, Tensor]:
    tokens = x.shape[-3]
    block = min(block, max(tokens, 1))
    by_row = pad(x.abs().amax(-1).mT, (0, -tokens % block))
    scales = _scales(torch.unflatten(by_row, -1, (by_row.shape[-1] // block, block)).amax(-1), dtype)
    return quantize(x, dtype, by_token(scales, block, tokens))[0], scales.contiguous()


def _scales(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    return magnitudes.clamp(min=_LEAST_MAGNITUDE) * (1 / _LARGEST[dtype])
