"""Parses an expression into a typed tree. Whatever is not listed here is refused, and nothing is run."""

import ast
import struct
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from typing import Literal

from attngen_families.errors import UserError, quote, suggest

MAX_CHARACTERS = 2_000
MAX_NODES = 200
MAX_DEPTH = 32
MAX_INT = 2**31 - 1
MAX_FLOAT = 3.4e38

Type = Literal["int", "float", "bool"]

_ARITHMETIC = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply"}
_ON_INTS = {
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.BitAnd: "bit_and",
    ast.BitOr: "bit_or",
    ast.BitXor: "bit_xor",
}
_COMPARISONS = {
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
_ON_FLOATS = ("exp", "log", "sqrt", "tanh")
_EXTREMES = {"min": "minimum", "max": "maximum"}
FUNCTIONS = ("abs", "float", *_EXTREMES, *_ON_FLOATS)

_ALLOWED = (
    "An expression has numbers, names, + - * / // % & | ^, comparisons, and, or, not, 'a if c else b' and "
    f"the functions {', '.join(FUNCTIONS)}."
)
_TOO_LARGE = (
    f"an expression has at most {MAX_CHARACTERS:,} characters, {MAX_NODES} terms and {MAX_DEPTH} levels. "
    "Work out a part beforehand, and pass it as an argument."
)


@dataclass(frozen=True)
class Node:
    operation: str  # "int", "float" and "name" are leaves, with a value
    type: Type
    operands: tuple["Node", ...] = ()
    value: int | float | str = 0

    @cached_property
    def size(self) -> int:
        return 1 + sum(operand.size for operand in self.operands)

    @cached_property
    def names(self) -> frozenset[str]:
        own = frozenset([str(self.value)] if self.operation == "name" else [])
        return own.union(*(operand.names for operand in self.operands))

    def to_json(self) -> list[object]:
        if not self.operands:
            return [self.operation, self.value]
        return [self.operation, *(operand.to_json() for operand in self.operands)]


def parse(text: str, names: Mapping[str, Type], result: Literal["float", "bool"]) -> Node:
    source = " ".join(text.split())
    if len(source) > MAX_CHARACTERS:
        raise UserError(_TOO_LARGE)
    if "#" in source:  # it would swallow the lines after it
        raise UserError("an expression cannot hold a comment. Move it above the expression.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            syntax = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError):
        raise UserError(f"{quote(source)} is not an expression in Python's syntax. {_ALLOWED}") from None
    except (RecursionError, MemoryError):
        raise UserError(_TOO_LARGE) from None
    checker = _Checker(source, names)
    return checker.truth(syntax) if result == "bool" else _as_float(checker.number(syntax))


def _node(operation: str, type_: Type, *operands: Node) -> Node:
    node = Node(operation, type_, operands)
    if node.size > MAX_NODES:
        raise UserError(_TOO_LARGE)
    return node


def _float(value: float) -> Node:
    return Node("float", "float", value=struct.unpack("f", struct.pack("f", value))[0])


def _as_float(node: Node) -> Node:
    if node.operation == "int":
        return _float(float(node.value))
    return node if node.type == "float" else _node("to_float", "float", node)


def _alike(*nodes: Node) -> Sequence[Node]:
    """An int that meets a float becomes one."""
    return [_as_float(node) for node in nodes] if any(node.type == "float" for node in nodes) else nodes


def _arithmetic(operation: str, *operands: Node) -> Node:
    alike = _alike(*operands)
    return _node(operation, alike[0].type, *alike)


def _joined(operation: str, truths: Sequence[Node]) -> Node:
    return reduce(lambda left, right: _node(operation, "bool", left, right), truths)


class _Checker:
    def __init__(self, source: str, names: Mapping[str, Type]) -> None:
        self._source, self._names, self._depth = source, names, 0

    def number(self, syntax: ast.expr) -> Node:
        node = self._check(syntax)
        if node.type == "bool":
            raise self._fault(syntax, "is true or false, where a number is needed. Write '1 if ... else 0'.")
        return node

    def truth(self, syntax: ast.expr) -> Node:
        node = self._check(syntax)
        if node.type != "bool":
            raise self._fault(syntax, "is a number, where true or false is needed. Compare it, as in '!= 0'.")
        return node

    def _integer(self, syntax: ast.expr) -> Node:
        node = self._check(syntax)
        if node.type != "int":
            advice = "Join conditions with 'and' or 'or'." if node.type == "bool" else "Floats have '/'."
            raise self._fault(syntax, f"is not an int, which // % & | and ^ need. {advice}")
        return node

    def _fault(self, syntax: ast.expr, complaint: str) -> UserError:
        return UserError(f"{quote(ast.get_source_segment(self._source, syntax) or '')} {complaint}")

    def _check(self, syntax: ast.expr) -> Node:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise UserError(_TOO_LARGE)
        node = self._allowed(syntax)
        self._depth -= 1
        return node

    def _allowed(self, syntax: ast.expr) -> Node:
        match syntax:
            case ast.Constant(int() | float() as value) if not isinstance(value, bool):
                return self._constant(syntax, value)
            case ast.Name(name):
                if name not in self._names:
                    raise self._fault(syntax, f"is not a name here. {suggest(name, self._names)}")
                return Node("name", self._names[name], value=name)
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.number(operand)
            case ast.UnaryOp(ast.USub(), operand):
                return _arithmetic("negate", self.number(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return _node("logical_not", "bool", self.truth(operand))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _arithmetic(_ARITHMETIC[type(op)], self.number(left), self.number(right))
            case ast.BinOp(left, op, right) if type(op) in _ON_INTS:
                return _arithmetic(_ON_INTS[type(op)], self._integer(left), self._integer(right))
            case ast.BinOp(left, ast.Div(), right):
                return _arithmetic("divide", _as_float(self.number(left)), self.number(right))
            case ast.BoolOp(op, values):
                operation = "logical_and" if isinstance(op, ast.And) else "logical_or"
                return _joined(operation, [self.truth(value) for value in values])
            case ast.Compare(first, ops, others) if all(type(op) in _COMPARISONS for op in ops):
                pairs = zip(ops, pairwise(map(self.number, [first, *others])), strict=True)
                links = [_node(_COMPARISONS[type(op)], "bool", *_alike(*pair)) for op, pair in pairs]
                return _joined("logical_and", links)
            case ast.IfExp(test, body, orelse):
                condition, first_choice = self.truth(test), self._check(body)
                check = self.truth if first_choice.type == "bool" else self.number
                choices = _alike(first_choice, check(orelse))
                return _node("where", choices[0].type, condition, *choices)
            case ast.Call(ast.Name(name) as function, arguments, []):
                if name not in FUNCTIONS:
                    raise self._fault(function, f"is not a function here. {suggest(name, FUNCTIONS)}")
                return self._call(syntax, name, [self.number(argument) for argument in arguments])
            case ast.Subscript():
                raise self._fault(syntax, "has an index. An array's name alone is the element that applies.")
        raise self._fault(syntax, f"is not allowed. {_ALLOWED}")

    def _constant(self, syntax: ast.expr, value: float) -> Node:
        if value > (MAX_INT if isinstance(value, int) else MAX_FLOAT):
            raise self._fault(syntax, "does not fit 32 bits.")
        return Node("int", "int", value=value) if isinstance(value, int) else _float(value)

    def _call(self, syntax: ast.expr, name: str, operands: list[Node]) -> Node:
        if name in _EXTREMES:
            if len(operands) < 2:
                raise self._fault(syntax, "needs two or more arguments.")
            return reduce(lambda left, right: _arithmetic(_EXTREMES[name], left, right), operands)
        if len(operands) != 1:
            raise self._fault(syntax, "needs one argument.")
        if name == "abs":
            return _arithmetic("absolute", operands[0])
        return _as_float(operands[0]) if name == "float" else _arithmetic(name, _as_float(operands[0]))
