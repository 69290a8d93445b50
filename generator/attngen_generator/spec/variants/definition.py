"""One entry under a spec's `variants`, checked, and the form in which a manifest stores it."""

import hashlib
import json
import keyword
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from attngen_families.errors import UserError, quote, suggest
from attngen_generator.spec.document import Fields, Text, blaming, fault
from attngen_generator.spec.variants.expression import FUNCTIONS, MAX_FLOAT, MAX_INT, Node, Type, parse

VERSION = 1
NO_VARIANT = "none"
MAX_ARRAYS, MAX_SCALARS = 6, 8  # as in templates/attention/variant/arguments.h

PLACES: dict[str, Type] = dict.fromkeys(("q_pos", "k_pos", "head", "request", "q_len", "kv_len"), "int")
_PER = ("head", "request", "query", "key")
_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
_DECLARATION = re.compile(r"(int|float)(?: per (\S+))?(?: from (\S+) to (\S+))?")
_USUAL_RANGES = {"int": ("1", "8"), "float": ("0.015625", "1")}


class Argument(NamedTuple):
    name: str
    type: Type
    per: str | None  # None for a scalar
    low: float  # the values that `verify` tries
    high: float


@dataclass(frozen=True)
class Definition:
    name: str
    arguments: tuple[Argument, ...]
    score: Node | None
    mask: Node | None

    @property
    def arrays(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.per]

    def scalars(self, type_: Type) -> list[Argument]:
        return [argument for argument in self.arguments if not argument.per and argument.type == type_]

    @cached_property
    def stored(self) -> dict[str, Any]:
        """Its digest lets a library refuse a call that means another definition of the same name."""
        fields = {
            "version": VERSION,
            "name": self.name,
            "arguments": [argument._asdict() for argument in self.arguments],
            "score": self.score and self.score.to_json(),
            "mask": self.mask and self.mask.to_json(),
        }
        return fields | {"digest": hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:16]}


def read_definition(name: Text, fields: Fields) -> Definition:
    _check_name(name, taken=(NO_VARIANT,))
    declared = fields.get(Text("arguments"), {})
    arguments = tuple(_read_argument(key, text) for key, text in declared.items())
    names: dict[str, Type] = {"score": "float", **PLACES, **{x.name: x.type for x in arguments}}
    score = mask = None
    if text := fields.get(Text("score")):
        with blaming(text):
            score = parse(text, names, "float")
    if text := fields.get(Text("mask")):
        with blaming(text):
            mask = parse(text, names, "bool")
        if "score" in mask.names:
            raise fault(text, "a mask cannot use 'score', as rounding would then decide what is visible.")
    if not (score or mask):
        raise fault(name, f"{name} does nothing. Give it a 'score', a 'mask' or both.")
    for key in declared:
        if not any(key in tree.names for tree in (score, mask) if tree):
            raise fault(key, f"{quote(key)} is never used. Use it in 'score' or 'mask', or remove it.")
    definition = Definition(str(name), arguments, score, mask)
    if len(definition.arrays) > MAX_ARRAYS or len(arguments) - len(definition.arrays) > MAX_SCALARS:
        raise fault(declared, f"a variant has at most {MAX_ARRAYS} arrays and {MAX_SCALARS} scalars.")
    return definition


def _check_name(name: Text, taken: tuple[str, ...]) -> None:
    if not _NAME.fullmatch(name):
        raise fault(name, f"{quote(name)} is not a name. Use up to 32 of a-z, 0-9 and _, a letter first.")
    if name in taken:
        raise fault(name, f"{quote(name)} already has a meaning. Choose another name.")


def _read_argument(name: Text, text: Text) -> Argument:
    _check_name(name, taken=("score", *PLACES, *FUNCTIONS, *keyword.kwlist))
    match = _DECLARATION.fullmatch(" ".join(text.lower().split()))
    if not match:
        raise fault(
            text, f"{quote(text)} is not a type. Write 'int', 'float per head' or 'int per key from 0 to 3'."
        )
    type_: Type = "int" if match[1] == "int" else "float"
    if match[2] and match[2] not in _PER:
        raise fault(text, f"there is no array per {quote(match[2])}. {suggest(match[2], _PER)}")
    with blaming(text):
        low, high = (_bound(end, type_) for end in (match.group(3, 4) if match[3] else _USUAL_RANGES[type_]))
    if low > high:
        raise fault(text, f"the range from {low} to {high} is empty. Put the lower end first.")
    return Argument(str(name), type_, match[2], low, high)


def _bound(text: str, type_: Type) -> float:
    try:
        value = int(text) if type_ == "int" else float(text)
        if abs(value) <= (MAX_INT if type_ == "int" else MAX_FLOAT):
            return value
    except ValueError:
        pass
    raise UserError(f"{quote(text)} is not a finite 32-bit {type_}.")
