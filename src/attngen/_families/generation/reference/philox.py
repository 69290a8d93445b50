"""The random numbers of sampling, the same as in templates/generation/sample/philox.h."""

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_ROUNDS = 10
_LARGEST_UNIFORM = 1 - 2**-24


def philox(key: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Philox4x32-10 of int64 keys and the int64 halves of counters: four words each, on a new last axis."""
    (k0, k1), (a, b), (c, d) = _words(key), _words(low), _words(high)
    for _ in range(_ROUNDS):
        (low_a, high_a), (low_c, high_c) = _words(a * _MULTIPLIERS[0]), _words(c * _MULTIPLIERS[1])
        a, b, c, d = high_c ^ b ^ k0, low_c, high_a ^ d ^ k1, low_a
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return torch.stack([a, b, c, d], -1)


def gumbel(seeds: Tensor, offsets: Tensor, tokens: Tensor) -> Tensor:
    """Each token's standard Gumbel noise, in float64. The arguments are int64, of one shape."""
    words = philox(seeds, tokens // 4, offsets).gather(-1, tokens[..., None] % 4)[..., 0]
    uniform = ((words.float() + 0.5) * 2**-32).clamp(max=_LARGEST_UNIFORM)
    return -(-(-uniform.double()).log1p()).log()


def _words(values: Tensor) -> tuple[Tensor, Tensor]:
    return values & _WORD, (values >> 32) & _WORD
