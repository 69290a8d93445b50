"""Runs all the cases of a kernel, and reports their faults together."""

from collections.abc import Callable, Iterable
from typing import Any

Kernel = dict[str, Any]  # an entry of the manifest
_MOST_SHOWN = 3


class Mismatch(AssertionError):
    """A result is wrong. The message says where, and by how much."""


def check_all(kernel_name: str, checks: Iterable[tuple[str, Callable[[], object]]]) -> None:
    """Runs each (description, check). Mismatch has a letter for each: `.` right, `F` wrong, `E` raised."""
    faults, verdicts = [], ""
    for description, check in checks:
        try:
            check()
        except Mismatch as fault:
            faults.append(str(fault))
            verdicts += "F"
        except Exception as error:  # the device may be unusable from here on
            faults.insert(0, f"{description}\n  {type(error).__name__}: {error}")
            verdicts += "E"
            break
        else:
            verdicts += "."
    if faults:
        raise Mismatch("\n".join([f"{kernel_name} fails cases {verdicts}", *faults[:_MOST_SHOWN]]))
