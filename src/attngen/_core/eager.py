"""Sets up the binding's quick way to launch an operation, templates/binding/eager.cpp."""

import ctypes
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core import library
from attngen._core.arguments import Arguments, Signature

# Takes the arguments, the workspace, the back end's number and the names of new results. It declines, with
# False and nothing done, a call with a gradient to track, a list, a text, or any unusual value.
Launcher = Callable[[Arguments, Tensor | None, int, Collection[str]], bool]


class _View(NamedTuple):
    name: str
    number: int  # as in the binding
    take: Callable[[Tensor], Tensor]


# A tensor that is given under one of these keys stands for that view of it. torch takes nearly as long to
# make a view as to allocate, and the binding needs none.
_VIEWS = {
    "lse.mT": _View("lse", 1, lambda tensor: tensor.mT),
    "indices.squeeze(-2)": _View("indices", 2, lambda tensor: tensor.squeeze(-2)),
}


class _Slot(NamedTuple):
    number: int
    view: int
    written_name: str | None
    unless: str | None  # the argument that would be written in its place


class _Setup(NamedTuple):
    entry: int | None
    slots: dict[str, _Slot]
    tensor_type: type
    exchange: int
    grad_enabled: Callable[[], bool]
    any_requires_grad: Callable[..., bool]
    mark_written: Callable[[tuple[Tensor, ...]], None]
    raise_failure: Callable[[], None]


def launcher(signature: Signature) -> Launcher:
    binding, unless = library.load().symbols, signature.unless
    slots = {
        name: _Slot(number, 0, name if name in unless else None, unless.get(name))
        for name, number in signature.numbers.items()
        if name not in signature.lists
    }
    slots |= {key: slots[v.name]._replace(view=v.number) for key, v in _VIEWS.items() if v.name in slots}
    setup = _Setup(
        ctypes.cast(binding[f"__tvm_ffi_{signature.function}"], ctypes.c_void_p).value,
        slots,
        Tensor,
        _exchange_address(),
        torch.is_grad_enabled,
        torch._C._any_requires_grad,
        torch._C._increment_version,
        library.function("raise_failure"),
    )
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("attngen_private_launcher", binding))
    created: Launcher = create(setup)
    return created


def with_views_taken(given: Arguments) -> Arguments:
    """The same call under the declared names alone."""
    for key, view in _VIEWS.items():
        if key in given:
            given = dict(given)
            given[view.name] = view.take(given.pop(key))
    return given


def _exchange_address() -> int:
    """Of torch's table of DLPack functions."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return int(pointer_of(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api"))
