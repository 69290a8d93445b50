"""Turns a change in an engine's interface into one clear error at start-up."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any


class InterfaceError(RuntimeError):
    """The installed engine is not one that the back end fits."""


@contextmanager
def fitting(distribution: str, tested_with: str) -> Iterator[None]:
    """Wraps the imports from an engine and the checks below, and names both versions if one fails."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise InterfaceError(
            f"attngen's back end does not fit {distribution} {version(distribution)}: {error}. "
            f"It is tested with {distribution} {tested_with}; install that, or choose another back end."
        ) from error


def require_members(owner: type, names: str) -> None:
    """The class must have these attributes or fields, which are separated by spaces."""
    fields = {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else ()
    if missing := [name for name in names.split() if name not in fields and not hasattr(owner, name)]:
        raise AttributeError(f"{owner.__name__} has no {', '.join(missing)}")


def require_parameters(function: Callable[..., Any], names: str) -> None:
    """The function must have exactly these parameters: a new one would be an option that is ignored."""
    found = [name for name in inspect.signature(function).parameters if name not in ("self", "cls")]
    if found != names.split():
        raise AttributeError(
            f"{function.__qualname__} takes ({', '.join(found)}), not ({', '.join(names.split())})"
        )
