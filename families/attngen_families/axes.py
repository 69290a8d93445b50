"""The axes of a matrix: their values, and the ways in which people spell them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

from attngen_families.cards import CARDS
from attngen_families.errors import UserError, quote, suggest


class HeadDim(NamedTuple):
    qk: int
    v: int

    def __str__(self) -> str:
        return str(self.qk) if self.qk == self.v else f"{self.qk}/{self.v}"


Value = bool | int | str | HeadDim
Variant = Mapping[str, Value]


def spell(value: Value) -> str:
    """A value as a spec has it."""
    return str(value).lower()


def normalized(word: str) -> str:
    """A key or value in the one spelling that we compare."""
    return re.sub(r"(speciali|quanti)s", r"\1z", word.strip().lower().replace("-", "_"))


def to_json(value: Value) -> object:
    return value._asdict() if isinstance(value, HeadDim) else value


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    values: tuple[Value, ...]
    default: tuple[Value, ...] = ()  # with none, a spec must list the axis
    usual: Value | None = None  # what `explain` assumes, if not the first default
    compiled: bool = False  # no kernel takes it at run time
    rare: bool = False  # a flag that specialised points leave out unless they name it
    bulky: bool = False  # a rare flag with so much code that only entries which list such a flag get it
    cpp_type: str = "int"
    label: str = "{name}{value}"  # how a kernel's name shows the value
    aliases: Mapping[str, Value] = field(default_factory=dict)

    @property
    def is_flag(self) -> bool:
        return self.cpp_type == "bool"

    def parse(self, text: str) -> Value:
        """One of the axis's own values, so that no text of the user's goes any further."""
        spellings = {spell(value): value for value in self.values}
        word = normalized(text)
        value = spellings.get(word, self.aliases.get(word))
        if value is None:
            raise UserError(f"{quote(text)} is not a value of {self.name}. {suggest(word, spellings)}")
        return value

    def in_order(self, values: Iterable[Value]) -> list[Value]:
        return sorted(values, key=self._positions.__getitem__)

    @cached_property
    def _positions(self) -> dict[Value, int]:
        return {value: position for position, value in enumerate(self.values)}


def flag(
    name: str, *, default: tuple[bool, ...] = (False,), rare: bool = False, compiled: bool = False
) -> Axis:
    aliases = dict.fromkeys(("yes", "y", "on", "1"), True) | dict.fromkeys(("no", "n", "off", "0"), False)
    return Axis(name, (False, True), default, compiled=compiled, rare=rare, cpp_type="bool", aliases=aliases)


def bulky_flag(name: str) -> Axis:
    return replace(flag(name, rare=True), bulky=True)


class _SmAxis(Axis):
    def parse(self, text: str) -> Value:
        match = re.fullmatch(r"(?:sm|compute)?[ _-]?(\d{1,2})\.?(\d)[af]?", text.strip().lower())
        sm = int(match[1] + match[2]) if match else None
        if sm is None or sm not in self.values:
            known = ", ".join(map(str, self.values))
            raise UserError(f"{quote(text)} is not an SM that attngen builds for. Choose from: {known}.")
        return sm


class _HeadDimAxis(Axis):
    def parse(self, text: str) -> Value:
        match = re.fullmatch(r"(\d{1,6})(?:\.0)?(?:\s*/\s*(\d{1,6})(?:\.0)?)?", text.strip())
        if not match:
            raise UserError(
                f"{quote(text)} is not a head size. Write one as 128, or as 192/128 for QK and V."
            )
        size = HeadDim(int(match[1]), int(match[2] or match[1]))
        if size not in self._positions:
            padded = HeadDim(*(next((s for s in _HEAD_SIZES if s >= n), _HEAD_SIZES[-1]) for n in size))
            raise UserError(
                f"head_dim {size} is not served: sizes are multiples of {_HEAD_SIZES.step} up to "
                f"{_HEAD_SIZES[-1]}. The nearest is {padded}."
            )
        return size


_HEAD_SIZES = range(8, 513, 8)
_SLICE_CHANNELS = 256  # a wider V takes a second launch, as in templates/host/kernel.h
HEAD_DIMS = tuple(HeadDim(qk, v) for qk in _HEAD_SIZES for v in _HEAD_SIZES)

# The planner knows these two by name: every family has the first, and the second is served by padding.
SM = _SmAxis("sm", tuple(CARDS), compiled=True)
HEAD_DIM = _HeadDimAxis("head_dim", HEAD_DIMS, compiled=True, usual=HeadDim(128, 128), cpp_type="HeadDim")


@cache
def head_dims_up_to(size: HeadDim) -> frozenset[Value]:
    """The sizes that a kernel of this one serves."""
    return frozenset(dim for dim in HEAD_DIMS if dim.qk <= size.qk and min(dim.v, _SLICE_CHANNELS) <= size.v)
