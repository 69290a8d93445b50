"""Refusals of the library that the indexer's references share."""

import torch
from torch import Tensor

from attngen._core.overlap import require_apart, require_writable


def expect_flags(**flags: object) -> None:
    for name, value in flags.items():
        if not isinstance(value, (int, torch.SymBool)):
            raise TypeError(f"{name} must be a bool, got {type(value).__name__}")


def expect_size(name: str, value: object) -> None:
    if not isinstance(value, (int, torch.SymInt)) or isinstance(value, bool) or not 0 <= value < 2**31:
        raise ValueError(f"{name} must be an integer of at least 0 and under 2^31, got {value!r}")


def expect_own_memory(name: str, written: Tensor | None, **others: object) -> None:
    """`written` must overlap neither itself nor a tensor among `others`."""
    require_writable(name, written)
    require_apart(name, written, **{other: x for other, x in others.items() if isinstance(x, Tensor)})
