"""The JSON Schema that editors check specs with.

gen-kernels reads every scalar as text and takes many spellings. An editor sees YAML's types, and offers the
usual spelling of each value.
"""

from collections.abc import Iterable

from attngen_families.axes import HEAD_DIM, HEAD_DIMS, Axis
from attngen_families.family import Family
from attngen_families.registry import families
from attngen_families.release import Json


def schema() -> Json:
    extend = {"type": "string", "description": "A spec's path, or the name of a shipped one."}
    sections = {name: _one_or_many(_entry(family)) for name, family in families().items()}
    text = {"type": "string"}
    variant = _mapping({"arguments": _named(text), "score": text, "mask": text})
    sections["variants"] = _named(variant) | {"description": "Score transforms and masks, as expressions."}
    sections["tuning"] = _one_or_many(text) | {"description": "The path of a table from gen-kernels tune."}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "attngen spec",
        **_mapping({"version": {"const": 1}, "extend": _one_or_many(extend), **sections}, ["version"]),
    }


def _entry(family: Family) -> Json:
    axes = {name: _one_or_many(_value(axis)) for name, axis in family.axis.items()}
    if family.takes_variants:
        axes["variant"] = _one_or_many({"type": "string"})
    matrix = _mapping(axes, [axis.name for axis in family.axes if not axis.default])
    exclude = _mapping({"when": _mapping(axes), "why": {"type": "string"}}, ["when", "why"])
    specialize = {"anyOf": [{"enum": list(axes)}, _mapping(axes)]}
    return _mapping(
        {
            "matrix": matrix | {"description": "Asks for every combination of these values."},
            "exclude": _one_or_many(exclude) | {"description": "Combinations to leave out, and why."},
            "specialize": _one_or_many(specialize) | {"description": "Axes or points to compile in."},
        }
    )


def _value(axis: Axis) -> Json:
    if axis is not HEAD_DIM:
        return {"enum": list(axis.values)}
    sizes = sorted({size.qk for size in HEAD_DIMS})
    size, any_size = {"enum": sizes}, f"({'|'.join(map(str, sizes))})"
    pair = {"type": "string", "pattern": f"^{any_size}/{any_size}$"}
    return {"anyOf": [size, pair, _mapping({"qk": size, "v": size}, ["qk", "v"])]}


def _mapping(properties: Json, required: Iterable[str] = ()) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def _named(value: Json) -> Json:
    return {"type": "object", "additionalProperties": value}


def _one_or_many(item: Json) -> Json:
    return {"anyOf": [item, {"type": "array", "items": item}]}
