"""Joins attention results over disjoint sets of keys."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import REAL, expect, expect_device, tensor_list
from attngen._core.declared import checked
from attngen._core.overlap import is_same_view, overlap, require_apart, require_writable
from attngen_families.attention.merge_backward import MergeBackward

_SOFTMAX = (torch.float32, torch.float64)


def merge(
    outs: Tensor | Sequence[Tensor],
    softmaxes: Tensor | Sequence[Tensor],
    *,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`attngen.merge` in plain PyTorch. It computes in the dtype of `softmaxes`: float32 or float64."""
    values, softmax = stack_parts("outs", outs, REAL), stack_parts("softmaxes", softmaxes)
    _check(values, softmax, out, softmax_out)
    _check_apart(outs, softmaxes, out, softmax_out)
    has_stats = softmax.ndim == values.ndim
    maxima, sums = softmax.unbind(-1) if has_stats else (softmax, torch.ones_like(softmax))

    spoilt = maxima.isnan() | ~sums.isfinite() | (sums < 0)
    empty = ~spoilt & ((maxima.isneginf() if has_stats else maxima.isinf()) | (sums == 0))
    maxima = maxima.masked_fill(empty, -math.inf)
    maximum = maxima.amax(0)
    weights = torch.where(empty, 0.0, sums * torch.where(maxima == maximum, 0.0, maxima - maximum).exp())
    total = weights.sum(0)
    lost = spoilt.any(0) | total.isinf()
    maximum, total = maximum.masked_fill(lost, math.nan), total.masked_fill(lost, math.nan)
    shares = torch.where(empty, 0.0, weights / total)
    merged = (shares[..., None] * values.masked_fill(empty[..., None], 0)).sum(0)
    merged_softmax = torch.stack([maximum, total], -1) if has_stats else maximum + total.log()
    return (
        merged.to(tensor_list("outs", outs)[0].dtype) if out is None else out.copy_(merged),
        merged_softmax if softmax_out is None else softmax_out.copy_(merged_softmax),
    )


def backward(**arguments: Any) -> None:
    """With each part's share w of the weights: dO_i = w dO, and dL_i = w (dL + dO · (O_i - O))."""
    call = checked(MergeBackward, arguments)
    outs, lses = (
        torch.cat(x) if call.stacked else stack_parts(name, x, REAL)
        for name, x in (("outs", call.outs), ("lses", call.lses))
    )
    _check(outs, lses, call.grad_out, call.grad_lse)
    shares = lses.masked_fill(lses.isinf(), -math.inf).softmax(0).masked_fill(lses.isinf(), 0)
    is_unused, grad_out = shares == 0, call.grad_out.to(lses.dtype)
    products = (outs * grad_out).sum(-1).masked_fill(is_unused, 0)
    rises = products - (shares * products).sum(0) + (0 if call.grad_lse is None else call.grad_lse)
    for results, gradients in (
        (call.grad_outs, (shares[..., None] * grad_out).masked_fill(is_unused[..., None], 0)),
        (call.grad_lses, (shares * rises).masked_fill(is_unused, 0)),
    ):
        parts = torch.split(gradients, [len(x) for x in results]) if call.stacked else gradients.unbind()
        for result, part in zip(results, parts, strict=True):
            result.copy_(part)


def stack_parts(name: str, parts: Tensor | Sequence[Tensor], mixable: tuple[torch.dtype, ...] = ()) -> Tensor:
    """The parts have one dtype, or any of the `mixable` ones, which are widened."""
    if isinstance(parts, Tensor):
        return parts
    tensors = tensor_list(name, parts)
    for tensor in tensors:
        expect(f"one of {name}", tensor, mixable or (tensors[0].dtype,), tensors[0].shape)
        expect_device(tensors[0].device, **{name: tensor})
    with torch.autocast("cpu", enabled=False):  # under which stack refuses the other 16-bit dtype
        return torch.stack(tensors)


def _check_apart(
    outs: Tensor | Sequence[Tensor],
    softmaxes: Tensor | Sequence[Tensor],
    out: Tensor | None,
    softmax_out: Tensor | None,
) -> None:
    require_apart("out", out, softmax_out=softmax_out)
    for name, result, own_name, own, other_name, others in (
        ("out", out, "outs", outs, "softmaxes", softmaxes),
        ("softmax_out", softmax_out, "softmaxes", softmaxes, "outs", outs),
    ):
        require_writable(name, result)
        if any(overlap(result, part) and not is_same_view(result, part) for part in own):
            raise ValueError(f"{name} is written, so it must be one of {own_name} or not overlap them")
        for part in others:
            require_apart(name, result, **{other_name: part})


def _check(values: Tensor, softmax: Tensor, out: Tensor | None, softmax_out: Tensor | None) -> None:
    rows = ("tokens", "heads", "dim")
    expect("outs, stacked,", values, REAL, ("parts", *rows), ("parts", "batch", *rows))
    if len(values) == 0:
        raise ValueError("outs is empty, but needs at least one part")
    expect("softmaxes, stacked,", softmax, _SOFTMAX, values.shape[:-1], (*values.shape[:-1], 2))
    expect("out", out, REAL, values.shape[1:])
    expect("softmax_out", softmax_out, (softmax.dtype,), softmax.shape[1:])
    expect_device(values.device, softmaxes=softmax, out=out, softmax_out=softmax_out)
