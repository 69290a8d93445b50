"""Refusals that the cache operations and merge share."""

from collections.abc import Sequence

import torch
from torch import Tensor

REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDEX = (torch.int32,)
ANY_INDEX = (torch.int32, torch.int64)


def expect_within(what: str, values: Tensor, low: int, end: int = 2**31) -> None:
    values = values.long()
    outside = (values < low) | (values >= end)
    if outside.any():
        raise ValueError(f"{what} must be in [{low}, {end}), got {int(values[outside][0])}")


def expect_tensors(**required: object) -> None:
    for name, value in required.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def expect_device(device: torch.device, **arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.device != device:
            raise ValueError(f"{name} is on {value.device}, but needs to be on {device}, like the others")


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
