"""Writes a module's declarations as a header of the C interface."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType

from attngen_families.dtypes import Like, either
from attngen_families.operation import CEnum, Field, Operation, Struct
from attngen_families.parameters import In, Int, Nested, Number, Out, Scalar
from attngen_families.registry import Declaration
from attngen_families.shapes import text_of

WIDTH = 110


def path_of(module_name: str) -> str:
    return f"attngen/{module_name.rpartition('.')[2]}.h"


def header(module: ModuleType, declarations: list[Declaration]) -> str:
    guard = re.sub(r"\W", "_", path_of(module.__name__)).upper() + "_"
    structs = [each for each in declarations if issubclass(each, Struct)]
    used = {f.type.__module__ for each in structs for f in each.fields() if isinstance(f.kind, Nested)}
    used |= set(getattr(module, "C_INCLUDES", ()))
    includes = ["attngen/core.h", *map(path_of, sorted(used - {module.__name__}))]
    parts = [
        f"{_comment(inspect.getdoc(module) or '')}#ifndef {guard}\n#define {guard}",
        "\n".join(f'#include "{path}"' for path in includes),
        '#ifdef __cplusplus\nextern "C" {\n#endif',
        *(_struct(each) if issubclass(each, Struct) else _enum(each) for each in declarations),
        f"#ifdef __cplusplus\n}}\n#endif\n\n#endif /* {guard} */\n",
    ]
    return "\n\n".join(parts)


def introduction(struct: type[Struct]) -> str:
    """Its docstring, and what each group of axes stands for."""
    groups = (
        f"`{group}` is "
        + ", ".join(f"{text_of(axes)} with {given}" for given, axes in cases.items() if given)
        + f", and else {text_of(cases[''])}."
        for group, cases in getattr(struct, "groups", {}).items()
    )
    return f"{inspect.cleandoc(struct.__doc__ or '')}\n\n{' '.join(groups)}".strip()


def form_of(field: Field) -> str:
    """What an argument must be, such as "int32 [batch]"."""
    kind = field.kind
    if not isinstance(kind, In):
        return kind.demand if isinstance(kind, Number) else ""
    dtypes = [
        f"{dtype.name}'s dtype" if isinstance(dtype, Like) else dtype.in_torch[0]
        for dtype in kind.dtypes
        if isinstance(dtype, Like) or dtype.in_c
    ]
    return " ".join(either(words) for words in (dtypes, list(map(text_of, kind.shapes))) if words)


def _struct(struct: type[Struct]) -> str:
    members = [("size_t size;", "")] if struct.is_sized else []
    members += [member for field in struct.fields() if not field.kind.only_in for member in _members(field)]
    name = struct.c_struct
    text = f"{_comment(introduction(struct))}typedef struct {name} {{\n{_body(members)}}} {name};"
    if not issubclass(struct, Operation):
        return text
    start = f"ATTNGEN_API attngen_status attngen_{struct.function}"
    common = f"const {name}* params", "const attngen_call* call"
    return "\n".join(
        [text, "", _prototype(start, *common), _prototype(f"{start}_plan", *common, "attngen_plan* plan")]
    )


def _members(field: Field) -> Iterator[tuple[str, str]]:
    kind, name = field.kind, field.c_name
    assert isinstance(kind, (In, Scalar))
    notes = []
    if isinstance(kind, Nested):
        c_type = f"const {field.type.c_struct}*" if field.type.is_sized else field.type.c_struct
        notes += ["only read"] * kind.read_only
    else:
        c_type = getattr(kind, "c_type", "attngen_tensor")
    if isinstance(kind, Int) and kind.length:
        name += f"[{kind.length}]"
    elif field.is_list:
        c_type = f"const {c_type}*"
        notes += ["in host memory"]
    if isinstance(kind, Int) and kind.tells_none:
        yield f"int32_t has_{name};", ""
    if isinstance(kind, (In, Nested)):
        notes += ["optional"] * (not field.required) + ["written"] * isinstance(kind, Out)
    facts = "; ".join(filter(None, [", ".join(notes), form_of(field)]))
    yield f"{c_type} {name};", ": ".join(filter(None, [facts, kind.doc]))


def _enum(enum: type[CEnum]) -> str:
    name = "attngen" + re.sub(r"[A-Z]", lambda letter: f"_{letter[0].lower()}", enum.__name__)
    members = [(f"{name.upper()}_{member.name} = {member.value},", member.doc) for member in enum]
    return (
        f"{_comment(inspect.cleandoc(enum.__doc__ or ''))}typedef enum {name} {{\n{_body(members)}}} {name};"
    )


def _body(members: list[tuple[str, str]]) -> str:
    """Comments stand in a column beside the members, and wrap within it."""
    column = max(len(code) for code, _ in members) + 3
    lines = []
    for code, remark in members:
        wrapped = f"\n{' ' * (column + 3)}".join(textwrap.wrap(remark, WIDTH - column - 6))
        lines.append(f"  {code}".ljust(column) + f"/* {wrapped} */" if remark else f"  {code}")
    return "".join(f"{line}\n" for line in lines)


def _prototype(start: str, *parameters: str) -> str:
    line = f"{start}({', '.join(parameters)});"
    return line if len(line) <= WIDTH else f"{start}(\n    {', '.join(parameters)});"


def _comment(text: str) -> str:
    """Paragraphs are wrapped anew, unless they are indented."""
    paragraphs = [
        part if part.startswith(" ") else textwrap.fill(" ".join(part.split()), WIDTH - 6)
        for part in text.split("\n\n")
    ]
    lines = "\n".join(f" * {line}".rstrip() for line in "\n\n".join(paragraphs).splitlines())
    return f"/*{lines[2:]} */\n" if text else ""
