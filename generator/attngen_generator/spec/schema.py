"""The shapes of specs and tile tables, as JSON Schema. Each description completes an error message."""

from collections.abc import Iterable, Mapping
from typing import Any

from attngen_families.axes import HEAD_DIM, Axis, spell
from attngen_families.family import Family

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


def _values(axis: Axis) -> Schema:
    if axis is HEAD_DIM:
        sizes = {"qk": _text("the size of Q and K"), "v": _text("the size of V")}
        pair = _mapping("a head size such as 128 or {qk: 192, v: 128}", sizes, required=sizes)
        return _one_or_many({**pair, "type": ["string", "object"], "minLength": 1})
    return _one_or_many(_text(f"one or more of [{', '.join(map(spell, axis.values))}]"))


def _condition(description: str, axes: Iterable[Axis], required: Iterable[str] = ()) -> Schema:
    return _mapping(description, {axis.name: _values(axis) for axis in axes}, required)


def _entry(family: Family) -> Schema:
    axes = family.axis.values()
    unlisted = [axis.name for axis in family.axes if not axis.default]
    matrix = {**_condition("a mapping from axes to their values", axes, unlisted), "minProperties": 0}
    reasoned = {
        "when": _condition("a mapping from axes to values", axes),
        "why": _text("a few words of reason"),
    }
    exclude = _mapping("a mapping with 'when' and 'why'", reasoned, required=reasoned)
    point = {**_condition("an axis, or a mapping from axes to values", axes), "type": ["string", "object"]}
    parts = {"matrix": matrix, "exclude": _one_or_many(exclude, 0), "specialize": _one_or_many(point, 0)}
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


def spec(families: Iterable[Family]) -> Schema:
    sections = {family.name: _one_or_many(_entry(family)) for family in families}
    extend = _one_or_many(_text("a spec's path, or the name of a shipped one"))
    tuning = _one_or_many(_text("the path of a table from gen-kernels tune"))
    properties = {"version": _VERSION, "extend": extend, "tuning": tuning, "variants": _variants()}
    return _mapping("a mapping that starts with 'version: 1'", properties | sections, required=["version"])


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
