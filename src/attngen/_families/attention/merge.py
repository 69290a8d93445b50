"""Joins attention results over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import REAL, tensor_list
from attngen._core.gradients import in_aligned_rows
from attngen._core.operation import Operator
from attngen._families.attention.reference import merge as reference
from attngen._families.attention.reference.merge import stack_parts
from attngen_families.attention.merge import Merge
from attngen_families.attention.merge_backward import MergeBackward

MOST_TENSORS = 16  # that the library takes apart


def merge(
    outs: Tensor | Sequence[Tensor],
    softmaxes: Tensor | Sequence[Tensor],
    *,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins the results of the same queries over disjoint sets of keys into the result over all of them.

    A part that saw no key (an infinite LSE, a maximum of -inf or a sum of 0) is left out, whatever its output
    holds. A NaN in a part's LSE or stats makes the row NaN. Give sinks to only one of the parts.

    Both results have gradients, if the parts come with LSEs and neither `out` nor `softmax_out` is given.

    Args:
        outs: Each part's output: float16, bfloat16 or float32 `[batch, tokens, heads, dim]` or
            `[tokens, heads, dim]`. A sequence of tensors, or one tensor that stacks them on a first axis.
            Their dtypes may differ, as when a running result is kept in float32.
        softmaxes: Likewise, each part's float32 LSE `[..., heads]` (natural log) or stats `[..., heads, 2]`.
        out: Where to write the output, in any of those dtypes; by default in the first part's. It may be one
            of the parts, and must otherwise overlap none.
        softmax_out: Where to write the merged LSE or stats. Likewise.

    Returns:
        The merged output, and its LSE or stats.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        BadValueError: An earlier call met a bad value on the device.
        NoKernelError: The library has no kernel for the call.
    """
    out_list, softmax_list = tensor_list("outs", outs), tensor_list("softmaxes", softmaxes)
    stacked = isinstance(outs, Tensor) or isinstance(softmaxes, Tensor) or len(out_list) > MOST_TENSORS
    dtype = out_list[0].dtype
    if stacked:
        out_list, softmax_list = [stack_parts("outs", outs, REAL)], [stack_parts("softmaxes", softmaxes)]
    elif len(softmax_list) != len(out_list):
        raise ValueError(f"softmaxes must have {len(out_list)} parts like outs, got {len(softmax_list)}")
    has_lse = softmax_list[0].ndim < out_list[0].ndim
    is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in (*out_list, *softmax_list))
    if is_tracked and has_lse and out is None and softmax_out is None:
        results: tuple[Tensor, Tensor] = _Differentiable.apply(stacked, dtype, *out_list, *softmax_list)  # type: ignore[no-untyped-call]
        return results
    return _merge(out_list, softmax_list, stacked, dtype, out, softmax_out)


def _merge(
    out_list: list[Tensor],
    softmax_list: list[Tensor],
    stacked: bool,
    dtype: torch.dtype,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if out is None:
        out = _like_one_part(out_list[0], stacked, dtype)
    if softmax_out is None:
        softmax_out = _like_one_part(softmax_list[0], stacked, softmax_list[0].dtype)
    _MERGE.run(
        {
            "outs": out_list,
            "softmaxes": softmax_list,
            "stacked": stacked,
            "out": out,
            "softmax_out": softmax_out,
        }
    )
    return out, softmax_out


def merge_backward(
    outs: list[Tensor],
    lses: list[Tensor],
    grad_outs: list[Tensor],
    grad_lses: list[Tensor],
    grad_out: Tensor,
    grad_lse: Tensor | None,
    stacked: bool,
) -> None:
    """Writes `grad_outs` and `grad_lses`. If `stacked`, each tensor of a list holds several parts."""
    lists = {"outs": outs, "lses": lses, "grad_outs": grad_outs, "grad_lses": grad_lses}
    _MERGE_BACKWARD.run(lists | {"stacked": stacked, "grad_out": grad_out, "grad_lse": grad_lse})


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacked: bool, dtype: torch.dtype, *parts: Tensor) -> tuple[Tensor, Tensor]:
        count = len(parts) // 2
        ctx.stacked = stacked
        ctx.save_for_backward(*parts)
        return _merge([*parts[:count]], [*parts[count:]], stacked, dtype)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        parts, count = ctx.saved_tensors, len(ctx.saved_tensors) // 2
        outs, lses = [*parts[:count]], [*parts[count:]]
        grad_outs, grad_lses = [x.new_empty(x.shape) for x in outs], [x.new_empty(x.shape) for x in lses]
        merge_backward(outs, lses, grad_outs, grad_lses, in_aligned_rows(grad_out), grad_lse, ctx.stacked)
        return None, None, *grad_outs, *grad_lses


def _like_one_part(tensor: Tensor, stacked: bool, dtype: torch.dtype) -> Tensor:
    return tensor.new_empty(tensor.shape[1:] if stacked else tensor.shape, dtype=dtype)


def _on_cpu(
    outs: list[Tensor], softmaxes: list[Tensor], stacked: bool, out: Tensor, softmax_out: Tensor
) -> None:
    parts = (outs[0], softmaxes[0]) if stacked else (outs, softmaxes)
    reference.merge(*parts, out=out, softmax_out=softmax_out)


_MERGE = Operator(Merge, _on_cpu, forward_only=lambda _: "in a merge with stats, out or softmax_out")
_MERGE_BACKWARD = Operator(MergeBackward, reference.backward, forward_only=lambda _: "in a second derivative")
