"""The kernels that a spec's entries call for, before those that no variant reaches are removed."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from attngen_families import regions
from attngen_families.axes import Value, head_dims_up_to
from attngen_families.errors import UserError
from attngen_families.family import Backend, Family, Loader
from attngen_families.regions import Box, Region
from attngen_generator.plan.kernel import Kernel
from attngen_generator.plan.tiles import tile_table
from attngen_generator.spec.entries import Entry

MAX_KERNELS = 4_000

_Pins = frozenset[tuple[str, Value]]


def check_kernel_count(count: int) -> None:
    if count > MAX_KERNELS:
        raise UserError(
            f"The spec calls for more than {MAX_KERNELS:,} kernels, the most for one library. Every axis "
            "under 'specialize' multiplies them: name points instead, or build a part with --sm or --only."
        )


def candidates(family: Family, backend: Backend, entries: Iterable[tuple[Entry, Region]]) -> list[Kernel]:
    head_dims: dict[tuple[Loader, _Pins], set[Value]] = defaultdict(set)
    for entry, region in entries:
        for loader in backend.loaders:
            for box, pinned in _specializations(family, entry, regions.select(region, loader.serves)):
                corners = {axis: box[axis] for axis in pinned}
                check_kernel_count(max(len(head_dims), regions.count([corners])))
                for pins in regions.variants(corners):
                    head_dims[loader, frozenset(pins.items())].update(box.get("head_dim", ()))
    kernels: dict[str, Kernel] = {}
    for (loader, pairs), dims in head_dims.items():
        serves = regions.narrow(regions.narrow(family.everything, loader.serves), regions.box_of(dict(pairs)))
        kernels.update({kernel.name: kernel for kernel in _sized(family, backend, loader, serves, dims)})
        check_kernel_count(len(kernels))
    return list(kernels.values())


def _specializations(family: Family, entry: Entry, region: Region) -> Iterator[tuple[Box, set[str]]]:
    """Boxes of variants, each with the axes that its kernels compile in (but for head_dim)."""
    general = {name for name, axis in family.axis.items() if axis.compiled} | entry.specialized_axes
    bulky = {axis.name for axis in family.axes if axis.bulky}
    if not any(True in entry.matrix[name] for name in bulky):
        general |= bulky
    rare_off = {axis.name: frozenset([False]) for axis in family.axes if axis.rare}
    for point in ({}, *({**rare_off, **point} for point in entry.points)):
        pinned = general.union(point) - {"head_dim"}
        yield from ((box, pinned) for box in regions.select(region, point))


def _sized(
    family: Family, backend: Backend, loader: Loader, serves: Box, dims: set[Value]
) -> Iterator[Kernel]:
    """For each head size asked for, the kernel of the smallest compiled size that holds it."""
    table = tile_table(family, backend)
    if "head_dim" not in serves:
        if tiles := table.look_up(serves, loader, None):
            yield Kernel(family, backend, loader, None, serves, tiles)
        return
    for size in table.sizes:
        held = head_dims_up_to(size)
        if not dims.isdisjoint(held) and (tiles := table.look_up(serves, loader, size)):
            yield Kernel(family, backend, loader, size, {**serves, "head_dim": held}, tiles)
            dims = dims - held
