"""Writes a definition's trees as calls of templates/attention/variant/operations.cuh.

Arguments go by number and constants by value, so the code holds nothing that the user wrote.
"""

from typing import NamedTuple

from attngen_generator.spec.variants.definition import Definition
from attngen_generator.spec.variants.expression import Node

_PLACES = {name: f"at.{name}()" for name in ("q_pos", "head", "request", "q_len", "kv_len")}
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negate": (-1,)}

# Kernels hold scores in a unit of their own: the true score is `held * unit`.
_HELD_SCORE = Node("name", "float", value="<held score>")
_PER_UNIT = Node("name", "float", value="<1 / unit>")
# k_pos is a lane's first key of the step, plus a column that is known when the code is compiled.
_FIRST_KEY = Node("name", "int", value="<first key>")
_COLUMN = Node("name", "float", value="<column>")

_BY_SCORE = {
    "score": "(held * at.unit)",
    "k_pos": "(first_key + column)",
    str(_HELD_SCORE.value): "held",
    str(_FIRST_KEY.value): "first_key",
    str(_COLUMN.value): "float(column)",
}


class RowValue(NamedTuple):
    type: str
    code: str


class Code(NamedTuple):
    row: list[RowValue]  # worked out once for each query row
    score: str
    mask: str | None
    mask_over: str | None  # a rectangle of queries and keys, as calls of bounds.cuh


def emit(definition: Definition) -> Code:
    writer = _Writer(definition)
    score = writer.code(writer.in_units(_spare_conversions(definition.score))) if definition.score else "held"
    mask = writer.code(_spare_conversions(definition.mask)) if definition.mask else None
    return Code(writer.row, score, mask, writer.bounds(definition.mask) if definition.mask else None)


class _Writer:
    def __init__(self, definition: Definition) -> None:
        self.row: list[RowValue] = []
        self._uniform = {
            argument.name: f"at.arguments.{type_}_at({index})"
            for type_ in ("int", "float")
            for index, argument in enumerate(definition.scalars(type_))
        }
        self._by_row = _PLACES | {str(_PER_UNIT.value): "at.per_unit"}
        self._by_score = dict(_BY_SCORE)
        self._bounds = {name: f"op::just({code})" for name, code in self._uniform.items()}
        self._bounds |= _PLACES | {"k_pos": "at.k_pos()"}
        for index, array in enumerate(definition.arrays):
            self._bounds[array.name] = f"at.of_{array.per}({index})"
            if array.per == "key":
                self._by_score[array.name] = f"at.of_key<{array.type}>({index}, first_key + column)"
            else:
                self._by_row[array.name] = f"at.of_{array.per}<{array.type}>({index})"

    def code(self, node: Node, hoists: bool = True) -> str:
        if hoists and not self._varies(node) and not node.names.isdisjoint(self._by_row):
            value = RowValue(node.type, self.code(node, hoists=False))
            if value not in self.row:
                self.row.append(value)
            return f"row.value{self.row.index(value)}"
        match node.operation:
            case "int":
                return str(int(node.value))
            case "float":
                return f"{float(node.value)!r}f"
            case "name":
                return (self._uniform | self._by_row | self._by_score)[str(node.value)]
        return f"op::{node.operation}({', '.join(self.code(operand, hoists) for operand in node.operands)})"

    def bounds(self, node: Node) -> str:
        """Of an int or a truth. Nothing is said of floats, whose rounding the compiler may choose."""
        if node.operation == "int":
            return f"op::just({int(node.value)})"
        if node.operation == "name":
            return self._bounds[str(node.value)]
        if any(operand.type == "float" for operand in node.operands):
            return "op::undecided()"
        return f"op::{node.operation}({', '.join(map(self.bounds, node.operands))})"

    def in_units(self, node: Node) -> Node:
        """`node / unit`, with the division moved to where it cancels, or is done once for a row."""
        operation, operands = node.operation, node.operands
        if operation == "name" and node.value == "score":
            return _HELD_SCORE
        if not self._varies(node):
            return _real("multiply", node, _PER_UNIT)
        if operation in (*_SIGNS, "absolute", "minimum", "maximum"):  # the unit is positive
            return _real(operation, *map(self.in_units, operands))
        if operation == "where":
            return _real(operation, operands[0], *map(self.in_units, operands[1:]))
        if operation == "divide":
            return self.in_units(_real("multiply", operands[0], _real("reciprocal", operands[1])))
        if operation == "multiply":
            cheaper, other = sorted(operands, key=lambda x: ("score" not in x.names, self._varies(x)))
            return _real(operation, self.in_units(cheaper), other)
        return _real("multiply", node, _PER_UNIT)

    def _varies(self, node: Node) -> bool:
        return not node.names.isdisjoint(self._by_score)


def _real(operation: str, *operands: Node) -> Node:
    return Node(operation, "float", operands)


def _spare_conversions(node: Node) -> Node:
    """Turning an int into a float takes the pipe that the softmax needs, so it is done once for a step."""
    if node.operation == "to_float":
        return _converted(node.operands[0])
    return Node(node.operation, node.type, tuple(map(_spare_conversions, node.operands)), node.value)


def _converted(node: Node) -> Node:
    if "k_pos" in node.names:
        if (slope := _slope(node)) is not None:
            rise = _real("multiply", Node("float", "float", value=float(slope)), _COLUMN)
            return _real("add", _real("to_float", _at_first_key(node)), rise)
        if node.operation in ("absolute", "negate", "minimum", "maximum"):
            return _real(node.operation, *map(_converted, node.operands))
    return _real("to_float", _spare_conversions(node))


def _slope(node: Node) -> int | None:
    """How much an int grows from one key to the next, if k_pos is only added and subtracted."""
    if "k_pos" not in node.names:
        return 0
    if node.operation == "name":
        return 1
    slopes = [slope for operand in node.operands if (slope := _slope(operand)) is not None]
    if node.operation not in _SIGNS or len(slopes) < len(node.operands):
        return None
    return sum(sign * slope for sign, slope in zip(_SIGNS[node.operation], slopes, strict=True))


def _at_first_key(node: Node) -> Node:
    if node.operation == "name" and node.value == "k_pos":
        return _FIRST_KEY
    return Node(node.operation, node.type, tuple(map(_at_first_key, node.operands)), node.value)
