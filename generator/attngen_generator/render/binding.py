"""Writes the code that fills an operation's C struct from the arguments that Python gives."""

from typing import get_args

from attngen_families.dtypes import FLAGS, Dtype
from attngen_families.operation import Operation, Parameter
from attngen_families.parameters import Count, Flag, In, Int, Real, Text


def readers(operation: type[Operation]) -> list[tuple[int, str]]:
    """Each argument's number, and the statement that reads it from `in` into `p`."""
    return [
        (number, _statement(operation, parameter))
        for number, parameter in enumerate(operation.parameters().values())
    ]


def _statement(operation: type[Operation], parameter: Parameter) -> str:
    kind, label = parameter.kind, f'"{parameter.label}"'
    owner = "p"
    for outer in parameter.within:
        owner = f"pointee({owner}.{outer.c_name})" if outer.type.is_sized else f"{owner}.{outer.c_name}"
    target = parameter.name if kind.only_in else f"{owner}.{parameter.c_name}"
    if kind.only_in == "python":
        return "in.skip();"
    if isinstance(kind, Int) and kind.length:
        return f"in.words({label}, {target});"
    if isinstance(kind, Int) and kind.tells_none:
        return f"in.optional_integer({label}, {owner}.has_{parameter.c_name}, {target});"
    if parameter.is_list:
        struct = parameter.within[-1].type if parameter.within else operation
        (count,) = (f for f in struct.fields() if isinstance(f.kind, Count) and parameter.c_name in f.kind.of)
        item = {int: "int32_t", float: "float"}.get(get_args(parameter.type)[0], "attngen_tensor")
        return f"{target} = in.list<{item}>({label}, {owner}.{count.c_name});"
    return f"{target} = in.{_reader(parameter, label)};"


def _reader(parameter: Parameter, label: str) -> str:
    match parameter.kind:
        case In(dtypes=dtypes) if FLAGS[0] in dtypes:
            return f"flags({label})"
        case In(dtypes=dtypes):
            bytes_are = [d.in_c for d in dtypes if isinstance(d, Dtype) and "uint8" in d.in_torch]
            if dtypes and not bytes_are and all(isinstance(dtype, Dtype) for dtype in dtypes):
                bytes_are = ["ATTNGEN_UINT8"]  # so that a refusal does not call it FP4
            return f"tensor({', '.join([label, *bytes_are])})"
        case Flag():
            return f"flag({label})"
        case Int(c_type=c_type):
            return f"{'integer' if c_type == 'int32_t' else 'integer64'}({label})"
        case Real(zero_is_default=True):
            return f"nonzero_real({label})"
        case Real():
            return f"real({label})"
        case Text():
            return f"text({label})"
    raise TypeError(f"{parameter.name} is of no kind that the binding reads")
