"""Puts attention into autograd's graph: as a Function in eager mode, and as two operators when traced."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attngen._core.arguments import Arguments, Signature
from attngen._families.attention.backward import OPTIONS, gradients_of
from attngen._families.attention.reference.backward import DIFFERENTIABLE, MOST_CHANNELS
from attngen_families.attention.attention import Attention

# Runs the forward operation on the arguments, with a workspace and a back end.
Forward = Callable[[Arguments, Tensor | None, str | None], None]

_SIGNATURE = Signature(Attention)
_FORWARD_ONLY = ("max_seqlen_q", "layout", "packed_kv_heads", "clears_unused_out", "clears_unused_softmax")
_KNOWN = OPTIONS.union(_FORWARD_ONLY)
_LISTS = "str names, Tensor[] reads, SymInt[] ints, float[] floats, str? backend"


def obstacle(arguments: Arguments) -> str:
    """What a call has that leaves it without a gradient, if anything, as in "with page_table"."""
    q = arguments["q"]
    if q.element_size() == 1:
        return "with 8-bit queries"
    for name in ("page_table", "variant_name", *arguments):
        value = arguments.get(name)
        if name not in _KNOWN and (isinstance(value, Tensor) or value):
            return "with stats" if name == "stats" else f"with {_SIGNATURE.labels[name]}"
    if q.element_size() == 2 and max(q.shape[-1], arguments["out"].shape[-1]) > MOST_CHANNELS:
        return f"above head size {MOST_CHANNELS}"
    return ""


class Differentiable:
    """The forward operation, for calls in which `obstacle` finds nothing."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        schema = f"({_LISTS}, SymInt[] shape) -> (Tensor, Tensor)"
        traced = torch.library.custom_op(
            "attngen::attention", self._from_lists, mutates_args=(), schema=schema
        )
        traced.register_fake(lambda names, reads, ints, floats, backend, shape: _new_results(reads[0], shape))
        traced.register_autograd(_traced_backward, setup_context=_keep_for_traced_backward)

    def __call__(
        self, arguments: Arguments, workspace: Tensor | None, backend: str | None
    ) -> tuple[Tensor, Tensor]:
        """Gives a new output and LSE, in place of any among the arguments."""
        shape = arguments["out"].shape
        inputs = {name: x for name, x in arguments.items() if name not in ("out", "lse")}
        results: tuple[Tensor, Tensor]
        if torch.compiler.is_compiling() or type(inputs["q"]) not in (Tensor, torch.nn.Parameter):
            names, reads, _, ints, floats, _ = _SIGNATURE.sorted_by_type(inputs)
            results = torch.ops.attngen.attention.default(names, reads, ints, floats, backend, shape)
        else:
            results = _Eager.apply(self, shape, workspace, backend, tuple(inputs), *inputs.values())  # type: ignore[no-untyped-call]
        return results

    def run(
        self, inputs: Arguments, shape: Sequence[int], workspace: Tensor | None, backend: str | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = _new_results(inputs["q"], shape)
        self._forward(inputs | {"out": out, "lse": lse}, workspace, backend)
        return out, lse

    def _from_lists(self, names: str, *rest: Any) -> tuple[Tensor, Tensor]:
        *lists, backend, shape = rest
        return self.run(_SIGNATURE.by_name(names, lists), shape, None, backend)


def _new_results(q: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return q.new_empty(shape), q.new_empty(shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))


def _wanted(names: Sequence[str], needs: Sequence[bool]) -> list[str]:
    """One kernel makes the gradients of Q, K and V, so all three are."""
    needed = zip(names, needs, strict=False)
    return [
        name
        for name, is_needed in needed
        if name in DIFFERENTIABLE[:3] or (is_needed and name in DIFFERENTIABLE)
    ]


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        operation: Differentiable,
        shape: Sequence[int],
        workspace: Tensor | None,
        backend: str | None,
        names: tuple[str, ...],
        *values: Any,
    ) -> tuple[Tensor, Tensor]:
        inputs = dict(zip(names, values, strict=True))
        out, lse = operation.run(inputs, shape, workspace, backend)
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)} | {"out": out, "lse": lse}
        ctx.save_for_backward(*tensors.values())
        ctx.set_materialize_grads(False)
        ctx.names, ctx.saved_names, ctx.backend = names, tuple(tensors), backend
        ctx.scalars = {name: x for name, x in inputs.items() if name not in tensors}
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        arguments = ctx.scalars | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        arguments["grad_out"] = torch.zeros_like(arguments["out"]) if grad_out is None else grad_out
        arguments["grad_lse"] = grad_lse
        settings = len(ctx.needs_input_grad) - len(ctx.names)
        gradients = gradients_of(arguments, _wanted(ctx.names, ctx.needs_input_grad[settings:]), ctx.backend)
        return *[None] * settings, *map(gradients.get, ctx.names)


def _keep_for_traced_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.names, reads, ctx.ints, ctx.floats, ctx.backend, _ = inputs
    ctx.wanted = _wanted(ctx.names.split(), [x.requires_grad for x in reads])
    ctx.save_for_backward(*reads, *output)
    ctx.set_materialize_grads(False)


def _traced_backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    *reads, out, lse = ctx.saved_tensors
    lists = ctx.names, reads, ctx.ints, ctx.floats, ctx.backend
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    found = torch.ops.attngen.attention_backward(*lists, " ".join(ctx.wanted), out, lse, grad_out, grad_lse)
    gradients = dict(zip(ctx.wanted, found, strict=True))
    of_reads = [gradients.get(name) for name in ctx.names.split()[: len(reads)]]
    # torch takes an empty list for one of tensors.
    return None, of_reads, None if ctx.ints else [], None if ctx.floats else [], None, None


def _gradients_from_lists(names: str, *rest: Any) -> list[Tensor]:
    *lists, backend, wanted, out, lse, grad_out, grad_lse = rest
    results = {"out": out, "lse": lse, "grad_out": grad_out, "grad_lse": grad_lse}
    return list(gradients_of(_SIGNATURE.by_name(names, lists) | results, wanted.split(), backend).values())


def _new_gradients(names: str, reads: list[Tensor], *rest: Any) -> list[Tensor]:
    tensors = dict(zip(names.split(), reads, strict=False))
    return [tensors[name].new_empty(tensors[name].shape) for name in rest[3].split()]


torch.library.custom_op(
    "attngen::attention_backward",
    _gradients_from_lists,
    mutates_args=(),
    schema=f"({_LISTS}, str wanted, Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse) -> Tensor[]",
).register_fake(_new_gradients)
