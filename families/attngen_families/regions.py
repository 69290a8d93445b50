"""Sets of variants that are never listed one by one, since every new flag would double the list.

A box holds a set of values for each axis, and stands for their product. A region is a list of disjoint boxes.
A condition is a box that may leave out axes, on which it then allows anything.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product
from math import prod

from attngen_families.axes import Value, Variant
from attngen_families.errors import UserError

Box = Mapping[str, frozenset[Value]]
Condition = Mapping[str, Collection[Value]]
Region = list[Box]

MAX_BOXES = 5_000


def count(region: Iterable[Box]) -> int:
    return sum(prod(map(len, box.values())) for box in region)


def overlaps(box: Box, condition: Condition) -> bool:
    return not any(box[axis].isdisjoint(values) for axis, values in condition.items())


def lies_within(box: Box, condition: Condition) -> bool:
    return all(box[axis].issubset(values) for axis, values in condition.items())


def narrow(box: Box, condition: Condition) -> Box:
    return {**box, **{axis: box[axis].intersection(values) for axis, values in condition.items()}}


def select(region: Region, condition: Condition) -> Region:
    return [narrow(box, condition) for box in region if overlaps(box, condition)]


def subtract(region: Region, *conditions: Condition) -> Region:
    for condition in conditions:
        region = _bounded([piece for box in region for piece in _outside(box, condition)])
    return region


def _bounded(region: Region) -> Region:
    if len(region) > MAX_BOXES:
        raise UserError(
            f"The spec's entries and excludes cut the matrix into more than {MAX_BOXES:,} pieces. "
            "Merge some of them."
        )
    return region


def _outside(box: Box, condition: Condition) -> Iterator[Box]:
    if not overlaps(box, condition):
        yield box
        return
    for axis, values in condition.items():
        if rest := box[axis].difference(values):
            yield {**box, axis: rest}
            box = {**box, axis: box[axis] - rest}


def union(regions: Iterable[Region]) -> Region:
    result: Region = []
    earlier: list[Box] = []  # the same variants as `result`, in fewer boxes
    for region in regions:
        result = _bounded(result + subtract(region, *earlier))
        earlier += region
    return result


def hull(region: Region) -> Box:
    """The smallest box around a region that is not empty."""
    return {axis: frozenset().union(*(box[axis] for box in region)) for axis in region[0]}


def variants(box: Box) -> Iterator[Variant]:
    return (dict(zip(box, values, strict=True)) for values in product(*box.values()))


def box_of(variant: Variant) -> Box:
    return {axis: frozenset([value]) for axis, value in variant.items()}
