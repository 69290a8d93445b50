"""Prints every public name of the attngen on the path, with its signature, as JSON for compare_builds.py."""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterator

# Where a class is defined, and where an object lies, are no part of a signature.
_PLACES = re.compile(r"\b(attngen\w*|typing|collections\.abc)\.(\w+\.)*| at 0x[0-9a-f]+")

_CONSTANT = (int, float, str, tuple, type(None))

Facts = Iterator[tuple[str, object]]


def of_module(name: str) -> Facts:
    module = importlib.import_module(name)
    for member in module.__all__:
        if not inspect.ismodule(value := getattr(module, member)) and member != "__version__":
            yield from of_value(f"{name}.{member}", value)
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        if not child.name.startswith("_"):
            yield from of_module(f"{name}.{child.name}")


def of_value(name: str, value: object) -> Facts:
    if inspect.isclass(value):
        yield from of_class(name, value)
    elif callable(value):
        signature = inspect.signature(value)
        yield f"{name}()", _PLACES.sub("", str(signature.replace(parameters=[])))
        for position, parameter in enumerate(signature.parameters.values()):
            place = "" if "KEYWORD" in parameter.kind.name.split("_OR_")[0] else f" {position}"
            text = _PLACES.sub("", str(parameter))
            yield f"{name}({parameter.name})", f"{text} ({parameter.kind.description}{place})"
    else:
        yield (
            name,
            _PLACES.sub("", repr(value)) if isinstance(value, _CONSTANT) else "attribute",
        )


def of_class(name: str, cls: type) -> Facts:
    own = [base for base in cls.__mro__ if base.__module__.startswith("attngen")]
    yield (
        name,
        [base.__name__ for base in cls.__mro__ if base not in own or not base.__name__.startswith("_")],
    )
    if dataclasses.is_dataclass(cls):
        yield from ((f"{name}.{f.name}", "field") for f in dataclasses.fields(cls) if f.name[0] != "_")
    for member in sorted({member for base in own for member in vars(base)}):
        if not member.startswith("_") or member in ("__init__", "__new__", "__call__"):
            yield from of_value(f"{name}.{member}", getattr(cls, member))


if __name__ == "__main__":
    print(json.dumps(dict(of_module("attngen"))))
