"""The chunked form as plain PyTorch would run it in a 16-bit dtype, whose error is the kernels' yardstick.

The operands of its products and of its inverse are rounded to that dtype. Sums, gates and states are float32.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from attngen._families.linear.reference.recurrence import Tokens

CHUNK = 64
_LEAST_GATE = -128  # its decay is 0 in float32


def in_chunks(
    tokens: Tokens, state: Tensor, stops: Iterable[int], dtype: torch.dtype, *, subtracts: bool
) -> tuple[Tensor, dict[int, Tensor]]:
    """A request's results, and its states after each of `stops` tokens."""
    columns = [x.float().transpose(0, 1) for x in tokens[:5]]
    first, state, results, states = 0, state.float(), [], {}
    for stop in sorted({*stops, len(tokens.v)}):
        for begin in range(first, stop, CHUNK):
            q, k, v, g, beta = (x[:, begin : min(begin + CHUNK, stop)] for x in columns)
            result, state = _chunk(q, k, v, g, beta[..., None], state, dtype, subtracts)
            results.append(result)
        first, states[stop] = stop, state
    return (torch.cat(results, 1).transpose(0, 1) + tokens.skip).to(dtype), states


def _chunk(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    dtype: torch.dtype,
    subtracts: bool,
) -> tuple[Tensor, Tensor]:
    def rounded(x: Tensor) -> Tensor:
        return x.to(dtype).float()

    def product(a: Tensor, b: Tensor) -> Tensor:
        return rounded(a) @ rounded(b)

    q, k, sums = rounded(q), rounded(k), g.clamp(min=_LEAST_GATE).cumsum(1)
    spans = (sums[:, :, None] - sums[:, None]).clamp_(-80, 0).exp_()  # [heads, later, earlier, channels]
    if g.shape[-1] == 1:
        scores, overlaps = (x @ k.mT * spans[..., 0] for x in (q, k))
    else:
        scores, overlaps = (spans.mul_(k[:, None]) @ torch.stack([q, k], -1)).unbind(-1)
    if subtracts:
        identity = torch.eye(q.shape[1])
        inverse = torch.linalg.solve_triangular(
            identity + rounded(beta * overlaps.tril(-1)), identity, upper=False
        )
        u = product(inverse * beta.mT, v - product(k * sums.exp(), state.mT))
    else:
        u = beta * v
    result = product(q * sums.exp(), state.mT) + product(scores.tril(), u)
    last = sums[:, -1:]
    return result, state * last.exp() + product(u.mT, k * (last - sums).exp())
