"""Reads a spec, and those it extends, into entries whose values are all the families' own."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attngen_generator import _document, _paths, _regions, _schema
from attngen_generator._axes import Axis, Value, normalized
from attngen_generator._document import Fields, Located, as_list, blaming, fault
from attngen_generator._errors import UserError, quote, suggest
from attngen_generator._families import families
from attngen_generator._family import Family, Rule
from attngen_generator._regions import Box

MAX_FILES = 64
MAX_CLAUSES = 500  # entries, excludes and points, in one family


@dataclass(frozen=True)
class Entry:
    matrix: Box  # every axis; sm only if the spec lists it
    excludes: tuple[Rule, ...] = ()
    specialized_axes: frozenset[str] = frozenset()
    points: tuple[Box, ...] = ()


Spec = Mapping[Family, list[Entry]]


def load(name: str | Path) -> Spec:
    return _Reader().read(_find(str(name), Path()), ())


def read_condition(fields: Fields, axes: Mapping[str, Axis]) -> Box:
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
    shipped = {path.stem: path for path in sorted(_paths.SPECS.glob("*.yaml"))}
    path = folder / os.path.expanduser(name)  # noqa: PTH111 (pathlib's form raises on an unknown user)
    if os.path.exists(path) and not path.is_dir():  # noqa: PTH110 (and here on a name that is too long)
        return path
    if name.removesuffix(".yaml") in shipped:
        return shipped[name.removesuffix(".yaml")]
    raise UserError(
        f"There is no spec file {quote(str(path))}. Give a path, or one of: {', '.join(shipped)}."
    )


class _Reader:
    def __init__(self) -> None:
        self._schema = _schema.spec(families().values())
        self._files = 0

    def read(self, path: Path, extenders: tuple[Path, ...]) -> Spec:
        self._files += 1
        document = _document.read(path, self._schema)
        spec: dict[Family, list[Entry]] = {}
        for name in as_list(document.get("extend", [])):
            for family, entries in self._read_base(name, (*extenders, path)).items():
                spec[family] = spec.get(family, []) + entries
        for name, family in families().items():
            if name in document:
                spec[family] = _read_section(document[name], family, spec.get(family, []))
        if not spec:
            raise fault(document, f"the spec asks for nothing. Add a section: {', '.join(families())}.")
        return spec

    def _read_base(self, name: _document.Text, chain: tuple[Path, ...]) -> Spec:
        with blaming(name):
            base = _find(name, chain[-1].parent)
        if any(base.samefile(path) for path in chain):
            cycle = " -> ".join(path.name for path in (*chain, base))
            raise fault(name, f"these specs extend one another in a cycle: {cycle}. Remove one 'extend'.")
        if self._files >= MAX_FILES:
            raise fault(name, f"a spec extends at most {MAX_FILES - 1} others. Merge some of them.")
        return self.read(base, chain)


def _read_section(section: Any, family: Family, inherited: list[Entry]) -> list[Entry]:
    nodes = as_list(section)
    entries = inherited + [
        _amend(Entry(_read_matrix(node["matrix"], family)), node, family)
        for node in nodes
        if "matrix" in node
    ]
    # An entry without a matrix amends all the others, the inherited ones too.
    for node in nodes:
        if "matrix" not in node:
            if not entries:
                raise fault(node, f"'matrix' is missing. Add one, or extend a spec that has {family.name}.")
            entries = [_amend(entry, node, family) for entry in entries]
            _check_size(entries, node)
        _check_points(node, family, entries)
    _check_size(entries, section)
    return entries


def _read_matrix(node: Fields, family: Family) -> Box:
    return {axis.name: frozenset(axis.default) for axis in family.axes} | dict(
        read_condition(node, family.axis)
    )


def _amend(entry: Entry, node: Any, family: Family) -> Entry:
    excludes = [
        Rule(f"{' '.join(item['why'].split())} ({item.where})", read_condition(item["when"], family.axis))
        for item in as_list(node.get("exclude", []))
    ]
    items = as_list(node.get("specialize", []))
    points = [read_condition(item, family.axis) for item in items if isinstance(item, Fields)]
    axes = [name for item in items if isinstance(item, _document.Text) for name in _read_axes(item, family)]
    return replace(
        entry,
        excludes=(*entry.excludes, *excludes),
        specialized_axes=entry.specialized_axes.union(axes),
        points=(*entry.points, *points),
    )


def _read_axes(text: _document.Text, family: Family) -> list[str]:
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
            if not any(_regions.overlaps(matrix, point) for matrix in matrices):
                raise fault(item, "this point lies outside the matrix. Add its values there, or remove it.")


def _check_size(entries: list[Entry], node: Located) -> None:
    if sum(1 + len(entry.excludes) + len(entry.points) for entry in entries) > MAX_CLAUSES:
        raise fault(node, f"a family has at most {MAX_CLAUSES} entries, excludes and points. Merge some.")
