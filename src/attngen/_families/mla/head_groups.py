"""Spends a prefill's budget on more tokens for fewer heads, so that fewer rounds have to be joined."""

from torch import Tensor

from attngen._core.formats import FP8
from attngen._families.mla.reference.prefill import PrefillProblem
from attngen._families.mla.reference.prefix import Rounds

_FEWEST_HEADS = 4  # of a group, whose projection then takes three times the memory of its latents


def in_head_groups(problem: PrefillProblem, rounds: Rounds) -> tuple[Rounds, int]:
    """Longer rounds over the same tokens, and the number of groups of heads that each is taken in.

    Only a weight can be cut by heads. With more groups than sequences, attention would have too few tiles.
    """
    heads, count = problem.q.shape[-2], len(rounds.starts)
    if not isinstance(problem.up_projection, Tensor) or problem.q.dtype == FP8:
        return rounds, 1
    for groups in range(min(count, heads // _FEWEST_HEADS), 1, -1):
        if heads % groups == 0 and groups <= problem.batch:
            return Rounds(rounds.capacity, rounds.covered, groups * rounds.tokens), groups
    return rounds, 1


def for_heads(problem: PrefillProblem, heads: slice) -> PrefillProblem:
    weight = problem.up_projection
    assert isinstance(weight, Tensor)
    each = len(weight) // problem.q.shape[-2]
    return problem._replace(
        q=problem.q[..., heads, :], up_projection=weight[heads.start * each : heads.stop * each]
    )
