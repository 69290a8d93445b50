"""Which tiles are worth trying on a kernel, and on which of its variants."""

from bisect import bisect_left
from itertools import product

from attngen_families.axes import HEAD_DIM, Axis, Value, to_json
from attngen_families.family import Tiles
from attngen_families.regions import Box, Region
from attngen_families.release import Json
from attngen_generator.plan import tiles
from attngen_generator.plan.kernel import Kernel


def alternatives(kernel: Kernel, count: int) -> list[Kernel]:
    """The kernel with other tiles that fit: the shipped ones if it has left them, and then the nearest."""
    choices, own = tiles.choices_of(kernel), tiles.fields_of(kernel)
    if not choices:
        return []

    def distance(fields: Tiles) -> tuple[int, int]:
        """Less of everything is seldom faster, so tiles that trade one thing for another come before."""
        steps = [bisect_left(v, fields[name]) - bisect_left(v, own[name]) for name, v in choices.items()]
        return sum(map(abs, steps)) + 2 * max(0, -sum(steps) - 1), abs(sum(steps))

    shipped = tiles.shipped_fields(kernel)
    grid = sorted(
        (dict(zip(choices, values, strict=True)) for values in product(*choices.values())), key=distance
    )
    others = [fields for fields in grid if fields not in (own, shipped) and _fits(kernel, fields)]
    nearest = [*([shipped] if shipped != own else []), *others][:count]
    return [tiles.with_fields(kernel, fields) for fields in nearest]


def _fits(kernel: Kernel, fields: Tiles) -> bool:
    """Where tiles choose how many blocks share an SM, all of those must find room."""
    other = tiles.with_fields(kernel, fields)
    return tiles.fields_of(other) == fields and not tiles.excess_of(other.tiles, kernel.sm)


def typical_calls(kernel: Kernel, reached: Region) -> list[Json]:
    """The plainest kinds of call that get the kernel, at its largest size.

    Each gives a list of values for every axis, the usual value first.
    """
    axes = kernel.family.listed_axes

    def largest(box: Box) -> Value:
        return HEAD_DIM.in_order(box["head_dim"])[-1]

    def oddness(box: Box) -> tuple[bool, int]:
        unusual = sum(1 + axis.rare for axis in axes if axis.is_flag and False not in box[axis.name])
        return kernel.size is not None and kernel.size not in box["head_dim"], unusual

    least = min(map(oddness, reached))
    return [
        {axis.name: _usual_first(axis, box) for axis in axes}
        | ({"head_dim": [to_json(largest(box))]} if kernel.size else {})
        for box in reached
        if oddness(box) == least
    ]


def _usual_first(axis: Axis, box: Box) -> list[Value]:
    return sorted(axis.in_order(box[axis.name]), key=lambda value: value != axis.usual)
