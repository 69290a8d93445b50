"""Brings tensors that FlashAttention accepts into the form that attngen does. Most pass untouched."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attngen._core.checks import refuse_shape, require_tensor, stacked_shape

Result = tuple[Tensor, Tensor | None]  # the output, and the LSE if it was asked for

SIXTEEN_BITS = (torch.bfloat16, torch.float16)

_HEAD_SIZE_MULTIPLE = 8


def check_heads(name: str, heads: Tensor, ragged: bool, size: int | None = None) -> None:
    shape = require_tensor(name, heads).shape
    if len(shape) != (3 if ragged else 4):
        refuse_shape(name, heads, ragged, "heads, dim")
    if size is not None and shape[-1] != size:
        check_head_size(name, heads, size)


def check_head_size(name: str, heads: Tensor, size: int) -> None:
    """Padding would hide a small difference from the library's own check."""
    if heads.shape[-1] != size:
        raise ValueError(f"{name} must have a head size of {size}, got {heads.shape[-1]}")


def needs_padding(dim: int, dim_v: int) -> bool:
    return dim % _HEAD_SIZE_MULTIPLE != 0 or dim_v % _HEAD_SIZE_MULTIPLE != 0


def padded(heads: Tensor) -> Tensor:
    """With zeros up to a head size that the kernels take, which change no score. FP8 has to have one."""
    missing = -heads.shape[-1] % _HEAD_SIZE_MULTIPLE
    return F.pad(heads, (0, missing)).contiguous() if missing and heads.dtype.itemsize > 1 else heads


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()


def aligned(heads: Tensor) -> Tensor:
    """A copy, unless each row of these 16-bit heads has memory of its own at a multiple of 16 bytes."""
    steps = [stride for size, stride in zip(heads.shape[:-1], heads.stride(), strict=False) if size > 1]
    offset = 0 if torch.compiler.is_compiling() else heads.storage_offset()
    is_fit = heads.stride(-1) == 1 and offset % 8 == 0 and all(step and step % 8 == 0 for step in steps)
    return heads if is_fit else heads.clone(memory_format=torch.contiguous_format)


def unpadded(result: Tensor, size: int, out: Tensor | None) -> Tensor:
    """Takes the first `size` channels of a result, into `out` if there is one."""
    if out is None:
        return result if result.shape[-1] == size else result[..., :size].contiguous()
    return out if result is out else out.copy_(result[..., :size])


def indices(name: str, tensor: Tensor | None, count: int | None = None) -> Tensor | None:
    """Checks `[count]` indices before any arithmetic, which would broadcast and promote wrong ones."""
    if tensor is None:
        return None
    if require_tensor(name, tensor).dtype is not torch.int32:
        raise ValueError(f"{name} must be int32, got {tensor.dtype}")
    if tensor.ndim != 1 or (count is not None and tensor.shape[0] != count):
        wanted = "batch + 1" if count is None else count
        raise ValueError(f"{name} must have shape [{wanted}], got {list(tensor.shape)}")
    return dense_rows(tensor)


def table(name: str, tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if require_tensor(name, tensor).ndim != 2 or tensor.dtype != torch.int32:
        raise ValueError(f"{name} must be int32 [batch, pages], got {tensor.dtype} {list(tensor.shape)}")
    return dense_rows(tensor)


def unstack(name: str, stacked: Tensor, count: int, ragged: bool = False) -> tuple[Tensor, ...]:
    stacked_shape(name, stacked, count, ragged)
    return stacked.unbind(-3)
