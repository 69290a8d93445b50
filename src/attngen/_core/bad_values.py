"""Passes on what kernels have reported of bad values on the device."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from attngen._core import library
from attngen._core.errors import BadValueError, Reported

Handler = Callable[[BadValueError], object]

_handler: Handler | None = None


class Mode(enum.IntEnum):
    """How the library treats this thread's calls. Numbered as in the binding."""

    WHOLE = 0
    DEFERS_BAD_VALUES = 1
    CHECKS_ONLY = 2


def check(wait: bool = True) -> None:
    """Raises `BadValueError` if a kernel has met a bad length, page, index or scale, and clears the report.

    Args:
        wait: First wait for every GPU that torch uses. Otherwise only what has run so far is seen.
    """
    if not library.load.cache_info().currsize:  # no kernel has run
        return
    if wait:
        for device in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(device):  # type: ignore[attr-defined]
                torch.cuda.synchronize(device)
    try:
        library.function("check")()
    except Reported as reported:
        deliver(reported)


def on_bad_value(handler: Handler | None) -> Handler | None:
    """Has `handler` called with each `BadValueError` in place of raising it, on whichever thread finds it.

    The call that found it then goes on. None restores raising.

    Returns:
        The handler that this one replaces.
    """
    global _handler
    if handler is not None and not callable(handler):
        raise TypeError(f"handler must be a function or None, got {type(handler).__name__}")
    earlier, _handler = _handler, handler
    return earlier


def deliver(reported: Reported) -> None:
    first, *others = errors = reported.errors()
    if (handler := _handler) is None:
        first.others = others
        raise first from None
    for error in errors:
        handler(error)


@contextmanager
def mode(wanted: Mode) -> Iterator[None]:
    set_mode = library.function("set_mode")
    earlier = set_mode(int(wanted))
    try:
        yield
    finally:
        set_mode(earlier)
