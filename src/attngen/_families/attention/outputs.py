"""Allocates the results of an attention call, in the dtype that its inputs and `out_dtype` call for."""

import torch
from torch import Tensor

from attngen._core.checks import expect, require_tensor
from attngen._core.formats import FP8

Result = Tensor | tuple[Tensor, Tensor]

_FP4_DTYPES = frozenset((torch.uint8, torch.float4_e2m1fn_x2))
_8_BIT_DTYPES = frozenset((FP8, torch.int8))


def checked_output(
    q: Tensor, v_name: str, v: Tensor, out: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    if out is not None:
        return require_out_dtype(out, dtype)
    if not isinstance(q, Tensor) or not isinstance(v, Tensor):
        require_tensor("q", q)
        require_tensor(v_name, v)
    shape, v_shape = q.shape, v.shape
    if len(shape) < 3 or not v_shape:
        return q.new_empty(0, 0)  # The call is about to be refused.
    v_dtype, dim = v.dtype, v_shape[-1]
    if v_dtype in _FP4_DTYPES:
        dim *= 2
    if dtype is None and dim == shape[-1] and q.dtype not in _8_BIT_DTYPES:
        if q.is_contiguous():
            return torch.empty_like(q)  # the quickest way to allocate
        return torch.empty_like(q, memory_format=torch.contiguous_format)
    return new_output(q, shape[:-1], dim, dtype)


def new_output(q: Tensor, rows: tuple[int, ...], dim: int, dtype: torch.dtype | None) -> Tensor:
    wide = (torch.bfloat16, torch.float16) if q.dtype in _8_BIT_DTYPES else (q.dtype,)
    if dtype is not None and dtype not in (*wide, FP8, *_FP4_DTYPES):
        allowed = ", ".join(map(str, wide))
        raise ValueError(f"out_dtype must be {allowed}, torch.float8_e4m3fn or torch.uint8, got {dtype}")
    return q.new_empty(*rows, dim // 2 if dtype in _FP4_DTYPES else dim, dtype=dtype or wide[0])


def require_out_dtype(out: Tensor, dtype: torch.dtype | None) -> Tensor:
    if require_tensor("out", out).dtype != dtype:
        raise ValueError(f"out must have out_dtype, {dtype}, got {out.dtype}")
    return out


def new_softmax(out: Tensor, mode: str) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The tensor to return, and the same as the `lse` or the `stats` argument."""
    rows = require_tensor("out", out).shape[:-1]
    if mode == "lse":
        lse = out.new_empty(size=rows, dtype=torch.float32)  # torch is slow to parse a positional tuple
        return lse, lse, None
    if mode == "stats":
        stats = out.new_empty(*rows, 2, dtype=torch.float32)
        return stats, None, stats
    raise ValueError(f"return_softmax must be 'lse', 'stats' or None, got {mode!r}")


def checked_softmax_out(softmax_out: Tensor, rows: tuple[int, ...], mode: str | None) -> Tensor:
    """`rows` is `[..., heads]`."""
    if mode not in ("lse", "stats"):
        raise ValueError(f"softmax_out needs a return_softmax of 'lse' or 'stats', got {mode!r}")
    expect("softmax_out", softmax_out, (torch.float32,), (*rows, 2) if mode == "stats" else (*rows,))
    return softmax_out
