"""The shapes of specs and tile tables, as JSON Schema. Each description completes an error message."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from attngen_families.axes import HEAD_DIM, HEAD_DIMS, Axis, spell
from attngen_families.family import Family
from attngen_generator.spec.variants.axis import VariantAxis, families_with

Schema = Mapping[str, Any]


def _text(description: str) -> Schema:
    return {"type": "string", "minLength": 1, "description": description}


def _mapping(description: str, properties: Schema, required: Iterable[str] = ()) -> Schema:
    return {
        "type": "object",
        "description": description,
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
        "minProperties": 1,
    }


def _one_or_many(item: Schema, at_least: int = 1) -> Schema:
    many = {"items": item, "minItems": at_least, "description": item["description"]}
    return {"if": {"type": "array"}, "then": many, "else": item, "description": item["description"]}


def _as_text(axis: Axis) -> Schema:
    if axis is HEAD_DIM:
        sizes = {"qk": _text("the size of Q and K"), "v": _text("the size of V")}
        pair = _mapping("a head size such as 128 or {qk: 192, v: 128}", sizes, required=sizes)
        return {**pair, "type": ["string", "object"], "minLength": 1}
    return _text(f"one or more of [{', '.join(map(spell, axis.values))}]")


def _as_typed(axis: Axis) -> Schema:
    """An editor sees YAML's types, and offers the usual spelling of each value."""
    if axis is HEAD_DIM:
        sizes = sorted({size.qk for size in HEAD_DIMS})
        any_size = f"({'|'.join(map(str, sizes))})"
        pair = _mapping("the sizes of QK and V", {key: {"enum": sizes} for key in ("qk", "v")}, ["qk", "v"])
        forms = [{"enum": sizes}, {"type": "string", "pattern": f"^{any_size}/{any_size}$"}, pair]
        return {"anyOf": forms, "description": _as_text(axis)["description"]}
    if isinstance(axis, VariantAxis):
        return _as_text(axis)
    return {"enum": list(axis.values), "description": _as_text(axis)["description"]}


def _condition(
    description: str, axes: Iterable[Axis], required: Iterable[str] = (), *, for_editor: bool = False
) -> Schema:
    value = _as_typed if for_editor else _as_text
    return _mapping(description, {axis.name: _one_or_many(value(axis)) for axis in axes}, required)


def _entry(family: Family, for_editor: bool) -> Schema:
    condition = partial(_condition, axes=family.axis.values(), for_editor=for_editor)
    unlisted = [axis.name for axis in family.axes if not axis.default]
    matrix = {**condition("a mapping from axes to their values", required=unlisted), "minProperties": 0}
    reasoned = {"when": condition("a mapping from axes to values"), "why": _text("a few words of reason")}
    exclude = _mapping("a mapping with 'when' and 'why'", reasoned, required=reasoned)
    point = {**condition("an axis, or a mapping from axes to values"), "type": ["string", "object"]}
    if for_editor:
        point["anyOf"] = [{"enum": list(family.axis)}, {"type": "object"}]
    parts = {
        "matrix": {**matrix, "title": "Asks for every combination of these values."},
        "exclude": {**_one_or_many(exclude, 0), "title": "Combinations to leave out, and why."},
        "specialize": {**_one_or_many(point, 0), "title": "Axes or points to compile in."},
    }
    return _mapping("a mapping with 'matrix', 'exclude' or 'specialize'", parts)


_VERSION = _text("'version: 1'")
_NUMBER = {**_text("a positive whole number"), "pattern": "^[1-9][0-9]{0,5}$"}


def _named(description: str, value: Schema) -> Schema:
    return {"type": "object", "description": description, "additionalProperties": value}


def _variants() -> Schema:
    parts = {
        "arguments": _named("a mapping from names to types", _text("a type, such as 'float per head'")),
        "score": _text("an expression, such as 'score - abs(q_pos - k_pos)'"),
        "mask": _text("an expression, such as 'k_pos % 2 == 0'"),
    }
    variant = _mapping("a mapping with 'score', 'mask' or 'arguments'", parts)
    return _named("a mapping from names to variants", variant)


def spec(*, for_editor: bool = False) -> Schema:
    families = families_with(["a name under 'variants'"])
    sections = {name: _one_or_many(_entry(family, for_editor)) for name, family in families.items()}
    version = {"const": 1} if for_editor else _VERSION
    extend = _one_or_many(_text("a spec's path, or the name of a shipped one"))
    tuning = _one_or_many(_text("the path of a table from gen-kernels tune"))
    properties = {"version": version, "extend": extend, "tuning": tuning, "variants": _variants()}
    return _mapping("a mapping that starts with 'version: 1'", properties | sections, required=["version"])


def for_editors() -> Schema:
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "attngen spec"}
    return {**heading, **spec(for_editor=True)}


def tuning_table() -> Schema:
    columns = {
        "kernel": _text("a kernel's name"),
        "tiles": _named("a mapping from tile fields to numbers", _NUMBER),
        "note": _text("a few words"),
    }
    row = _mapping("a row with 'kernel' and 'tiles'", columns, required=["kernel", "tiles"])
    properties = {"version": _VERSION, "kernels": _one_or_many(row, 0)}
    return _mapping("a tuning table, with 'version' and 'kernels'", properties, required=properties)


def tile_table(axes: Iterable[Axis], fields: Iterable[str]) -> Schema:
    columns = {"when": _condition("a mapping from axes to values", axes), **dict.fromkeys(fields, _NUMBER)}
    rows = _one_or_many(_mapping("a row with 'when' and the tile's fields", columns, required=columns))
    return _mapping(
        "a mapping with 'version' and 'tiles'", {"version": _VERSION, "tiles": rows}, ["version", "tiles"]
    )
