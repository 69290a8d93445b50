"""Skip-softmax, on tiles of the reference's own. Kernels have other tiles, and so skip other keys."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sequences import Group

TILE = 64  # queries, and keys


def threshold(problem: Problem, group: Group) -> float:
    """A weight that is less than this part of its row's largest may be left out."""
    prefill, decode = problem.skip_factors
    return min((decode if group.q_len == 1 else prefill) / group.kv_len, 1)


def skip_tiles(scores: Tensor, threshold: float, counts: Tensor | None) -> Tensor:
    """Hides the tiles of [..., queries, keys] in which every row stays under the threshold."""
    *_, queries, keys = scores.shape
    padded = pad(scores, (0, -keys % TILE, 0, -queries % TILE), value=-math.inf)
    tiles = torch.unflatten(torch.unflatten(padded, -1, (-1, TILE)), -3, (-1, TILE))
    peaks = tiles.amax(-1)  # [..., query tiles, queries, key tiles]
    visible = peaks > -math.inf
    met = visible.any(-2)
    needed = (visible & (peaks - peaks.cummax(-1).values >= math.log(threshold))).any(-2)
    skipped = met & ~needed
    if counts is not None:
        counts += torch.stack([met.sum(), skipped.sum()])
    hidden = skipped.repeat_interleave(TILE, -2).repeat_interleave(TILE, -1)
    return scores.masked_fill(hidden[..., :queries, :keys], -math.inf)
