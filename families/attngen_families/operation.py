"""What an operation is declared as: a class whose annotated fields are those of its C struct, in order.

Its C header, its binding, its checks in C++ and in Python, and its table in the manual follow from that.
A field with no default is required. Add fields only at the end, since C programs rely on the offsets.
"""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from inspect import get_annotations
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, get_args, get_origin

from attngen_families.parameters import Count, In, Kind, Nested, Out, Rule
from attngen_families.shapes import ByGiven, Case, cases_of


class CEnum(enum.IntEnum):
    """A member is written `NAME = value, "comment"`."""

    doc: str

    def __new__(cls, value: int, doc: str = "") -> "CEnum":
        member = int.__new__(cls, value)
        member._value_, member.doc = value, doc
        return member


@dataclass(frozen=True)
class Field:
    """A member of a C struct."""

    name: str
    kind: Kind
    type: Any  # without `| None`
    required: bool
    default: object

    @property
    def c_name(self) -> str:
        return self.kind.c_name or self.name

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is list


@dataclass(frozen=True)
class Parameter(Field):
    """An argument as Python names it: a field of the operation, or of a struct within it."""

    within: tuple[Field, ...] = ()
    cases: tuple[Case, ...] = ()  # of a tensor's shape

    @property
    def is_written(self) -> bool:
        read_only = any(isinstance(outer.kind, Nested) and outer.kind.read_only for outer in self.within)
        return isinstance(self.kind, Out) and not read_only

    @property
    def labels(self) -> ByGiven:
        label = self.kind.label or self.name
        return {"": label} if isinstance(label, str) else label

    @property
    def label(self) -> str:
        return self.labels[""]


class Struct:
    """Is attngen_NAME in C. With `sized`, it starts with its size, can grow, and is held by a pointer."""

    c_struct: ClassVar[str]
    is_sized: ClassVar[bool]

    def __init_subclass__(cls, name: str = "", sized: bool = False) -> None:
        cls.c_struct, cls.is_sized = f"attngen_{name}", sized

    @classmethod
    @cache
    def fields(cls) -> tuple[Field, ...]:
        found, declared = [], next(base for base in cls.__mro__ if "c_struct" in vars(base))
        for name, annotation in get_annotations(declared).items():
            hint, kind = get_args(annotation)
            hint = get_args(hint)[0] if type(None) in get_args(hint) else hint
            found.append(Field(name, kind, hint, name not in vars(declared), vars(declared).get(name)))
        return tuple(found)


class Operation(Struct):
    """An instance holds the arguments of one call."""

    function: ClassVar[str]  # is attngen_FUNCTION in C
    rules: ClassVar[tuple[Rule, ...]] = ()
    groups: ClassVar[Mapping[str, ByGiven]] = {}  # of axes: see shapes.py
    checked_first: ClassVar[tuple[str, ...]] = ()  # so that these decide the sizes that others must have
    has_64_bit_sizes: ClassVar[bool] = False
    writes_caches: ClassVar[bool] = False  # which a compiled graph must never copy
    # A header below templates/ whose `adapt` gets the filled struct, and the fields that are the binding's.
    adapter: ClassVar[str] = ""

    size: SimpleNamespace  # the named sizes, once the arguments are checked

    def __init_subclass__(cls, name: str = "") -> None:
        if name:  # else it only adds methods to a declared one
            super().__init_subclass__(f"{name}_params", sized=True)
            cls.function = name

    def __init__(self, **given: Any) -> None:
        if unknown := given.keys() - self.parameters().keys():
            raise TypeError(f"{self.function} has no argument {min(unknown)!r}")
        vars(self).update({name: p.default for name, p in self.parameters().items()}, **given)

    if TYPE_CHECKING:  # for the fields of nested structs

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    @cache
    def parameters(cls) -> Mapping[str, Parameter]:
        """By name. An argument travels to the binding under its position here."""
        return {parameter.name: parameter for parameter in cls._parameters_of(cls, (), "")}

    @classmethod
    @cache
    def checked_tensors(cls) -> list[Parameter]:
        """Those whose checks follow from the declaration, in the order in which they are made."""
        names = dict.fromkeys([*cls.checked_first, *cls.parameters()])
        found = (cls.parameters()[name] for name in names)
        return [p for p in found if isinstance(p.kind, In) and not p.is_list]

    @classmethod
    def _parameters_of(
        cls, struct: type[Struct], within: tuple[Field, ...], prefix: str
    ) -> Iterator[Parameter]:
        for field in struct.fields():
            if isinstance(field.kind, Nested):
                yield from cls._parameters_of(field.type, (*within, field), prefix + field.kind.prefix)
            elif not isinstance(field.kind, Count):
                yield Parameter(
                    prefix + field.name,
                    replace(field.kind, c_name=field.c_name),
                    field.type,
                    field.required and all(outer.required for outer in within),
                    field.default,
                    within,
                    cases_of(field.kind.shapes, cls.groups) if isinstance(field.kind, In) else (),
                )
