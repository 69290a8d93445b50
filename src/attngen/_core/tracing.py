"""The torch operator through which every operation enters a traced graph.

It takes an operation's arguments sorted by type, so that neither its schema nor the time to import attngen
grows with their number.

Told directly of writes into caches that are views, Inductor copies all but one of the tensors that share a
storage, and some releases misplace a view of an input that starts inside its storage. So a graph gets such a
write as an operator that seems only to read, between fences that each claim to change one whole tensor.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor

from attngen._core.arguments import Arguments, Signature

Execute = Callable[[Arguments, Tensor | None, int], None]

# `names` has a word for each item of the lists, in their order.
_SCHEMA = (
    "str operation, str names, Tensor[] reads, Tensor(a!)[] writes, SymInt[] ints, float[] floats, "
    "str[] texts, Tensor(b!)? workspace, int backend"
)
_registered: dict[str, tuple[Signature, Execute]] = {}


def register(signature: Signature, execute: Execute) -> None:
    _registered[signature.function] = signature, execute


def add_to_graph(signature: Signature, given: Arguments, workspace: Tensor | None, backend: int) -> None:
    operator = torch.ops.attngen.write_caches if signature.writes_caches else torch.ops.attngen.run
    operator.default(signature.function, *signature.sorted_by_type(given), workspace, backend)


def _run(operation: str, names: str, *rest: Any) -> None:
    *lists, workspace, backend = rest
    signature, execute = _registered[operation]
    execute(signature.by_name(names, lists), workspace, backend)


def _pin_written_offsets(
    operation: str, names: str, reads: list[Tensor], writes: list[Tensor], *_: Any
) -> None:
    """Specialises a traced graph on the sizes that decide where a written view starts.

    Inductor takes a symbolic offset of such a view as 0, which would write `out[1]` over `out[0]`.
    """
    for tensor in writes:
        if isinstance(offset := tensor.storage_offset(), torch.SymInt):
            for size in offset.node.expr.free_symbols:
                offset.node.shape_env.evaluate_expr(size)


def _write_between_fences(
    operation: str, names: str, reads: list[Tensor], writes: list[Tensor], *rest: Any
) -> None:
    wholes = list({id(whole): whole for whole in map(_whole, writes)}.values())
    for whole in wholes:
        torch.ops.attngen.fence(whole, None)
    done = torch.ops.attngen.write_unseen(wholes, operation, names, reads, writes, *rest)
    for whole in wholes:
        torch.ops.attngen.fence(whole, done)


def _write_unseen(
    wholes: list[Tensor], operation: str, names: str, reads: list[Tensor], writes: list[Tensor], *rest: Any
) -> Tensor:
    if not _storages(writes) <= _storages(wholes):
        raise RuntimeError(
            f"The compiler gave {operation} a copy of a view, in which a write would be lost. "
            "Pass that tensor into the compiled function, or make it contiguous."
        )
    _run(operation, names, reads, writes, *rest)
    return _receipt(wholes)


def _receipt(wholes: list[Tensor], *_: Any) -> Tensor:
    return wholes[0].new_empty(1, dtype=torch.int32)


def _storages(tensors: list[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


def _whole(tensor: Tensor) -> Tensor:
    """The input or the intermediate result of the graph that `tensor` is a view of."""
    base = get_base(tensor) if isinstance(tensor, FunctionalTensor) else None  # type: ignore[no-untyped-call]
    return tensor if base is None else base


@torch.library.custom_op("attngen::fence", mutates_args=("tensor",))
def _fence(tensor: Tensor, after: Tensor | None) -> None:
    """Does nothing, which no use of `tensor` can be moved across."""


_RUN = torch.library.custom_op(
    "attngen::run", _run, mutates_args=("writes", "workspace"), schema=f"({_SCHEMA}) -> ()"
)
_RUN.register_fake(_pin_written_offsets)

_UNSEEN_SCHEMA = f"(Tensor[] wholes, {_SCHEMA.replace('(a!)', '').replace('(b!)', '')}) -> Tensor"
_UNSEEN = torch.library.custom_op(
    "attngen::write_unseen", _write_unseen, mutates_args=(), schema=_UNSEEN_SCHEMA
)
_UNSEEN.register_fake(_receipt)

torch.library.define("attngen::write_caches", f"({_SCHEMA}) -> ()")
torch.library.impl("attngen::write_caches", "CompositeImplicitAutograd", _write_between_fences)
