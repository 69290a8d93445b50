"""A tuning table: tiles for single kernels, which take the place of those in specs/tiles.

A row names its kernel, so that it changes none that was not checked and timed with these tiles.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from attngen_families.errors import quote
from attngen_families.family import Tiles
from attngen_generator import files
from attngen_generator.spec import document, schema

VERSION = 1
HEADER = "# Written by gen-kernels tune."


@dataclass(frozen=True)
class Row:
    fields: Tiles
    note: str = ""
    where: str = field(default="", compare=False)


def read(path: Path) -> dict[str, Row]:
    """The rows by their kernels' names."""
    rows: dict[str, Row] = {}
    for row in document.as_list(document.read(path, schema.tuning_table())["kernels"]):
        name = row["kernel"]
        if name in rows:
            raise document.fault(name, f"{quote(name)} has a row at {rows[name].where}. Keep one of the two.")
        fields = {str(key): int(value) for key, value in row["tiles"].items()}
        rows[str(name)] = Row(fields, str(row.get("note", "")), row.where)
    return rows


def write(rows: Mapping[str, Row], path: Path) -> None:
    lines = [HEADER, f"version: {VERSION}", "kernels:" if rows else "kernels: []"]
    for name, row in sorted(rows.items()):
        kernel = name if name.isidentifier() else json.dumps(name)
        lines += [f"  - kernel: {kernel}", f"    tiles: {spelled(row.fields)}"]
        lines += [f"    note: {json.dumps(row.note)}"] if row.note else []
    files.write_atomically(path.resolve(), "".join(f"{line}\n" for line in lines).encode())


def spelled(fields: Tiles) -> str:
    return "{" + ", ".join(f"{name}: {value}" for name, value in fields.items()) + "}"
