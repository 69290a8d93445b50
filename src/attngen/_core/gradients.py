"""What backward passes share. Results without a gradient stay in the graph, so that such a pass fails."""

from typing import Any, NoReturn

import torch
from torch import Tensor

ELSEWHERE = "outside attention and merge"
_ROW_ELEMENTS = 8  # of 16 bits, to which the kernels need rows aligned
_MESSAGE = "attngen is forward-only {}, and computes no gradients: detach its result, or use torch.no_grad()"


def in_aligned_rows(gradient: Tensor) -> Tensor:
    """Autograd may hand over any view, such as the one element that a sum's gradient is."""
    if not torch.compiler.is_compiling():  # a traced backward pass cannot know its strides
        *strides, last = gradient.stride()
        if last == 1 and not any(step % _ROW_ELEMENTS for step in (*strides, gradient.storage_offset())):
            return gradient
    return gradient.clone(memory_format=torch.contiguous_format)


def forbid_backward(result: Tensor, inputs: list[Tensor], where: str = ELSEWHERE) -> None:
    """Makes `result`, in place, depend on `inputs` through a step that has no backward."""
    if not result.is_floating_point():
        return
    if torch.compiler.is_compiling():
        result.copy_(_traced_result(result.detach(), inputs, where))
    else:
        _ForwardOnly.apply(result, where, *(tensor for tensor in inputs if tensor is not result))  # type: ignore[no-untyped-call]


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, where: str, *inputs: Tensor) -> Tensor:
        ctx.where = where
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError(_MESSAGE.format(ctx.where))


# The compiler traces the backward pass ahead of time, so there the refusal is an operator of that graph.
@torch.library.custom_op("attngen::_forward_only", mutates_args=())
def _traced_result(result: Tensor, inputs: list[Tensor], where: str) -> Tensor:
    return result.clone()


@torch.library.custom_op("attngen::_refuse_backward", mutates_args=())
def _traced_refusal(gradient: Tensor, where: str) -> Tensor:
    raise RuntimeError(_MESSAGE.format(where))


def _remember_inputs(ctx: Any, inputs: tuple[Tensor, list[Tensor], str], output: Tensor) -> None:
    ctx.where = inputs[2]
    ctx.inputs = [(tensor.shape, tensor.dtype) for tensor in inputs[1]]


def _traced_backward(ctx: Any, gradient: Tensor) -> tuple[None, list[Tensor], None]:
    refusal = _traced_refusal(gradient, ctx.where)
    return None, [refusal.to(dtype).expand(shape) for shape, dtype in ctx.inputs], None


_traced_result.register_fake(lambda result, inputs, where: torch.empty_like(result))
_traced_result.register_autograd(_traced_backward, setup_context=_remember_inputs)
_traced_refusal.register_fake(lambda gradient, where: gradient.new_empty(()))
