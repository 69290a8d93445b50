"""A back end's tile table, from specs/tiles."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from attngen_generator import _document, _paths, _regions, _schema
from attngen_generator._axes import Axis, HeadDim, shared_limit
from attngen_generator._errors import UserError
from attngen_generator._family import Backend, Family, Loader, Tiles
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
        kernel = {**serves, "loader": frozenset([loader.name])}
        kernel["variant"] = frozenset([weight(self._family, serves)])
        if size:
            kernel["head_dim"] = frozenset([size])
        row = next((row for row in self._rows if _regions.lies_within(kernel, row.when)), None)
        if row is None:
            return None
        tiles = {**row.fields, **({"dim_qk": size.qk, "dim_v": size.v} if size else {})}
        fixed = {axis: next(iter(values)) for axis, values in kernel.items() if len(values) == 1}
        tiles.update(self._backend.derive(tiles, fixed))
        sm = fixed["sm"]
        assert isinstance(sm, int)
        if tiles["shared_bytes"] > shared_limit(sm):
            raise UserError(
                f"{row.where}: these tiles take {tiles['shared_bytes']:,} bytes of shared memory, and "
                f"SM {sm} has {shared_limit(sm):,}. Make them smaller."
            )
        return tiles


tile_table = cache(TileTable)


def _read_rows(family: Family, backend: Backend) -> Iterator[_Row]:
    axes = {**family.axis, "loader": Axis("loader", tuple({loader.name: None for loader in backend.loaders}))}
    axes["variant"] = WEIGHT
    schema = _schema.tile_table(axes.values(), backend.tile_fields)
    for row in _document.as_list(
        _document.read(_paths.SPECS / "tiles" / backend.tile_table, schema)["tiles"]
    ):
        fields = {name: int(row[name]) for name in backend.tile_fields}
        yield _Row(read_condition(row["when"], axes), fields, row.where)
