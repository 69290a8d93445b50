"""Scales of queries, keys and values. Those of a group broadcast against [sequences, heads, tokens, dim]."""

import torch
from torch import Tensor

from attngen._core.checks import LENGTH_LIMIT, require_positive
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sequences import Group, key_spans


def check_scales(problem: Problem) -> None:
    """Refuses those that are in use and not positive."""
    require_positive("out_scale", problem.out_scale)
    for name in ("q_scale", "k_scale", "v_scale"):
        scale = getattr(problem, name)
        if scale is not None and (has_keys := key_spans(problem).lengths > 0).any():
            require_positive(name, scale[has_keys] if scale.ndim == 2 and len(scale) > 1 else scale)


def by_head(values: Tensor, group: Group) -> Tensor:
    """Of one value, [heads] or [batch, heads]."""
    if values.ndim == 2 and len(values) > 1:
        values = values[group.sequences]
    return values[..., None, None]


def by_token(scales: Tensor, block: int, tokens: int) -> Tensor:
    """Spreads [..., heads, blocks] out to [..., tokens, heads, 1]."""
    return scales[..., torch.arange(tokens, device=scales.device) // min(block, LENGTH_LIMIT)].mT[..., None]


def queries(problem: Problem, dtype: torch.dtype) -> Tensor:
    """All of q, with the scales of its token blocks applied."""
    if not problem.has_8_bit_queries:
        return problem.q
    q = problem.q.to(dtype)
    if problem.q_token_scales is None or not problem.q_token_block:
        return q
    return q * by_token(problem.q_token_scales, problem.q_token_block, q.shape[-3]).to(dtype)


def of_queries(problem: Problem, group: Group) -> Tensor | None:
    scale = problem.q_scale
    if scale is None:
        return None
    if scale.ndim:
        scale = scale.repeat_interleave(problem.heads // scale.shape[-1], -1)
    return by_head(scale, group)


def of_keys(problem: Problem, group: Group, places: tuple[Tensor, ...]) -> Tensor | None:
    fine = problem.k_token_scales
    if fine is not None and problem.k_token_block:
        fine = by_token(fine, problem.k_token_block, problem.k.shape[-3])[places].transpose(1, 2)
    return _product(problem.k_scale, group, fine)


def of_values(problem: Problem, group: Group) -> Tensor | None:
    fine = problem.v_channel_scales
    if fine is not None:
        fine = (fine[group.sequences] if fine.ndim == 3 else fine).unsqueeze(-2)
    return _product(problem.v_scale, group, fine)


def _product(scale: Tensor | None, group: Group, fine: Tensor | None) -> Tensor | None:
    if scale is None:
        return fine
    return by_head(scale, group) if fine is None else by_head(scale, group).double() * fine
