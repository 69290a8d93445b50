"""PyTorch's `scaled_dot_product_attention`, on attngen's kernels."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import attngen
from attngen._core import library
from attngen._core.checks import require_tensor
from attngen._families.attention.reference.backward import MOST_CHANNELS
from attngen.compat._flash.tensors import SIXTEEN_BITS, aligned, dense_rows, padded

__all__ = ["routed", "scaled_dot_product_attention"]

_LARGEST_HEAD = 512
_MOST_DROPOUT = 0.999


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attends from `[..., heads, queries, dim]` over `[..., heads, keys, dim]`, with PyTorch's meaning.

    So the causal mask is aligned top-left, unlike that of `attngen.attention`: query i sees the keys up to i.
    A bool `attn_mask` shows the keys where it is True, and any other is added to the scores.

    Raises:
        ValueError: An argument is wrong, or is float32 on a GPU.
        NotImplementedError: The call has nested tensors or a `CausalBias`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if require_tensor(name, tensor).ndim < 2:
            raise ValueError(f"{name} must have shape [..., tokens, dim], got {list(tensor.shape)}")
    if lacking := _unserved(query, key, value, attn_mask):
        raise NotImplementedError(f"attngen's scaled_dot_product_attention does not serve {lacking}")
    (queries, dim), (keys, dim_v) = query.shape[-2:], value.shape[-2:]
    if key.shape[-2:] != (keys, dim):
        raise ValueError(
            f"key must have value's {keys} tokens and query's {dim} channels, got {list(key.shape)}"
        )
    q, k, v = (x.to(_dtype_for(x)) for x in (query, key, value))
    leading, (q, k, v) = _by_batch_and_head(q, k, v, enable_gqa)
    if not (q.numel() and v.numel()):
        return q.new_zeros(*leading, queries, dim_v)

    options: dict[str, Any] = {}
    if is_causal and queries > keys:
        options["window"] = None, queries - keys
    elif is_causal:
        k, v, options["causal"] = k[:, :, :queries], v[:, :, :queries], True
    if attn_mask is not None:
        options |= _mask_options(attn_mask, (*leading, queries, keys), q.dtype)
    scale = dim**-0.5 if scale is None else scale
    if scale <= 0:  # the kernels take only positive ones
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    q, k, v = (aligned(padded(x.transpose(1, 2))) for x in (q, k, v))
    out: Any = attngen.attention(q, k, v, scale=scale, dropout=dropout_p, **options)
    result: Tensor = out[..., :dim_v].transpose(1, 2).reshape(*leading, queries, dim_v)
    return result


@contextmanager
def routed() -> Iterator[None]:
    """Meanwhile, in all threads, `torch.nn.functional.scaled_dot_product_attention` runs on attngen.

    A call stays with PyTorch if it is not in 16 bits, has heads above 512, or has something that the drop-in
    does not serve. So does one with gradients or dropout, if it has heads above 256 or the library cannot
    train.
    """
    theirs = F.scaled_dot_product_attention

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *more: Any,
        **options: Any,
    ) -> Tensor:
        call = query, key, value, attn_mask, dropout_p
        is_tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4])
        is_ours = not _unserved(*call[:4]) and _dtype_for(query) in SIXTEEN_BITS
        largest = _LARGEST_HEAD
        if is_ours and (is_tracked or dropout_p):
            is_ours, largest = (
                dropout_p <= _MOST_DROPOUT and (query.is_cpu or _library_trains()),
                MOST_CHANNELS,
            )
        if is_ours and max(query.shape[-1], value.shape[-1]) <= largest:
            return scaled_dot_product_attention(*call, *more, **options)
        return theirs(*call, *more, **options)

    F.scaled_dot_product_attention = attend
    try:
        yield
    finally:
        F.scaled_dot_product_attention = theirs


def _library_trains() -> bool:
    return "backward" in library.built_families()


# As torch.compiler.assume_constant_result does, which would import the compiler.
vars(_library_trains)["_dynamo_marked_constant"] = True


def _unserved(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str:
    if type(mask).__name__ == "CausalBias":  # importing it would bring in torch's compiler
        return "a CausalBias; attngen.attention's own causal mask is aligned bottom-right"
    return "nested tensors" if query.is_nested or key.is_nested or value.is_nested else ""


def _dtype_for(tensor: Tensor) -> torch.dtype:
    device = tensor.device.type
    is_cast = not tensor.is_meta and torch.is_autocast_enabled(device) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def _by_batch_and_head(
    q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], list[Tensor]]:
    """The result's leading axes, and each tensor as `[batch, heads, tokens, dim]`."""
    rank = max(q.ndim, k.ndim, v.ndim)
    tensors = [x[(None,) * (max(rank, 4) - x.ndim)] for x in (q, k, v)]
    counts = [x.shape[-3] for x in tensors]
    heads = counts[0] if enable_gqa or counts[0] != 1 else max(counts[1:])
    if not all(count in (1, heads) or (enable_gqa and count and heads % count == 0) for count in counts):
        rule = "divide query's" if enable_gqa else "be equal or 1, unless enable_gqa is set"
        raise ValueError(f"the heads of key and value must {rule}, got {counts}")
    try:
        batch = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))  # type: ignore[no-untyped-call]
    except RuntimeError:
        shapes = [list(x.shape) for x in (q, k, v)]
        raise ValueError(f"the leading axes of query, key and value must broadcast, got {shapes}") from None
    kv_heads = counts[1] if counts[1] == counts[2] else heads
    for i, wanted in enumerate((heads, kv_heads, kv_heads)):
        x = tensors[i] if counts[i] == wanted else tensors[i].repeat_interleave(wanted // counts[i], -3)
        tensors[i] = x.expand(*batch, *x.shape[-3:]).flatten(0, -4)
    return (*batch, heads)[max(4 - rank, 0) :], tensors


def _mask_options(mask: Tensor, scores: tuple[int, ...], dtype: torch.dtype) -> dict[str, Any]:
    shape, rank = require_tensor("attn_mask", mask).shape, max(len(scores), 4)
    if len(shape) > len(scores) or any(
        size not in (1, full) for size, full in zip(shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(f"attn_mask must broadcast to {list(scores)}, got {list(shape)}")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask must be bool or floating point, got {mask.dtype}")
    mask = mask[(None,) * (rank - mask.ndim)]
    if math.prod(mask.shape[:-3]) > 1:
        mask = mask.expand(*scores[:-3], *mask.shape[-3:])
    mask = mask.flatten(0, -4)
    if mask.dtype == torch.bool:
        return {"mask": attngen.Mask.from_bool(mask)}
    return {"bias": dense_rows(mask if mask.dtype == dtype else mask.float())}
