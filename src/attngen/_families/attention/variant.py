"""The variants that a spec defines, as a program loads them and gives them their arguments."""

import functools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from attngen._core import library
from attngen._core.errors import NoKernelError

_VERSION = 1
_INT_LIMIT = 1 << 31


class Argument(NamedTuple):
    name: str
    type: str  # "int" or "float"
    per: str | None  # "head", "request", "query" or "key"; None for a scalar
    low: float
    high: float


class Definition(NamedTuple):
    """A tree is an operation and its operands, or "int", "float" or "name" and a value."""

    arguments: tuple[Argument, ...]
    score: list[Any] | None
    mask: list[Any] | None


class BoundVariant:
    """A variant and its arguments: what calling a `Variant` gives, and the option `variant` takes."""

    def __init__(self, text: str, arrays: list[Tensor], ints: list[int], floats: list[float]) -> None:
        self._text, self._arrays, self._ints, self._floats = text, arrays, ints, floats


class Variant:
    """A score transform and a mask that a spec defines under `variants`.

    Load it once, outside compiled code. Call it with its arguments, and pass the result as `variant`:

        alibi = attngen.Variant("alibi")
        attngen.attention(q, k, v, causal=True, variant=alibi(slope=slopes))

    Args:
        name: Its name in the spec.
        source: A library's folder, or a file with the output of `gen-kernels plan --json`, with which the CPU
            path needs no library. By default the library in use.

    Raises:
        NoKernelError: There is no such variant.
    """

    def __init__(self, name: str, *, source: str | os.PathLike[str] | None = None) -> None:
        stored = _read(name, library.folder() if source is None else Path(source))
        self._name = name
        # A traced graph holds this text, and so needs nothing else. The library reads its first word.
        self._text = f"{name}@{stored['digest']} {json.dumps(stored)}"
        self._kinds = {x.name: "array" if x.per else x.type for x in definition(self._text).arguments}

    def __repr__(self) -> str:
        return f"Variant({self._name!r})"

    def __call__(self, /, **arguments: Tensor | float) -> BoundVariant:
        """Takes every declared argument: a number for a scalar, an int32 or float32 tensor for an array."""
        if len(arguments) != len(self._kinds) or any(name not in self._kinds for name in arguments):
            raise TypeError(f"the variant {self._name} takes {list(self._kinds)}, got {list(arguments)}")
        arrays: list[Tensor] = []
        ints: list[int] = []
        floats: list[float] = []
        for name, kind in self._kinds.items():
            value = arguments[name]
            if kind == "array" and isinstance(value, Tensor):
                arrays.append(value)
            elif kind == "float" and isinstance(value, (int, float)):
                floats.append(float(value))
            elif kind == "int" and isinstance(value, int) and not isinstance(value, bool):
                if not -_INT_LIMIT <= value < _INT_LIMIT:
                    raise ValueError(f"{name} must fit int32, got {value}")
                ints.append(value)
            else:
                needed = {"array": "a tensor", "float": "a float", "int": "an int"}[kind]
                raise TypeError(f"{name} must be {needed}, got {type(value).__name__}")
        return BoundVariant(self._text, arrays, ints, floats)


def variant_arguments(variant: object) -> dict[str, object]:
    if not isinstance(variant, BoundVariant):
        raise TypeError(
            "variant must be an attngen.Variant that was called with its arguments, as in "
            f"Variant('alibi')(slope=slopes), got {type(variant).__name__}"
        )
    return {
        "variant_name": variant._text.partition(" ")[0],
        "variant_definition": variant._text,
        "variant_arrays": variant._arrays,
        "variant_ints": variant._ints,
        "variant_floats": variant._floats,
    }


@functools.lru_cache(maxsize=256)
def definition(text: str) -> Definition:
    stored = json.loads(text.partition(" ")[2])
    return Definition(tuple(Argument(**x) for x in stored["arguments"]), stored["score"], stored["mask"])


def _read(name: str, source: Path) -> Any:
    path = source / "manifest.json" if source.is_dir() else source
    try:
        variants = json.loads(path.read_bytes())["variants"]
        versions = {known: stored["version"] for known, stored in variants.items()}
    except (ValueError, AttributeError, KeyError, TypeError):
        raise ValueError(f"{path} is not a manifest or the output of `gen-kernels plan --json`") from None
    if name not in versions:
        raise NoKernelError(
            f"{path} has no variant {name!r}; it has {', '.join(variants) or 'none'}. "
            "Define it under 'variants' in the spec and run gen-kernels again."
        )
    if versions[name] != _VERSION:
        raise RuntimeError(
            f"{path} holds {name} in format {versions[name]}, and this attngen reads {_VERSION}. "
            "Write it again with this attngen's gen-kernels."
        )
    return variants[name]
