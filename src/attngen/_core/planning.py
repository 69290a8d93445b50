"""Asks the library what a call would do, by making the call on tensors that have no memory."""

import json
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core import library

_ALIGNMENT = 256  # no check looks at higher bits of an address
_REMEMBERED_FORMS = 256
_passed: set[Hashable] = set()


class Plan(NamedTuple):
    workspace_bytes: int
    kernels: list[str]
    note: str = ""


class Explanation(list[str]):
    """Kernel names. `notes` says why a preferred kernel is not among them."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        super().__init__(kernel for plan in plans for kernel in plan.kernels)
        self.notes = [plan.note for plan in plans if plan.note]

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.notes])


@dataclass
class Planner:
    """Collects the plans of the operations that are called while it is active."""

    sm: int
    device: int | None = None
    plans: list[Plan] = field(default_factory=list)
    carved_bytes: int = 0  # of the workspace, for temporaries that lie before what the launches get

    def add(self, name: str, arguments: Sequence[object], backend: int) -> None:
        if not self.sm and self.device is None:
            raise ValueError("sm is needed, such as sm=90, when no tensor is on a GPU")
        self.plans.append(plan(name, arguments, backend, self.sm, self.device or 0))

    def without_memory(self, value: Any) -> Any:
        """Puts a meta tensor of the same shape, strides and alignment in the place of each tensor."""
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return type(value)(*map(self.without_memory, value))
        if type(value) in (list, tuple):
            return type(value)(self.without_memory(item) for item in value)
        if not isinstance(value, Tensor):
            return value
        if value.is_cuda and self.device is None:
            self.device = value.get_device()
        offset = _address(value) % _ALIGNMENT // value.element_size()
        reach = sum(size * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        memory = torch.empty(offset + reach + 1, dtype=value.dtype, device="meta")
        return memory.as_strided(value.shape, value.stride(), offset)


_planner: ContextVar[Planner | None] = ContextVar("planner", default=None)


def active_planner() -> Planner | None:
    return _planner.get()


def explain(
    operation: Callable[..., object], *args: Any, sm: int | None = None, **options: Any
) -> Explanation:
    """Names the kernels that `operation(*args, **options)` would launch, in order. Nothing runs.

    The call is checked as if it ran, and raises the same errors, `NoKernelError` among them.

    Args:
        operation: An operation of attngen, such as `attngen.attention`.
        *args: Its arguments. Tensors may be on the CPU or the meta device if `sm` is given.
        sm: Answer for a card of this SM, such as 90, rather than for the tensors' GPU.
        **options: Its options.

    Returns:
        A list of kernel names as in the manifest. Its `notes` say why a preferred kernel is held back.
    """
    return Explanation(_planned(operation, args, options, sm).plans)


def workspace_size(
    operation: Callable[..., object], *args: Any, sm: int | None = None, **options: Any
) -> int:
    """Gives the bytes of workspace that `operation(*args, **options)` needs. Nothing runs.

    The arguments are those of `explain`. The size follows from shapes and options, never from values on the
    device. With `sm`, it is the size for the largest card of that SM.
    """
    planner = _planned(operation, args, options, sm)
    return planner.carved_bytes + max(plan.workspace_bytes for plan in planner.plans)


def require_plan(operation: Callable[..., object], *args: Any, **options: Any) -> None:
    """Raises what `explain` would. That is slow, so calls that have passed are remembered by their form."""
    form = operation, *map(_form, args), *options, *map(_form, options.values())
    if form not in _passed:
        _planned(operation, args, options, None)
        if len(_passed) >= _REMEMBERED_FORMS:
            _passed.clear()
        _passed.add(form)


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device, _address(value) % _ALIGNMENT
    return repr(value)


def plan(name: str, arguments: Sequence[object], backend: int, sm: int, device: int) -> Plan:
    described = [
        library.describe(_address(value), value) if isinstance(value, Tensor) else value
        for value in arguments
    ]
    return Plan(**json.loads(library.function(f"{name}_plan")(*described, sm, device, backend)))


def _planned(
    operation: Callable[..., object], args: Sequence[Any], options: dict[str, Any], sm: int | None
) -> Planner:
    if not callable(operation):
        raise TypeError(f"operation must be a function such as attngen.attention, got {operation!r}")
    if sm is not None and (type(sm) is not int or sm <= 0):
        raise ValueError(f"sm must be a number such as 90, got {sm!r}")
    planner = Planner(sm or 0)
    args = planner.without_memory(args)
    options = {name: planner.without_memory(value) for name, value in options.items()}
    token = _planner.set(planner)
    try:
        operation(*args, **options)
    finally:
        _planner.reset(token)
    if not planner.plans:
        raise TypeError(f"operation must be a function such as attngen.attention, got {operation!r}")
    return planner


def _address(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size() if tensor.is_meta else tensor.data_ptr()
