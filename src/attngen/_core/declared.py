"""The checks that follow from an operation's declaration. The generator writes the same for the library."""

import ctypes
import math
from collections.abc import Callable, Collection, Mapping
from numbers import Integral
from numbers import Real as RealNumber
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.overlap import is_same_view, require_apart, require_writable
from attngen_families.dtypes import Like, either
from attngen_families.operation import Operation, Parameter
from attngen_families.parameters import Flag, In, Int, Number, Out, Real, Rule
from attngen_families.shapes import Axis, Shape

_Call = TypeVar("_Call", bound=Operation)


def checked(operation: type[_Call], arguments: Mapping[str, Any]) -> _Call:
    """A call that has passed, with its named sizes. Undeclared names are left out, so `locals()` will do."""
    parameters = operation.parameters()
    call = operation(**{name: value for name, value in arguments.items() if name in parameters})
    check_declared(call)
    return call


def check_declared(call: Operation, unallocated: Collection[str] = ()) -> None:
    """`unallocated` names required results that may still be None."""
    operation, parameters = type(call), call.parameters()
    for parameter in parameters.values():
        if not parameter.is_list and not isinstance(parameter.kind, In):
            _check_scalar(parameter, getattr(call, parameter.name))
    tensors = {
        parameter.name: require_tensor(_label(parameter, call), value)
        for parameter in operation.checked_tensors()
        if (value := getattr(call, parameter.name)) is not None
        or (parameter.required and parameter.name not in unallocated)
    }
    require_one_device([(_label(parameters[name], call), tensor) for name, tensor in tensors.items()])
    for rule in operation.rules:
        _check_rule(rule, call)
    sizes: dict[str, int] = {}
    for name, tensor in tensors.items():
        _check_dtype(parameters[name], tensor, call)
        _check_shape(parameters[name], tensor, call, sizes)
    for name in tensors:
        _check_own_memory(parameters[name], tensors, call)
    call.size = SimpleNamespace(**sizes)


def require_one_device(tensors: list[tuple[str, Tensor]]) -> None:
    (first_name, first), *others = tensors
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} must be on {first.device} like {first_name}, got {tensor.device}")


def _check_scalar(parameter: Parameter, value: Any) -> None:
    kind, label = parameter.kind, parameter.label
    if isinstance(kind, Flag) and not isinstance(value, (Integral, torch.SymBool)):
        raise TypeError(f"{label} must be a bool, got {type(value).__name__}")
    if value is None or not isinstance(kind, Number):
        return
    needed, types = ("an int", (Integral, torch.SymInt)) if isinstance(kind, Int) else ("a float", RealNumber)
    if isinstance(value, bool) or not isinstance(value, types):
        raise TypeError(f"{label} must be {needed}, got {type(value).__name__}")
    as_in_c: Callable[[Any], float] = _float32 if isinstance(kind, Real) else int
    if value and not as_in_c(value):
        raise ValueError(f"{label} must fit float32, got a value that rounds to 0")
    if kind.least is None:
        return
    most = math.inf if kind.most is None else as_in_c(kind.most)
    if not as_in_c(kind.least) <= as_in_c(value) <= most or as_in_c(value) == math.inf:
        raise ValueError(f"{label} must be {kind.demand}, got {value}")


def _float32(value: Any) -> float:
    return ctypes.c_float(value).value


def _is_given(call: Operation, name: str) -> bool:
    value, kind = getattr(call, name), call.parameters()[name].kind
    if isinstance(kind, In) or (isinstance(kind, Int) and kind.tells_none):
        return value is not None
    return bool(value)


def _label(parameter: Parameter, call: Operation) -> str:
    return next(label for given, label in parameter.labels.items() if not given or _is_given(call, given))


def _check_rule(rule: Rule, call: Operation) -> None:
    if _is_given(call, rule.name) and any(_is_given(call, other) for other in rule.others) != rule.needs:
        label, *others = (call.parameters()[name].label for name in (rule.name, *rule.others))
        raise ValueError(rule.message(label, others))


def _check_dtype(parameter: Parameter, tensor: Tensor, call: Operation) -> None:
    assert isinstance(parameter.kind, In)
    allowed: dict[torch.dtype, str] = {}
    for dtype in parameter.kind.dtypes:
        if not isinstance(dtype, Like):
            allowed |= {getattr(torch, name): name for name in dtype.in_torch}
        elif (other := getattr(call, dtype.name)) is not None:
            like = _label(call.parameters()[dtype.name], call)
            allowed.setdefault(other.dtype, f"{_name_of(other.dtype)} like {like}")
    if parameter.kind.dtypes and tensor.dtype not in allowed:
        wanted = either(list(allowed.values()))
        raise ValueError(f"{_label(parameter, call)} must be {wanted}, got {_name_of(tensor.dtype)}")


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _check_shape(parameter: Parameter, tensor: Tensor, call: Operation, sizes: dict[str, int]) -> None:
    case = next((case for case in parameter.cases if not case.given or _is_given(call, case.given)), None)
    if case is None:
        return
    if shape := next((shape for shape in case.shapes if _fits(tensor, shape, sizes)), None):
        for axis, size in zip(shape.axes or (), tensor.shape, strict=False):
            if isinstance(axis.size, str) and not (axis.or_one and size == 1):
                sizes[axis.size] = size - axis.plus
        return
    wanted = " or ".join(_described(shape, sizes) for shape in case.shapes)
    ranks = {len(shape.axes) for shape in case.shapes if shape.axes is not None}
    hint = "" if tensor.ndim in ranks else case.hint
    raise ValueError(f"{_label(parameter, call)} must have {wanted}{hint}, got {list(tensor.shape)}")


def _needed(axis: Axis, sizes: Mapping[str, int]) -> int | None:
    if isinstance(axis.size, str):
        return sizes[axis.size] + axis.plus if axis.size in sizes else None
    return axis.size


def _fits(tensor: Tensor, shape: Shape, sizes: Mapping[str, int]) -> bool:
    if shape.axes is None:
        return tensor.numel() == 1
    return tensor.ndim == len(shape.axes) and all(
        size >= axis.plus
        if (needed := _needed(axis, sizes)) is None
        else size == needed or (axis.or_one and size == 1)
        for axis, size in zip(shape.axes, tensor.shape, strict=True)
    )


def _described(shape: Shape, sizes: Mapping[str, int]) -> str:
    if shape.axes is None:
        return shape.text
    known = ", ".join("any" if (size := _needed(axis, sizes)) is None else str(size) for axis in shape.axes)
    return f"shape {shape.text}" + f" = [{known}]" * any(axis.size in sizes for axis in shape.axes)


def _check_own_memory(parameter: Parameter, tensors: Mapping[str, Tensor], call: Operation) -> None:
    kind, written = parameter.kind, tensors[parameter.name]
    if not isinstance(kind, Out) or not parameter.is_written or kind.unless in tensors:
        return
    others = {
        _label(call.parameters()[name], call): tensor
        for name, tensor in tensors.items()
        if name not in (parameter.name, *kind.may_overlap)
        and not (name in kind.may_be and is_same_view(written, tensor))
    }
    require_writable(_label(parameter, call), written)
    require_apart(_label(parameter, call), written, **others)
