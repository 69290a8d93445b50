"""Writes the library's checks of an operation's arguments. attngen._core.declared has the same."""

from collections.abc import Iterator

from attngen_families.dtypes import Like
from attngen_families.operation import Operation, Parameter
from attngen_families.parameters import ELEMENT, Flag, In, Int, Nested, Number, Out, Real, Rule
from attngen_families.shapes import Axis, Case, Shape


class Checks:
    """The parts of the C++ struct that holds an operation's arguments once they have passed."""

    def __init__(self, operation: type[Operation]) -> None:
        self.operation = operation
        self._parameters = operation.parameters()
        self.tensors = [p for p in operation.checked_tensors() if _is_member(p)]
        self.scalars = [
            p for p in self._parameters.values() if isinstance(p.kind, (Flag, Number)) and _is_member(p)
        ]
        self.pointees = [
            field
            for field in operation.fields()
            if isinstance(field.kind, Nested) and field.type.is_sized and not field.kind.by_hand
        ]
        shapes = (shape for p in self.tensors for case in p.cases for shape in case.shapes)
        sizes = (axis.size for shape in shapes for axis in shape.axes or ())
        self.sizes = list(dict.fromkeys(size for size in sizes if isinstance(size, str)))

    def member(self, parameter: Parameter) -> str:
        """Its declaration, with its initial value."""
        kind, source = parameter.kind, _source(parameter)
        if isinstance(kind, In):
            reader = "required" if parameter.required else "optional"
            return f"const Tensor {parameter.name} = read.{reader}({self._label(parameter)}, {source});"
        assert isinstance(kind, (Flag, Int, Real))
        return f"const {'bool' if isinstance(kind, Flag) else kind.c_type} {parameter.name} = {source};"

    def statements(self) -> Iterator[str]:
        for scalar in self.scalars:
            yield from _range(scalar)
        yield from map(self._rule, self.operation.rules)
        for tensor in self.tensors:
            lines = list(_tensor(tensor, [self._given(case.given) for case in tensor.cases if case.given]))
            if lines and not tensor.required:
                lines = [f"if ({tensor.name}) {{", *(f"  {line}" for line in lines), "}"]
            yield from lines
        yield from self._writes()

    def limits(self) -> Iterator[str]:
        """Of the kernels. They come last, since a wrong size often causes a wrong stride too."""
        for tensor in self.tensors:
            if isinstance(tensor.kind, In) and (aligned := tensor.kind.aligned):
                name = tensor.name
                alignment = f"{name}.element_bytes()" if aligned == ELEMENT else aligned
                yield f"{f'if ({name}) ' * (not tensor.required)}{name}.require_rows({alignment});"

    def _given(self, name: str) -> str:
        parameter = self._parameters[name]
        if isinstance(parameter.kind, Int) and parameter.kind.tells_none:
            return f"params.has_{name}"
        return name if _is_member(parameter) else f"params.{parameter.within[0].c_name}"

    def _label(self, parameter: Parameter) -> str:
        cases = (
            f'{_source(self._parameters[given])}.dtype ? "{label}"' if given else f'"{label}"'
            for given, label in parameter.labels.items()
        )
        return " : ".join(cases)

    def _rule(self, rule: Rule) -> str:
        others = [("" if rule.needs else "!") + self._given(other) for other in rule.others]
        label, *labels = (self._parameters[name].label for name in (rule.name, *rule.others))
        holds = " || ".join([f"!{self._given(rule.name)}", *others])
        return f'require({holds}, "{rule.message(label, labels)}");'

    def _writes(self) -> Iterator[str]:
        if written := [tensor for tensor in self.tensors if tensor.is_written]:
            yield f"const GivenTensors given({{{', '.join(f'&{tensor.name}' for tensor in self.tensors)}}});"
        for tensor in written:
            kind = tensor.kind
            assert isinstance(kind, Out)
            lists = [
                f"{{{', '.join(f'&{name}' for name in names)}}}" for names in (kind.may_be, kind.may_overlap)
            ]
            arguments = ", ".join([tensor.name, *lists]).removesuffix(", {}").removesuffix(", {}")
            yield f"{kind.unless and f'if (!{kind.unless}) '}given.require_own_memory({arguments});"


def _is_member(parameter: Parameter) -> bool:
    """Lists and arrays are read from `params`."""
    by_hand = any(isinstance(outer.kind, Nested) and outer.kind.by_hand for outer in parameter.within)
    return not (by_hand or parameter.is_list or parameter.kind.only_in)


def _source(parameter: Parameter) -> str:
    path = [*(outer.c_name for outer in parameter.within), parameter.c_name]
    is_copied = parameter.within and parameter.within[0].type.is_sized
    return ".".join(path if is_copied else ["params", *path])


def _range(parameter: Parameter) -> Iterator[str]:
    kind, name = parameter.kind, parameter.name
    if not isinstance(kind, Number) or kind.least is None:
        return
    literal = (lambda bound: f"{float(bound)}f") if isinstance(kind, Real) else str
    condition = f"{name} >= {literal(kind.least)}"
    if kind.most is not None:
        condition += f" && {name} <= {literal(kind.most)}"
    elif isinstance(kind, Real):
        condition += f" && std::isfinite({name})"
    if isinstance(kind, Real) and kind.zero_is_default:
        condition = f"!{name} || ({condition})"
    if isinstance(kind, Int) and kind.tells_none:
        condition = f"!params.has_{name} || {condition}"
    yield f'require({condition}, "{parameter.label} must be {kind.demand}, got ", {name});'


def _tensor(parameter: Parameter, conditions: list[str]) -> Iterator[str]:
    kind = parameter.kind
    assert isinstance(kind, In)
    name = parameter.name
    dtypes = [f"{d.name}.dtype()" if isinstance(d, Like) else d.in_c for d in kind.dtypes]
    if len(kind.dtypes) == 1 and isinstance(kind.dtypes[0], Like):
        yield f"{name}.require_dtype_of({kind.dtypes[0].name});"
    elif dtypes:
        yield f"{name}.require_dtype({{{', '.join(filter(None, dtypes))}}});"
    starts = [f"{'else ' * bool(i)}if ({condition}) " for i, condition in enumerate(conditions)]
    for start, case in zip([*starts, "else " * bool(starts)], parameter.cases, strict=False):
        yield start + _case(name, case)


def _case(name: str, case: Case) -> str:
    hint = f', "{case.hint}"' if case.hint else ""
    return f"require_form({name}, {{{', '.join(map(_shape, case.shapes))}}}{hint});"


def _shape(shape: Shape) -> str:
    return (
        "kOneValue" if shape.axes is None else f'{{"{shape.text}", {{{", ".join(map(_axis, shape.axes))}}}}}'
    )


def _axis(axis: Axis) -> str:
    if not isinstance(axis.size, str):
        return "kAnySize" if axis.size is None else f"exactly({axis.size})"
    size = f"size.{axis.size}"
    return f"plus_one({size})" if axis.plus else f"or_one({size})" if axis.or_one else size
