"""Refusals that the cache's operations share with the library."""

from numbers import Integral


def expect_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, int):
            raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")


def expect_ints(**options: object) -> None:
    for name, value in options.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, Integral)):
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")
