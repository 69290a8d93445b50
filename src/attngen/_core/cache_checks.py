"""Refusals that the cache's operations share with the library."""


def expect_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, int):
            raise TypeError(f"{name} must be a bool, got {type(flag).__name__}")
