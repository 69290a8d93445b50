"""Which weights dropout keeps: a hash of the seed, the sequence, the head, the query and the key."""

import ctypes

import torch
from torch import Tensor

from attngen._families.attention.reference.problem import Problem

_WORD, _TWO_WORDS = (1 << 32) - 1, (1 << 64) - 1
_STRIDES = (0x9E3779B1, 0x85EBCA77), (0xC2B2AE3E, 0x27D4EB2F)  # of each factor, by query and by key
_SPREAD = 0x2C1B3C6D


def factors(problem: Problem, sequences: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """float64 [sequences, heads, queries, keys]: 0 for a weight that is dropped, else 1 / (1 - dropout)."""
    assert problem.dropout_seed is not None
    rate, seed = ctypes.c_float(problem.dropout or 0).value, _mixed(int(problem.dropout_seed))
    starts = [[_mixed(seed + (s << 32 | head)) for head in range(problem.heads)] for s in sequences.tolist()]
    x, y = (
        (
            keys.new_tensor([[start >> shift & _WORD for start in row] for row in starts])[..., None, None]
            + queries[:, None] * by_query
            + keys * by_key
        )
        & _WORD
        for shift, (by_query, by_key) in zip((0, 32), _STRIDES, strict=True)
    )
    product = x * y  # it wraps, as an unsigned one would
    bits = ((product ^ product >> 32) & _WORD) * _SPREAD & _WORD
    return (bits >= int(rate * 2**32)).to(torch.float64) / (1 - rate)


def _mixed(x: int) -> int:
    """SplitMix64's step."""
    x = (x + 0x9E3779B97F4A7C15) & _TWO_WORDS
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _TWO_WORDS
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _TWO_WORDS
    return x ^ x >> 31
