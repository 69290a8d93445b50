"""A back end's tile table, from specs/tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from attngen_families import cards, regions
from attngen_families.axes import Axis, HeadDim, Value, Variant
from attngen_families.errors import UserError
from attngen_families.family import Backend, Choices, Family, Loader, Tiles
from attngen_families.regions import Box
from attngen_generator import paths
from attngen_generator.plan.kernel import Kernel
from attngen_generator.spec import document, schema
from attngen_generator.spec.entries import read_condition
from attngen_generator.spec.variants.axis import WEIGHT, weight


@dataclass(frozen=True)
class _Row:
    when: Box
    fields: Tiles
    where: str


class TileTable:
    def __init__(self, family: Family, backend: Backend) -> None:
        self._family, self._backend = family, backend
        self._rows = list(_read_rows(family, backend)) if backend.tile_table else [_Row({}, {}, family.name)]
        named = {size for row in self._rows for size in row.when.get("head_dim", ())}
        # The head sizes that may be compiled, smallest first.
        self.sizes = sorted(size for size in named if isinstance(size, HeadDim))

    def look_up(self, serves: Box, loader: Loader, size: HeadDim | None) -> Tiles | None:
        """The tiles of the first row whose `when` holds for all that the kernel serves."""
        kernel = _as_tables_see(self._family, serves, loader, size)
        row = next((row for row in self._rows if regions.lies_within(kernel, row.when)), None)
        if row is None:
            return None
        fixed = _fixed(kernel)
        tiles = _completed(row.fields, self._backend, size, fixed)
        check_fit(tiles, fixed["sm"], row.where)
        return tiles


tile_table = cache(TileTable)


def check_fit(tiles: Tiles, sm: Value, where: str) -> None:
    assert isinstance(sm, int)
    if excess := excess_of(tiles, sm):
        raise UserError(f"{where}: these tiles take {excess}. Make them smaller.")


def excess_of(tiles: Tiles, sm: int) -> str:
    """What one block needs too much of, if anything. Its registers are known only once it is compiled."""
    limits = {
        "bytes of shared memory": (tiles["shared_bytes"], cards.shared_limit(sm)),
        "threads": (tiles["threads"], cards.MOST_BLOCK_THREADS),
    }
    excesses = (
        f"{taken:,} {what}, and a block for SM {sm} may have {most:,}"
        for what, (taken, most) in limits.items()
        if taken > most
    )
    return next(excesses, "")


def fields_of(kernel: Kernel) -> Tiles:
    """The part of its tiles that a table gives."""
    return {name: kernel.tiles[name] for name in kernel.backend.tile_fields}


def shipped_fields(kernel: Kernel) -> Tiles:
    tiles = tile_table(kernel.family, kernel.backend).look_up(kernel.serves, kernel.loader, kernel.size)
    assert tiles
    return fields_of(replace(kernel, tiles=tiles))


def choices_of(kernel: Kernel) -> Choices:
    """The values that each field may take. Nothing, if the back end cannot be tuned."""
    choose = kernel.backend.tile_choices
    return choose(kernel.tiles, _fixed_of(kernel)) if choose else {}


def with_fields(kernel: Kernel, fields: Tiles) -> Kernel:
    return replace(kernel, tiles=_completed(fields, kernel.backend, kernel.size, _fixed_of(kernel)))


def with_tiles_of(kernel: Kernel, sm: Value) -> Kernel:
    """The kernel, for its own SM, with the tiles that it would have on another."""
    serves = {**kernel.serves, "sm": frozenset([sm])}
    tiles = tile_table(kernel.family, kernel.backend).look_up(serves, kernel.loader, kernel.size)
    if tiles is None:
        raise UserError(f"--tiles-of: {kernel.name} has no tiles on SM {sm}. Leave it out with --only.")
    check_fit(tiles, kernel.sm, f"--tiles-of {sm}, for {kernel.name}")
    return replace(kernel, tiles=_with_blocks_that_fit(tiles, kernel.sm))


def _as_tables_see(family: Family, serves: Box, loader: Loader, size: HeadDim | None) -> Box:
    kernel = {**serves, "loader": frozenset([loader.name]), "variant": frozenset([weight(family, serves)])}
    return kernel | ({"head_dim": frozenset([size])} if size else {})


def _fixed(box: Box) -> Variant:
    return {axis: next(iter(values)) for axis, values in box.items() if len(values) == 1}


def _fixed_of(kernel: Kernel) -> Variant:
    return _fixed(_as_tables_see(kernel.family, kernel.serves, kernel.loader, kernel.size))


def _completed(fields: Tiles, backend: Backend, size: HeadDim | None, fixed: Variant) -> Tiles:
    tiles = {**fields, **({"dim_qk": size.qk, "dim_v": size.v} if size else {})}
    return _with_blocks_that_fit({**tiles, **backend.derive(tiles, fixed)}, fixed["sm"])


def _with_blocks_that_fit(tiles: Tiles, sm: Value) -> Tiles:
    assert isinstance(sm, int)
    room = cards.resident_blocks(sm, tiles["threads"], tiles["shared_bytes"])
    return {**tiles, "blocks_per_sm": min(tiles["blocks_per_sm"], room)}


def _read_rows(family: Family, backend: Backend) -> Iterator[_Row]:
    axes = {**family.axis, "loader": Axis("loader", tuple({loader.name: None for loader in backend.loaders}))}
    axes["variant"] = WEIGHT
    shape = schema.tile_table(axes.values(), backend.tile_fields)
    for row in document.as_list(document.read(paths.SPECS / "tiles" / backend.tile_table, shape)["tiles"]):
        fields = {name: int(row[name]) for name in backend.tile_fields}
        yield _Row(read_condition(row["when"], axes), fields, row.where)
