"""From a spec to the kernels to compile, the variants that each one gets, and those that were dropped."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from itertools import product

from attngen_families import regions
from attngen_families.axes import SM, Value, Variant, spell
from attngen_families.errors import UserError
from attngen_families.family import Backend, Family, Rule
from attngen_families.regions import Box, Region
from attngen_generator.plan.candidates import candidates, check_kernel_count
from attngen_generator.plan.kernel import Kernel
from attngen_generator.spec.entries import Entry, Spec
from attngen_generator.spec.variants.axis import Definitions, definitions_of, families_with

Only = Mapping[Family, Box]


@dataclass(frozen=True)
class Selection:
    """What the command line makes of a spec."""

    sms: frozenset[Value] = frozenset()  # replace the spec's own
    default_sms: frozenset[Value] = frozenset()  # for entries that list none
    backends: Collection[str] = ()
    only: Only = field(default_factory=dict)


@dataclass(frozen=True)
class FamilyPlan:
    family: Family
    covered: Region
    dropped: Mapping[str, Region]  # by reason
    reached: Mapping[Kernel, Region]  # in dispatch order; each back end covers its SMs on its own
    can_serve: Mapping[Kernel, Set[Kernel]]  # for each kernel, every other that can serve all it does


@dataclass(frozen=True)
class Plan:
    families: tuple[FamilyPlan, ...]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for part in self.families for kernel in part.reached]

    @property
    def variant_count(self) -> int:
        return sum(regions.count(part.covered) for part in self.families)

    @property
    def definitions(self) -> Definitions:
        """The spec's own variants."""
        return {name: x for part in self.families for name, x in definitions_of(part.family).items()}

    @property
    def every_family(self) -> dict[str, Family]:
        """Those without kernels too, for a library can say what it lacks of each."""
        planned = {part.family.name: part.family for part in self.families}
        return families_with(self.definitions, self.definitions) | planned

    @property
    def sms(self) -> list[int]:
        return sorted({kernel.sm for kernel in self.kernels})


def listed_sms(spec: Spec) -> frozenset[Value]:
    return frozenset().union(*(entry.matrix.get("sm", ()) for entries in spec.values() for entry in entries))


def make_plan(spec: Spec, selection: Selection) -> Plan:
    plan = Plan(tuple(_plan_family(family, entries, selection) for family, entries in spec.items()))
    check_kernel_count(len(plan.kernels))
    return plan


def _plan_family(family: Family, entries: list[Entry], selection: Selection) -> FamilyPlan:
    covered, dropped, kept = _apply_rules(family, entries, selection)
    # All are listed before any is dispatched, so that a spec with too many is refused at once.
    groups: dict[tuple[Value, Backend], list[Kernel]] = {}
    for sm in reversed(SM.values):  # a card also runs kernels of lower minor versions, so its own come first
        on_sm = [(entry, regions.select(region, {"sm": [sm]})) for entry, region in kept]
        for backend in _backends(family, sm, selection.backends):
            groups[sm, backend] = candidates(family, backend, on_sm)
            check_kernel_count(sum(map(len, groups.values())))

    reached: dict[Kernel, Region] = {}
    can_serve: dict[Kernel, Set[Kernel]] = {}
    for (sm, backend), kernels in groups.items():
        for compiled, variants in _by_compiled_values(family, regions.select(covered, {"sm": [sm]})):
            graph = _can_serve([kernel for kernel in kernels if compiled.items() <= kernel.fixed.items()])
            reached.update(_dispatch(graph, variants, backend))
            can_serve |= {k: wider & reached.keys() for k, wider in graph.items() if k in reached}
    return FamilyPlan(family, covered, dropped, reached, can_serve)


