"""The manual's page on the operations of the C interface."""

from collections.abc import Iterator

from attngen_families.operation import Operation, Parameter
from attngen_families.parameters import ELEMENT, In, Int, Scalar
from attngen_families.registry import operations
from attngen_generator.render.c_headers import form_of, introduction, path_of

_OPENING = """\
# Operations

Each function of the [C interface](c-interface.md), with the fields of its struct. The Python functions run
these operations, and refuse the same calls. A size with one name is the same throughout a call. "Rows" is a
limit of the kernels: the last stride is 1, and the address and the other strides are multiples of that many
bytes.
"""


def operations_page() -> str:
    sections = "\n".join(line for operation in operations() for line in _section(operation))
    return f"{_OPENING}\n" + sections.replace("][", "]&#91;")  # which Markdown would take for a link


def _section(operation: type[Operation]) -> Iterator[str]:
    parameters = operation.parameters()
    yield f"## `attngen_{operation.function}`\n"
    yield f"Declared in `{path_of(operation.__module__)}`. {introduction(operation)}\n"
    yield "| Field | Use | Must be | Rows | Meaning |\n|---|---|---|---|---|"
    for parameter in parameters.values():
        if not parameter.kind.only_in:
            yield f"| {' | '.join(cell.replace('|', '&#124;') for cell in _row(parameter))} |"
    yield ""
    for rule in operation.rules:
        name, *others = (f"`{_path(parameters[name])}`" for name in (rule.name, *rule.others))
        yield f"- {rule.message(name, others)}."
    yield ""


def _path(parameter: Parameter) -> str:
    return ".".join(field.c_name for field in (*parameter.within, parameter))


def _row(parameter: Parameter) -> list[str]:
    kind = parameter.kind
    assert isinstance(kind, (In, Scalar))
    use, rows = getattr(kind, "c_type", ""), ""
    if isinstance(kind, In):
        use = ("written" if parameter.is_written else "read") + ", optional" * (not parameter.required)
        rows = {0: "", ELEMENT: "an element"}.get(kind.aligned, str(kind.aligned))
    if parameter.is_list:
        use += f", {kind.length} of them" if isinstance(kind, Int) and kind.length else ", a list"
    return [f"`{_path(parameter)}`", use, form_of(parameter), rows, kind.doc]
