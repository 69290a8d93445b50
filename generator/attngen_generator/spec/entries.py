"""Reads a spec, and those it extends, into entries whose values are all the families' own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from attngen_families import regions
from attngen_families.axes import Axis, Value, normalized
from attngen_families.errors import UserError, quote, suggest
from attngen_families.family import Family, Rule
from attngen_families.regions import Box
from attngen_generator import paths
from attngen_generator.spec import document, schema, tuning_table
from attngen_generator.spec.document import Fields, Located, Text, as_list, blaming, fault
from attngen_generator.spec.variants.axis import families_with
from attngen_generator.spec.variants.definition import Definition, read_definition

MAX_FILES = 64
MAX_VARIANTS = 32
MAX_CLAUSES = 500  # entries, excludes and points, in one family


@dataclass(frozen=True)
class Entry:
    matrix: Box  # every axis; sm only if the spec lists it
    excludes: tuple[Rule, ...] = ()
    specialized_axes: frozenset[str] = frozenset()
    points: tuple[Box, ...] = ()


Spec = Mapping[Family, list[Entry]]


class LoadedSpec(dict[Family, list[Entry]]):
    tuning: Mapping[str, tuning_table.Row]


def load(name: str | Path) -> LoadedSpec:
    reader = _Reader()
    file = reader.read(_find(str(name), Path()), ())
    spec = LoadedSpec(_resolve(file, families_with(reader.definitions, reader.definitions)))
    spec.tuning = reader.tuning
    return spec


def read_condition(fields: Fields, axes: Mapping[str, Axis]) -> Box:
    if "variant" in fields and "variant" not in axes:
        raise fault(fields.key("variant"), "the spec defines no variant. Add one under 'variants'.")
    return {axes[name].name: _read_values(node, axes[name]) for name, node in fields.items()}


def _read_values(node: Any, axis: Axis) -> frozenset[Value]:
    values: set[Value] = set()
    for item in as_list(node):
        text = f"{item['qk']}/{item['v']}" if isinstance(item, dict) else item
        with blaming(item):
            values.update(map(axis.parse, text.split(",")))
    return frozenset(values)


def _find(name: str, folder: Path) -> Path:
    """A file relative to `folder`, or else the shipped spec of that name."""
    shipped = {path.stem: path for path in sorted(paths.SPECS.glob("*.yaml"))}
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib's form raises on an unknown user)
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (and here on a name that is too long)
        return path
    if name.removesuffix(".yaml") in shipped:
        return shipped[name.removesuffix(".yaml")]
    raise UserError(
        f"There is no spec file {quote(str(path))}. Give a path, or one of: {', '.join(shipped)}."
    )


class _File(NamedTuple):
    content: Any
    bases: list["_File"]


class _Reader:
    """Reads all files first, since the variants that any of them defines are values of an axis in each."""

    def __init__(self) -> None:
        self.definitions: dict[str, Definition] = {}
        self.tuning: dict[str, tuning_table.Row] = {}
        self._schema = schema.spec()
        self._files = 0
        self._read_table = cache(tuning_table.read)  # an alias can name one table thousands of times

    def read(self, path: Path, extenders: tuple[Path, ...]) -> _File:
        self._files += 1
        content = document.read(path, self._schema)
        bases = [self._read_base(name, (*extenders, path)) for name in as_list(content.get("extend", []))]
        for name in as_list(content.get("tuning", [])):  # after the bases', which these rows replace
            with blaming(name):
                self.tuning |= self._read_table(path.parent / os.path.expanduser(name))  # noqa: PTH111
        for name, fields in content.get("variants", {}).items():
            definition = read_definition(name, fields)
            if self.definitions.setdefault(definition.name, definition) != definition:
                raise fault(name, f"another spec defines {name} differently. Rename one of the two.")
            if len(self.definitions) > MAX_VARIANTS:
                raise fault(name, f"a library has at most {MAX_VARIANTS} variants. Merge some by arguments.")
        return _File(content, bases)

    def _read_base(self, name: Text, chain: tuple[Path, ...]) -> _File:
        with blaming(name):
            base = _find(name, chain[-1].parent)
        if any(base.samefile(path) for path in chain):
            cycle = " -> ".join(path.name for path in (*chain, base))
            raise fault(name, f"these specs extend one another in a cycle: {cycle}. Remove one 'extend'.")
        if self._files >= MAX_FILES:
            raise fault(name, f"a spec extends at most {MAX_FILES - 1} others. Merge some of them.")
        return self.read(base, chain)


def _resolve(file: _File, families: Mapping[str, Family]) -> Spec:
    spec: dict[Family, list[Entry]] = {}
    for base in file.bases:
        for family, entries in _resolve(base, families).items():
            spec[family] = spec.get(family, []) + entries
    for name, family in families.items():
        if name in file.content:
            spec[family] = _read_section(file.content[name], family, spec.get(family, []))
    if not spec:
        raise fault(file.content, f"the spec asks for nothing. Add a section: {', '.join(families)}.")
    return spec


def _read_section(section: Any, family: Family, inherited: list[Entry]) -> list[Entry]:
    nodes = as_list(section)
    entries = inherited + [
        _amended(Entry(_read_matrix(node["matrix"], family)), _read_amendment(node, family))
        for node in nodes
        if "matrix" in node
    ]
    _check_size(entries, section)
    # An entry without a matrix amends all the others, the inherited ones too.
    for node in nodes:
        if "matrix" not in node:
            if not entries:
                raise fault(node, f"'matrix' is missing. Add one, or extend a spec that has {family.name}.")
            amendment = _read_amendment(node, family)
            entries = [_amended(entry, amendment) for entry in entries]
            _check_size(entries, node)
        _check_points(node, family, entries)
    return entries


def _read_matrix(node: Fields, family: Family) -> Box:
    return {axis.name: frozenset(axis.default) for axis in family.axes} | dict(
        read_condition(node, family.axis)
    )


def _read_amendment(node: Any, family: Family) -> Entry:
    """All of an entry but its matrix."""
    excludes = [
        Rule(f"{' '.join(item['why'].split())} ({item.where})", read_condition(item["when"], family.axis))
        for item in as_list(node.get("exclude", []))
    ]
    items = as_list(node.get("specialize", []))
    points = [read_condition(item, family.axis) for item in items if isinstance(item, Fields)]
    axes = [name for item in items if isinstance(item, Text) for name in _read_axes(item, family)]
    return Entry({}, tuple(excludes), frozenset(axes), tuple(points))


def _amended(entry: Entry, amendment: Entry) -> Entry:
    return replace(
        entry,
        excludes=entry.excludes + amendment.excludes,
        specialized_axes=entry.specialized_axes | amendment.specialized_axes,
        points=entry.points + amendment.points,
    )


def _read_axes(text: Text, family: Family) -> list[str]:
    names = [normalized(word) for word in text.split(",")]
    for name in names:
        if name not in family.axis:
            raise fault(text, f"{quote(name)} is not an axis of {family.name}. {suggest(name, family.axis)}")
    return [family.axis[name].name for name in names]


def _check_points(node: Any, family: Family, entries: list[Entry]) -> None:
    """Refuses a point that can have no effect on any SM."""
    matrices = [_read_matrix(node["matrix"], family)] if "matrix" in node else [e.matrix for e in entries]
    for item in as_list(node.get("specialize", [])):
        if isinstance(item, Fields):
            point = {
                axis: values for axis, values in read_condition(item, family.axis).items() if axis != "sm"
            }
            if not any(regions.overlaps(matrix, point) for matrix in matrices):
                raise fault(item, "this point lies outside the matrix. Add its values there, or remove it.")


def _check_size(entries: list[Entry], node: Located) -> None:
    if sum(1 + len(entry.excludes) + len(entry.points) for entry in entries) > MAX_CLAUSES:
        raise fault(node, f"a family has at most {MAX_CLAUSES} entries, excludes and points. Merge some.")
