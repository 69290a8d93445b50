"""What a plan supports, as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, takewhile

from attngen_families import regions
from attngen_families.axes import HEAD_DIM, Axis, HeadDim, Value, spell
from attngen_generator.plan.planner import FamilyPlan, Plan

_SHORTEST_RANGE = 4


def tables(plan: Plan) -> str:
    parts = (_table(rows(plan)) for rows in (_backends, _values, _gaps))
    return "\n\n".join(filter(None, parts))


def _backends(plan: Plan) -> Iterator[Sequence[str]]:
    yield ["Back end of", *(f"SM{sm}" for sm in plan.sms)]
    for part in plan.families:
        names = ({kernel.backend.name for kernel in part.reached if kernel.sm == sm} for sm in plan.sms)
        yield [f"`{part.family.name}`", *(", ".join(sorted(on_sm)) for on_sm in names)]


def _values(plan: Plan) -> Iterator[Sequence[str]]:
    families: dict[tuple[str, str], list[str]] = defaultdict(list)
    for part in plan.families:
        for axis in part.family.axes if part.covered else ():
            if text := _spelt(axis, regions.hull(part.covered)[axis.name]):
                families[axis.name, text].append(part.family.name)
    yield ["Axis", "Values served", "By"]
    yield from ([f"`{axis}`", text, _names(names)] for (axis, text), names in families.items())


def _gaps(plan: Plan) -> Iterator[Sequence[str]]:
    families: dict[str, list[str]] = defaultdict(list)
    for part in plan.families:
        for why in part.dropped:
            families[why].append(part.family.name)
        if _lists_only_some(part):
            families["the spec's entries list only some combinations of these values"].append(
                part.family.name
            )
    yield ["Every combination is served, except that", "In"]
    yield from ([why.replace("|", r"\|"), _names(names)] for why, names in families.items())


def _lists_only_some(part: FamilyPlan) -> bool:
    if not part.covered:
        return False
    hull = regions.hull(part.covered)
    listed = [
        box for region in (part.covered, *part.dropped.values()) for box in regions.select(region, hull)
    ]
    return regions.count(listed) < regions.count([hull])


def _spelt(axis: Axis, values: Iterable[Value]) -> str:
    ordered = axis.in_order(values)
    if axis.is_flag:
        return ", ".join("on" if value else "off" for value in ordered)
    if axis is not HEAD_DIM:
        return ", ".join(map(spell, ordered))
    sizes = [size for size in ordered if isinstance(size, HeadDim)]
    even = [size.qk for size in sizes if size.qk == size.v]
    words = list(map(str, even))
    steps = [after - before for before, after in pairwise(even)]
    run = 1 + len(list(takewhile(lambda step: step == steps[0], steps)))
    if run >= _SHORTEST_RANGE:
        words[:run] = [f"{even[0]} to {even[run - 1]} in steps of {steps[0]}"]
    return ", ".join([*words, *(str(size) for size in sizes if size.qk != size.v)])


def _names(families: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in families)


def _table(rows: Iterable[Sequence[str]]) -> str:
    heading, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([heading, "|---" * (heading.count("|") - 1) + "|", *body]) if body else ""
