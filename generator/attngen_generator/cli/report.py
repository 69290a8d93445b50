"""Shows a plan, to people and to programs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from textwrap import fill

from attngen_families import regions
from attngen_families.axes import spell, to_json
from attngen_families.family import Family
from attngen_families.regions import Region
from attngen_families.release import Json
from attngen_generator.console import counted
from attngen_generator.plan.manifest import describe_kernel
from attngen_generator.plan.planner import FamilyPlan, Plan
from attngen_generator.spec.models import Model, needs_by_layer

JSON_VERSION = 1


def summary(plan: Plan) -> str:
    parts = ", ".join(f"{part.family.name} {len(part.reached)}" for part in plan.families)
    sms = ",".join(map(str, plan.sms))
    variants, kernels = counted(plan.variant_count, "variant"), counted(len(plan.kernels), "kernel")
    return f"{variants} for SM {sms} in {kernels} ({parts})."


def text(plan: Plan) -> str:
    return "\n".join([summary(plan), *(line for part in plan.families for line in _family_lines(part))])


def layers(plan: Plan, models: Sequence[Model]) -> Iterator[str]:
    """Each kind of layer of these models, and the plan's kernels that serve it."""
    parts = {part.family.name: part for part in plan.families}
    for title, needs in (kind for model in models for kind in needs_by_layer(model)):
        serving = (_serving(parts[family], matrix) for family, matrix in needs if family in parts)
        yield "\n  ".join([f"\n{title}", *sorted({name for names in serving for name in names})])


def _serving(part: FamilyPlan, matrix: Mapping[str, Sequence[object]]) -> Iterator[str]:
    wanted = {
        axis.name: {axis.parse(str(value)) for value in matrix.get(axis.name, ())} or set(axis.default)
        for axis in part.family.axes
        if axis.name in matrix or axis.default
    }
    for kernel, reached in part.reached.items():
        if any(all(region[name] & values for name, values in wanted.items()) for region in reached):
            yield kernel.name


def _family_lines(part: FamilyPlan) -> Iterator[str]:
    yield f"\n{part.family.name}: {counted(regions.count(part.covered), 'variant')}"
    if part.covered:
        for name, values in regions.hull(part.covered).items():
            listed = ", ".join(map(spell, part.family.axis[name].in_order(values)))
            yield fill(f"{name:<18}{listed}", 110, initial_indent="  ", subsequent_indent=" " * 20)
    if part.dropped:
        yield "\n  Dropped"
        yield from (f"  {regions.count(region):>11,}  {why}" for why, region in part.dropped.items())
    for (sm, backend), kernels in groupby(part.reached, lambda kernel: (kernel.sm, kernel.backend.name)):
        yield f"\n  Variants of each kernel for SM{sm} ({backend}), in dispatch order"
        yield from (f"  {regions.count(part.reached[kernel]):>11,}  {kernel.name}" for kernel in kernels)


def as_json(plan: Plan) -> Json:
    return {
        "version": JSON_VERSION,
        "sms": plan.sms,
        "variant_count": plan.variant_count,
        "kernel_count": len(plan.kernels),
        "variants": {name: definition.stored for name, definition in plan.definitions.items()},
        "families": {part.family.name: _family_json(part) for part in plan.families},
    }


def _family_json(part: FamilyPlan) -> Json:
    return {
        "variants": regions.count(part.covered),
        "covered": _region_json(part.family, part.covered),
        "dropped": [
            {"why": why, "variants": regions.count(region), "matrices": _region_json(part.family, region)}
            for why, region in part.dropped.items()
        ],
        "kernels": [
            describe_kernel(kernel, region)
            | {
                "matrices": _region_json(part.family, region),
                "wider": sorted(wider.name for wider in part.can_serve[kernel]),
            }
            for kernel, region in part.reached.items()
        ],
    }


def _region_json(family: Family, region: Region) -> list[Json]:
    return [
        {name: [to_json(value) for value in axis.in_order(box[name])] for name, axis in family.axis.items()}
        for box in region
    ]
