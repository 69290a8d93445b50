"""Refusals that the cache's operations share with the library."""

from numbers import Integral

from torch import Tensor


def expect_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, int):
            raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")


def expect_ints(**options: object) -> None:
    for name, value in options.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")


def expect_writable(name: str, tensor: Tensor | None) -> None:
    """Each axis must step past all that the finer ones cover."""
    if tensor is None or tensor.numel() == 0:
        return
    covered = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= covered:
            raise ValueError(
                f"{name} is written, so it must not overlap itself, got shape {list(tensor.shape)} with "
                f"strides {list(tensor.stride())}"
            )
        covered += stride * (size - 1)
