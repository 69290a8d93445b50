"""The gradients of attention, from its result and LSE. They are summed in float32, or float64 for float64."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.declared import checked
from attngen._families.attention.reference import dropout
from attngen._families.attention.reference.checks import check_like_the_library
from attngen._families.attention.reference.evaluate import (
    Piece,
    capped_scores,
    grouped_product,
    pieces,
    sinks_of,
    softmax,
)
from attngen._families.attention.reference.problem import Problem
from attngen_families.attention.attention_backward import AttentionBackward

DIFFERENTIABLE = ("q", "k", "v", "sinks", "alibi_slopes", "bias", "distance_bias")
MOST_CHANNELS = 256

Sums = dict[str, Tensor]


def run(**arguments: Any) -> None:
    call = checked(AttentionBackward, arguments)
    problem = Problem(**{name: x for name, x in arguments.items() if not name.startswith("grad_")})
    _check(call, problem)
    wide = torch.promote_types(call.q.dtype, torch.float32)
    results = {name: x for name in DIFFERENTIABLE if (x := getattr(call, f"grad_{name}")) is not None}
    sums = {name: x.new_zeros(x.shape, dtype=wide) for name, x in results.items()}

    out, grad_out = (x.flatten(0, -3).to(wide) for x in (call.out, call.grad_out))
    lse = call.lse.flatten(0, -2).to(wide)
    delta = torch.zeros_like(lse) if call.grad_lse is None else -call.grad_lse.flatten(0, -2).to(wide)
    for piece in pieces(problem, wide):
        delta[piece.rows] += (out[piece.rows] * grad_out[piece.rows]).sum(-1)
        _add_piece(problem, piece, sums, *(x[piece.rows].transpose(1, 2) for x in (grad_out, lse, delta)))
    if call.sinks is not None and "sinks" in sums:
        sinks = call.sinks.reshape(-1, problem.heads)
        shares = torch.where(sinks == lse, 1, (sinks - lse).exp())
        terms = -torch.where(lse.isneginf() | (shares == 0), 0, shares * delta)
        sums["sinks"] = terms.sum(0) if call.sinks.ndim == 1 else terms.view(call.sinks.shape)
    for name, result in results.items():
        result.copy_(sums[name])


def _check(call: AttentionBackward, problem: Problem) -> None:
    for name, x in (("q", call.q), ("v", call.v)):
        if x.shape[-1] > MOST_CHANNELS and x.element_size() == 2:
            raise ValueError(
                f"{name} must have a head size of up to {MOST_CHANNELS} to have a gradient, got {x.shape[-1]}"
            )
    check_like_the_library(problem)
    for name in ("sinks", "alibi_slopes", "bias"):
        given, gradient = getattr(call, name), getattr(call, f"grad_{name}")
        if gradient is not None and gradient.shape != given.shape:
            raise ValueError(f"grad_{name} must have shape {list(given.shape)}, got {list(gradient.shape)}")


def _weights(problem: Problem, piece: Piece, lse: Tensor) -> Tensor:
    """A large LSE is too coarse for them, so it is used only if it counts other keys too, as a merged one."""
    weights, maximum, total = softmax(piece.scores, sinks_of(problem, piece.rows))
    log_share = maximum - lse + total.log()
    is_whole = log_share.abs() <= lse.abs() * (8 * torch.finfo(lse.dtype).eps)
    return weights * log_share.masked_fill(is_whole | lse.isinf(), 0).exp()[..., None]


def _add_piece(
    problem: Problem, piece: Piece, sums: Sums, grad_out: Tensor, lse: Tensor, delta: Tensor
) -> None:
    """The last three are [sequences, heads, queries, ...]."""
    is_hidden = piece.scores.isneginf() | lse.isneginf()[..., None]
    weights = _weights(problem, piece, lse).masked_fill(is_hidden, 0)
    kept: Tensor | float = 1.0
    if problem.dropout:
        kept = dropout.factors(problem, piece.group.sequences, piece.queries, piece.keys).to(weights.dtype)
    ds = weights * (kept * grouped_product(grad_out, piece.v.mT) - delta[..., None])
    ds = ds.masked_fill(is_hidden, 0)
    _add_to_biases(problem, piece, sums, ds)

    dx = ds * (problem.scale or piece.q.shape[-1] ** -0.5)
    if problem.softcap:
        dx = dx * (1 - (capped_scores(problem, piece.q, piece.k) / problem.cap).square())
    sums["q"].flatten(0, -3)[piece.rows] = grouped_product(dx, piece.k).transpose(1, 2)
    for name, by_key, by_query in (("k", dx, piece.q), ("v", weights * kept, grad_out)):
        of_heads = torch.unflatten(grouped_product(by_key.mT, by_query), 1, (problem.kv_heads, -1))
        sums[name][piece.places] += of_heads.sum(2).transpose(1, 2)


def _add_to_biases(problem: Problem, piece: Piece, sums: Sums, ds: Tensor) -> None:
    group = piece.group
    ahead = piece.keys - (group.kv_len - group.q_len + piece.queries[:, None])
    if (slopes := sums.get("alibi_slopes")) is not None:
        of_sequences = -(ds * ahead.abs()).sum((2, 3))
        if slopes.ndim == 1:
            slopes += of_sequences.sum(0)
        else:
            slopes[group.sequences] += of_sequences
    if (table := sums.get("distance_bias")) is not None:
        reach = table.shape[1] // 2
        table.index_add_(1, reach + ahead.clamp(-reach, reach).flatten(), ds.sum(0).flatten(1))
    if (bias := sums.get("bias")) is not None:
        places = [group.sequences, torch.arange(problem.heads, device=ds.device), piece.queries, piece.keys]
        for axis, size in enumerate(bias.shape):
            if size == 1:
                ds, places[axis] = ds.sum(axis, keepdim=True), places[axis].new_zeros(1)
        bias[torch.meshgrid(places, indexing="ij")] += ds