def _apply_rules(
    family: Family, entries: list[Entry], selection: Selection
) -> tuple[Region, dict[str, Region], list[tuple[Entry, Region]]]:
    """The variants covered, those dropped by their first reason, and what each entry keeps."""
    unwanted = [
        Rule("left out by --only", {axis: family.everything[axis] - values})
        for axis, values in selection.only.get(family, {}).items()
    ]
    rules = (*unwanted, *family.rules)
    matrices = [_matrix(family, entry, selection) for entry in entries]
    dropped: dict[str, Region] = defaultdict(list)
    covered = _drop(regions.union([matrix] for matrix in matrices), rules, dropped)

    kept = [
        (entry, regions.subtract([matrix], *(rule.when for rule in (*rules, *entry.excludes))))
        for entry, matrix in zip(entries, matrices, strict=True)
    ]
    # What one entry excludes, another may still ask for.
    for entry, matrix in zip(entries, matrices, strict=True):
        wanted_elsewhere = [box for other, region in kept if other is not entry for box in region]
        for rule in entry.excludes:
            if excluded := regions.select([matrix], rule.when):
                lost = regions.subtract(excluded, *wanted_elsewhere)
                covered = _drop(covered, [Rule(rule.why, box) for box in lost], dropped)
    return covered, dict(dropped), kept


def _matrix(family: Family, entry: Entry, selection: Selection) -> Box:
    sms = selection.sms or entry.matrix.get("sm") or selection.default_sms
    return {axis: sms if axis == "sm" else entry.matrix[axis] for axis in family.axis}


def _drop(region: Region, rules: Iterable[Rule], dropped: dict[str, Region]) -> Region:
    """What the rules leave of a region. The rest is added to `dropped`."""
    for rule in rules:
        if removed := regions.select(region, rule.when):
            dropped[rule.why] += removed
            region = regions.subtract(region, rule.when)
    return region


def _backends(family: Family, sm: Value, names: Collection[str]) -> list[Backend]:
    able = [backend for backend in family.backends if sm in backend.sms]
    chosen = [backend for backend in able if backend.name in names] or able[:1]
    if all(backend.is_gated for backend in chosen):
        chosen += [backend for backend in able if not backend.is_gated][:1]
    return chosen


def _by_compiled_values(family: Family, region: Region) -> Iterator[tuple[Variant, Region]]:
    """Parts of a region that can share no kernel. Planning each alone keeps the work linear."""
    if region:
        hull = regions.hull(region)
        axes = [axis for axis in family.listed_axes if axis.compiled]
        for values in product(*(axis.in_order(hull[axis.name]) for axis in axes)):
            part = {axis.name: value for axis, value in zip(axes, values, strict=True)}
            yield part, regions.select(region, regions.box_of(part))


def _can_serve(kernels: list[Kernel]) -> dict[Kernel, set[Kernel]]:
    return {
        narrow: {
            wide
            for wide in kernels
            if narrow is not wide
            and narrow.loader is wide.loader
            and len(narrow.pinned) >= len(wide.pinned)
            and regions.lies_within(narrow.serves, wide.serves)
        }
        for narrow in kernels
    }


def _dispatch(
    graph: Mapping[Kernel, Set[Kernel]], variants: Region, backend: Backend
) -> Iterator[tuple[Kernel, Region]]:
    """Gives every variant to the first kernel that serves it, and skips the kernels that get none."""

    def preference(kernel: Kernel) -> tuple[object, ...]:
        return kernel.size or (), backend.loaders.index(kernel.loader), -len(kernel.pinned), kernel.name

    waiting = sorted(graph, key=preference)
    narrower_waiting = Counter(wide for wider in graph.values() for wide in wider)
    while waiting:
        kernel = next(kernel for kernel in waiting if not narrower_waiting[kernel])
        waiting.remove(kernel)
        narrower_waiting.subtract(graph[kernel])
        if taken := regions.select(variants, kernel.serves):
            yield kernel, taken
            variants = regions.subtract(variants, kernel.serves)
    if variants and not backend.is_gated:
        hole = ", ".join(
            f"{axis}: {spell(value)}" for axis, value in next(regions.variants(variants[0])).items()
        )
        raise UserError(f"specs/tiles/{backend.tile_table} has no row for {{{hole}}}. Add one.")
