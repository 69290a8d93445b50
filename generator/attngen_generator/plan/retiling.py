"""Gives the kernels of a plan other tiles. Their names and the calls that they get stay the same."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace

from attngen_families.axes import Value
from attngen_families.errors import UserError
from attngen_generator.console import console, counted
from attngen_generator.plan import tiles
from attngen_generator.plan.kernel import Kernel
from attngen_generator.plan.planner import FamilyPlan, Plan
from attngen_generator.spec.tuning_table import Row


def with_kernels(plan: Plan, kernels: Iterable[Kernel]) -> Plan:
    """The plan with these in the place of their namesakes."""
    by_name = {kernel.name: kernel for kernel in kernels}

    def changed(part: FamilyPlan) -> FamilyPlan:
        new = {kernel: by_name.get(kernel.name, kernel) for kernel in part.reached}
        reached = {new[kernel]: region for kernel, region in part.reached.items()}
        can_serve = {new[kernel]: {new[wide] for wide in wider} for kernel, wider in part.can_serve.items()}
        return replace(part, reached=reached, can_serve=can_serve)

    return replace(plan, families=tuple(map(changed, plan.families)))


def with_only(plan: Plan, kernels: Set[Kernel]) -> Plan:
    """Each still gets the calls that it got."""

    def narrowed(part: FamilyPlan) -> FamilyPlan:
        reached = {kernel: region for kernel, region in part.reached.items() if kernel in kernels}
        return replace(part, reached=reached, can_serve={k: part.can_serve[k] & kernels for k in reached})

    return replace(plan, families=tuple(part for part in map(narrowed, plan.families) if part.reached))


def with_tiles_of(plan: Plan, sm: Value) -> Plan:
    """Lets one card try the tiles of another, in the back ends that both have."""
    shared = [kernel for kernel in plan.kernels if sm in kernel.backend.sms]
    return with_kernels(plan, (tiles.with_tiles_of(kernel, sm) for kernel in shared))


def tuned(plan: Plan, rows: Mapping[str, Row]) -> Plan:
    if not rows:
        return plan
    kernels = [_following(kernel, rows[kernel.name]) for kernel in plan.kernels if kernel.name in rows]
    unused = len(rows) - len(kernels)
    others = f" The tuning also names {counted(unused, 'kernel')} that this plan lacks." if unused else ""
    console.print(f"Tuned tiles for {counted(len(kernels), 'kernel')}.{others}")
    return with_kernels(plan, kernels)


def _following(kernel: Kernel, row: Row) -> Kernel:
    choices = tiles.choices_of(kernel)
    if not choices:
        raise UserError(f"{row.where}: {kernel.name} cannot be tuned. Remove its row.")
    if row.fields.keys() != choices.keys():
        raise UserError(
            f"{row.where}: the tiles of {kernel.name} need just these fields: {', '.join(choices)}."
        )
    for name, values in choices.items():
        if row.fields[name] not in (*values, kernel.tiles[name]):
            raise UserError(
                f"{row.where}: {kernel.name} cannot have {name}: {row.fields[name]}. "
                f"Choose from: {', '.join(map(str, values))}."
            )
    result = tiles.with_fields(kernel, {name: row.fields[name] for name in choices})
    tiles.check_fit(result.tiles, kernel.sm, row.where)
    return result
