"""How far the two approximations may move a result, worked out for each value from the exact weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._families.attention.reference.evaluate import grouped_product, pieces, sinks_of, softmax
from attngen._families.attention.reference.problem import Problem

_E4M3_ROUNDING = 2**-4  # the largest relative error; its root mean square is 0.42 of this
_FAST_WEIGHTS = 0.08  # likewise, with the exponential that fast_fp8 allows
_INDEPENDENT_ERRORS = 3.0  # of the largest, added in quadrature: seven standard deviations
_THRESHOLD_SLACK = 1.05  # for the kernel's own rounding of scores


class Allowance(NamedTuple):
    """For all of q's tokens, in one flat axis."""

    out: Tensor  # [tokens, heads, dim_v]
    log_total: Tensor  # [tokens, heads]


def allowance(problem: Problem, rounds_weights: bool) -> Allowance:
    """For skip-softmax, if the problem has it, and for weights that are rounded to e4m3."""
    out = torch.zeros(problem.q.shape[:-2].numel(), problem.heads, problem.dim_v, device=problem.q.device)
    result = Allowance(out, out[..., 0].clone())
    factor = max(problem.skip_factors)
    if not factor and not rounds_weights:
        return result
    weight_error = _FAST_WEIGHTS if problem.fast_fp8 else _E4M3_ROUNDING
    for group, rows, scores, v, *_ in pieces(problem.without_skipping(), torch.float32):
        weights, _, total = softmax(scores, sinks_of(problem, rows))
        size = grouped_product(weights, v).abs()
        if factor:
            least = _THRESHOLD_SLACK * min(factor / group.kv_len, 1) / total[..., None].clamp(min=1)
            droppable = weights * (weights < least)
            kept = (1 - droppable.sum(-1, keepdim=True)).clamp(min=1 / total[..., None].clamp(min=1))
            moved = grouped_product(droppable, v.abs()) + (1 - kept) * size
            result.out[rows] += (moved / kept).transpose(1, 2)
            result.log_total[rows] -= kept[..., 0].log().transpose(1, 2)
        if rounds_weights:
            result.out[rows] += weight_error * _sensitivity(weights, v, size).transpose(1, 2)
    if rounds_weights and problem.fast_fp8:  # which alone takes the sum from the rounded weights
        result.log_total.add_(weight_error)
    return result


def _sensitivity(weights: Tensor, v: Tensor, size: Tensor) -> Tensor:
    """A weight's error moves the output by its part of |v - out|, which is at most |v| + `size`."""
    at_worst = grouped_product(weights, v.abs()) + size
    squares = weights.square()
    spread = grouped_product(squares, v.square()).sqrt() + squares.sum(-1, keepdim=True).sqrt() * size
    return torch.minimum(at_worst, _INDEPENDENT_ERRORS * spread)
