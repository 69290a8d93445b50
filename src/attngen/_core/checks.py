"""Checks of arguments that the entry points and the reference share. Each names the argument at fault."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX = (torch.int32,)
ANY_INDEX = (torch.int32, torch.int64)
LARGEST_INT = 2**31 - 1
LENGTH_LIMIT = 1 << 29  # every sequence is shorter

Shape = tuple[int | str, ...]  # a name stands for an axis of any size


# Python values.


def require_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def require_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ValueError(f"{name} must be an int of at least {least}, got {value!r}")


def checked_integer(name: str, value: Any, low: int, high: int = LARGEST_INT) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {type(value).__name__}") from None
    if not low <= number <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {number}")
    return number


def refuse_given(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} {reason}")


def refuse_fields(reason: str, holder: object, *names: str) -> None:
    refuse_given(reason, **{name: getattr(holder, name) for name in names})


# Tensors: their types, shapes and devices.


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    return value


def expect_tensors(**required: object) -> None:
    for name, value in required.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def tensor_list(name: str, tensors: Tensor | Sequence[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    if not isinstance(tensors, Sequence):
        raise TypeError(f"{name} must be a tensor or a sequence of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise ValueError(f"{name} is empty, but needs at least one tensor")
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"each of {name} must be a tensor, not {type(tensor).__name__}")
    return list(tensors)


def expect(name: str, tensor: Tensor | None, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> None:
    """A tensor that is given must have one of `dtypes` and one of `shapes`."""
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} has dtype {tensor.dtype}, but needs {' or '.join(map(str, dtypes))}")
    if not any(_fits(tensor, shape) for shape in shapes):
        needed = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but needs {needed}")


def _fits(tensor: Tensor, shape: Shape) -> bool:
    return tensor.ndim == len(shape) and all(
        isinstance(needed, str) or size == needed for size, needed in zip(tensor.shape, shape, strict=True)
    )


def stacked_shape(name: str, stacked: Tensor, count: int, ragged: bool) -> torch.Size:
    shape = require_tensor(name, stacked).shape
    if len(shape) != (4 if ragged else 5) or shape[-3] != count:
        refuse_shape(name, stacked, ragged, f"{count}, heads, dim")
    return shape


def refuse_shape(name: str, tensor: Tensor, ragged: bool, last_axes: str) -> NoReturn:
    leading = "tokens" if ragged else "batch, tokens"
    raise ValueError(f"{name} must have shape [{leading}, {last_axes}], got {list(tensor.shape)}")


def expect_device(device: torch.device, **arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.device != device:
            raise ValueError(f"{name} is on {value.device}, but needs to be on {device}, like the others")


# Values in tensors. Reading them waits for the device.


def expect_within(what: str, values: Tensor, low: int, end: int = 2**31) -> None:
    values = values.long()
    outside = (values < low) | (values >= end)
    if outside.any():
        raise ValueError(f"{what} must be in [{low}, {end}), got {int(values[outside][0])}")


def require_positive(name: str, scales: Tensor | None) -> None:
    if scales is not None and (bad := scales[~(scales.isfinite() & (scales > 0))]).numel():
        raise ValueError(f"{name} must be positive and finite, got {bad[0].item()}")
