"""`sageattn` and `sageattn_varlen` of SageAttention 2, on `sage_quantize` and attngen's kernels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import attngen
from attngen._core.checks import require_tensor
from attngen.compat._flash.tensors import aligned, check_heads

__all__ = ["sageattn", "sageattn_varlen"]

_HEAD_SIZES = (64, 128)
_KERNEL_CHOICES = ("qk_quant_gran", "pv_accum_dtype", "quantization_backend", "smooth_v")


def sageattn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensor_layout: str = "HND",
    is_causal: bool = False,
    sm_scale: float | None = None,
    return_lse: bool = False,
    *,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends with INT8 queries and keys and FP8 values, over heads of up to 128 channels.

    "HND" is `[batch, heads, tokens, dim]`, and "NHD" is `[batch, tokens, heads, dim]`.

    Returns:
        The output in that layout; with `return_lse`, also the float32 LSE `[batch, heads, tokens]`.
    """
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f'tensor_layout must be "HND" or "NHD", got {tensor_layout!r}')
    for name, heads in (("q", q), ("k", k), ("v", v)):
        check_heads(name, heads, ragged=False)
    if tensor_layout == "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scale = _checked_scale(q, k, is_causal, sm_scale, kwargs)
    options = {"causal": is_causal, "scale": scale, "return_softmax": "lse" if return_lse else None}
    found = _attend(q, k, v, smooth_k, {}, options)
    out, lse = found if return_lse else (found, None)
    out = out[..., : v.shape[-1]].transpose(1, 2) if tensor_layout == "HND" else out[..., : v.shape[-1]]
    if lse is None:
        return out  # type: ignore[no-any-return]
    if smooth_k and k.shape[1]:  # which took q · mean(k) off each score
        means = k.mean(1, keepdim=True, dtype=torch.float32).repeat_interleave(q.shape[2] // k.shape[2], 2)
        lse = lse + scale * (q * means).sum(-1)
    return out, lse.transpose(1, 2)


def sageattn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    is_causal: bool = False,
    sm_scale: float | None = None,
    smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:
    """As `sageattn`, over ragged `[tokens, heads, dim]` with int32 or int64 offsets."""
    for name, heads in (("q", q), ("k", k), ("v", v)):
        check_heads(name, heads, ragged=True)
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    for name, given in offsets.items():
        if require_tensor(name, given).dtype == torch.int64:  # one that does not fit stays a bad value
            offsets[name] = given.clamp(-1, 2**31 - 1).int()
    scale = _checked_scale(q, k, is_causal, sm_scale, kwargs)
    options = {"causal": is_causal, "scale": scale, "max_seqlen_q": max_seqlen_q}
    out: Tensor = _attend(q, k, v, smooth_k, offsets, options)
    return out[..., : v.shape[-1]]


def _checked_scale(
    q: Tensor, k: Tensor, is_causal: bool, scale: float | None, others: dict[str, Any]
) -> float:
    """SageAttention passes over keywords that it does not know, a mask among them. Those are refused here."""
    for name, value in others.items():
        is_off = value is None or (not isinstance(value, Tensor) and value == 0)
        if not is_off and name not in _KERNEL_CHOICES:
            raise NotImplementedError(f"sageattn does not serve {name}")
    dim = q.shape[-1]
    if k.shape[-1] != dim or not dim:
        raise ValueError(f"q and k must have one positive head size, got {dim} and {k.shape[-1]}")
    if is_causal and q.shape[-3] != k.shape[-3]:
        raise ValueError(f"is_causal needs as many queries as keys, got {q.shape[-3]} and {k.shape[-3]}")
    return float(dim**-0.5) if scale is None else scale


def _attend(
    q: Tensor, k: Tensor, v: Tensor, smooth_k: bool, offsets: dict[str, Any], options: dict[str, Any]
) -> Any:
    widest = max(q.shape[-1], v.shape[-1])
    if widest > _HEAD_SIZES[-1]:
        raise ValueError(f"sageattn takes heads of up to {_HEAD_SIZES[-1]} channels, got {widest}")
    size, dtype = _HEAD_SIZES[widest > _HEAD_SIZES[0]], q.dtype
    q, k, v = (aligned(x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1]))) for x in (q, k, v))
    q, k, v, sage = attngen.sage_quantize(q, k, v, smooth_k=smooth_k, **offsets)
    return attngen.attention(q, k, v, sage=sage, out_dtype=dtype, **offsets, **options)
