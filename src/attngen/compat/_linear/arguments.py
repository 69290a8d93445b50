"""Brings the originals' arguments into the form that `attngen.linear` takes. Most tensors pass untouched."""

from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attngen._core.checks import require_tensor

_ALIGNMENT = 16  # bytes


def refuse_features(**options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"attngen has no kernel for {name}")


def with_axes(name: str, tensor: Tensor, axes: str) -> Tensor:
    if require_tensor(name, tensor).ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], got {list(tensor.shape)}")
    return tensor


def with_shape(name: str, tensor: Tensor, *shape: int) -> Tensor:
    if require_tensor(name, tensor).shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    return tensor


def aligned(tensor: Tensor) -> Tensor:
    """The tensor itself if its rows are dense and start at multiples of 16 bytes, else a copy."""
    *outer, last = tensor.stride()
    step = _ALIGNMENT // tensor.element_size()
    is_misplaced = not is_compiling() and type(tensor) is Tensor and tensor.data_ptr() % _ALIGNMENT
    if last != 1 or is_misplaced or any(stride % step for stride in outer):
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


def gates_beside(values: Tensor, gates: Tensor) -> Tensor:
    """The kernels read gates in the dtype of the values, or in float32."""
    return gates if gates.dtype in (values.dtype, torch.float32) else gates.float()


def conv_activation(activation: str | bool | None) -> Literal["silu"] | None:
    if activation is None or activation is False:
        return None
    if activation not in ("silu", "swish", True):
        raise NotImplementedError(f"activation must be 'silu', 'swish' or None, got {activation!r}")
    return "silu"


def real_tokens(slots: Tensor, first_slot: int, tokens: int = 1) -> Tensor:
    """`seq_lens` that make padding of the requests below `first_slot`, so that their results are zeros."""
    lengths = torch.empty(slots.shape, dtype=torch.int32, device=slots.device)
    torch.ge(slots, first_slot, out=lengths)
    return lengths if tokens == 1 else lengths.mul_(tokens)
