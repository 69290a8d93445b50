"""The notation of shapes, such as "batch+1" or "... heads|1 ~dim/16".

heads       a size that is the same in every argument that names it
2           that size
batch+1     one more than that size
heads|1     that size, or 1
~dim/16     any size: the text is for readers, and the check is written by hand
...         a word that the operation's `groups` replace, in a way that depends on the arguments given
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

ONE_VALUE = "one value"  # in place of a shape: any number of axes, all of size 1

# Maps an argument to what holds if it is given. The first that is given wins; "" comes last, and always is.
ByGiven = Mapping[str, str]


class Axis(NamedTuple):
    size: str | int | None  # None: any
    plus: int = 0
    or_one: bool = False


class Shape(NamedTuple):
    axes: tuple[Axis, ...] | None  # None: one value
    text: str


class Case(NamedTuple):
    """The shapes that a tensor may have if `given` is."""

    given: str
    shapes: tuple[Shape, ...]
    hint: str  # ends the refusal of a wrong number of axes


def cases_of(shapes: tuple[str, ...], groups: Mapping[str, ByGiven]) -> tuple[Case, ...]:
    used = {word for shape in shapes for word in shape.split() if word in groups}
    if not used:
        return (Case("", tuple(map(parse, shapes)), ""),) if shapes else ()
    (group,) = used
    otherwise = f", or come with {' or '.join(filter(None, groups[group]))}"
    decides_rank = len({len(axes.split()) for axes in groups[group].values()}) > 1
    return tuple(
        Case(
            given,
            tuple(parse(shape.replace(group, axes)) for shape in shapes),
            (f" with {given}" if given else otherwise) * decides_rank,
        )
        for given, axes in groups[group].items()
    )


def parse(shape: str) -> Shape:
    return Shape(None if shape == ONE_VALUE else tuple(map(_axis, shape.split())), text_of(shape))


def text_of(shape: str) -> str:
    words = (re.sub(r"([+|*/])", r" \1 ", word.lstrip("~")) for word in shape.split())
    return shape if shape == ONE_VALUE else f"[{', '.join(words)}]"


def _axis(word: str) -> Axis:
    if word.startswith("~"):
        return Axis(None)
    if word.isdigit():
        return Axis(int(word))
    if not (match := re.fullmatch(r"(\w+)(\+1)?(\|1)?", word)):
        raise ValueError(f"{word!r} is no axis. Mark one that is checked by hand with '~'.")
    return Axis(match[1], plus=int(bool(match[2])), or_one=bool(match[3]))
