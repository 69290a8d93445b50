"""A back end's tile table, from specs/tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from attngen_generator import _document, _paths, _regions, _schema
from attngen_generator._axes import Axis, HeadDim, Value, Variant, shared_limit
from attngen_generator._errors import UserError
from attngen_generator._family import Backend, Choices, Family, Loader, Tiles
from attngen_generator._kernel import Kernel
from attngen_generator._regions import Box
from attngen_generator._spec import read_condition
from attngen_generator._variants.axis import WEIGHT, weight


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
        row = next((row for row in self._rows if _regions.lies_within(kernel, row.when)), None)
        if row is None:
            return None
        fixed = _fixed(kernel)
        tiles = _completed(row.fields, self._backend, size, fixed)
        check_fit(tiles, fixed["sm"], row.where)
        return tiles


tile_table = cache(TileTable)


def check_fit(tiles: Tiles, sm: Value, where: str) -> None:
    assert isinstance(sm, int)
    if tiles["shared_bytes"] > shared_limit(sm):
        raise UserError(
            f"{where}: these tiles take {tiles['shared_bytes']:,} bytes of shared memory, and "
            f"SM {sm} has {shared_limit(sm):,}. Make them smaller."
        )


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


def _as_tables_see(family: Family, serves: Box, loader: Loader, size: HeadDim | None) -> Box:
    kernel = {**serves, "loader": frozenset([loader.name]), "variant": frozenset([weight(family, serves)])}
    return kernel | ({"head_dim": frozenset([size])} if size else {})


def _fixed(box: Box) -> Variant:
    return {axis: next(iter(values)) for axis, values in box.items() if len(values) == 1}


def _fixed_of(kernel: Kernel) -> Variant:
    return _fixed(_as_tables_see(kernel.family, kernel.serves, kernel.loader, kernel.size))


def _completed(fields: Tiles, backend: Backend, size: HeadDim | None, fixed: Variant) -> Tiles:
    tiles = {**fields, **({"dim_qk": size.qk, "dim_v": size.v} if size else {})}
    return {**tiles, **backend.derive(tiles, fixed)}


def _read_rows(family: Family, backend: Backend) -> Iterator[_Row]:
    axes = {**family.axis, "loader": Axis("loader", tuple({loader.name: None for loader in backend.loaders}))}
    axes["variant"] = WEIGHT
    schema = _schema.tile_table(axes.values(), backend.tile_fields)
    for row in _document.as_list(
        _document.read(_paths.SPECS / "tiles" / backend.tile_table, schema)["tiles"]
    ):
        fields = {name: int(row[name]) for name in backend.tile_fields}
        yield _Row(read_condition(row["when"], axes), fields, row.where)
