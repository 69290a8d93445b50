"""Lets a compiled graph write into caches that are views, with no copy.

Told of such writes directly, Inductor copies all but one of the tensors that share a storage, and some
releases misplace a view of an input that starts inside its storage. So a graph gets the write as an operator
that seems only to read, between fences that each claim to change one whole tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor

_LIBRARY = torch.library.Library("attngen", "FRAGMENT")  # type: ignore[no-untyped-call]


@torch.library.custom_op("attngen::_fence", mutates_args=("tensor",))
def _fence(tensor: Tensor, after: Tensor | None) -> None:
    """Does nothing, which no use of `tensor` can be moved across."""


def define(
    name: str,
    parameters: str,
    read_only_parameters: str,
    execute: Callable[..., None],
    written: Callable[..., list[Tensor]],
) -> Callable[..., None]:
    """An operator that runs `execute`, which changes the tensors that `written` picks from its arguments."""

    def write(wholes: list[Tensor], *values: Any) -> Tensor:
        if not _storages(written(*values)) <= _storages(wholes):
            raise RuntimeError(
                f"The compiler gave {name} a copy of a view, in which a write would be lost. "
                "Pass that tensor into the compiled function, or make it contiguous."
            )
        execute(*values)
        return receipt(wholes)

    def receipt(wholes: list[Tensor], *_: Any) -> Tensor:
        return wholes[0].new_empty(1, dtype=torch.int32)

    unseen_write = torch.library.custom_op(
        f"attngen::_{name}_unseen",
        write,
        mutates_args=(),
        schema=f"(Tensor[] wholes, {read_only_parameters}) -> Tensor",
    )
    unseen_write.register_fake(receipt)

    def write_between_fences(*values: Any) -> None:
        wholes = list({id(whole): whole for whole in map(_whole, written(*values))}.values())
        for whole in wholes:
            _fence(whole, None)
        done = unseen_write(wholes, *values)
        for whole in wholes:
            _fence(whole, done)

    _LIBRARY.define(f"_{name}_fenced({parameters}) -> ()")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(f"_{name}_fenced", write_between_fences, "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
    operator: Callable[..., None] = getattr(torch.ops.attngen, f"_{name}_fenced").default
    return operator


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


def _whole(tensor: Tensor) -> Tensor:
    """The input or the intermediate result of the graph that `tensor` is a view of."""
    base = get_base(tensor) if isinstance(tensor, FunctionalTensor) else None  # type: ignore[no-untyped-call]
    return tensor if base is None else base
