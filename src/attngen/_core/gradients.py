"""attngen is forward-only: results stay in the autograd graph, so that a backward pass through them fails."""

from typing import Any, NoReturn

import torch
from torch import Tensor

_MESSAGE = "attngen is forward-only, and computes no gradients: detach its result, or use torch.no_grad()"


def forbid_backward(result: Tensor, inputs: list[Tensor]) -> None:
    """Makes `result`, in place, depend on `inputs` through a step that has no backward."""
    if not result.is_floating_point():
        return
    if torch.compiler.is_compiling():
        result.copy_(_traced_result(result.detach(), inputs))
    else:
        _ForwardOnly.apply(result, *(tensor for tensor in inputs if tensor is not result))  # type: ignore[no-untyped-call]


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(_MESSAGE)


# The compiler traces the backward pass ahead of time, so there the refusal is an operator of that graph.
@torch.library.custom_op("attngen::_forward_only", mutates_args=())
def _traced_result(result: Tensor, inputs: list[Tensor]) -> Tensor:
    return result.clone()


@torch.library.custom_op("attngen::_refuse_backward", mutates_args=())
def _traced_refusal(gradient: Tensor) -> Tensor:
    raise RuntimeError(_MESSAGE)


def _remember_inputs(ctx: Any, inputs: tuple[Tensor, list[Tensor]], output: Tensor) -> None:
    ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs[1]]


def _traced_backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor]]:
    refusal = _traced_refusal(gradient)
    return None, [refusal.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


_traced_result.register_fake(lambda result, inputs: torch.empty_like(result))
_traced_result.register_autograd(_traced_backward, setup_context=_remember_inputs)
_traced_refusal.register_fake(lambda gradient: gradient.new_empty(()))
