"""Refuses a sequence that is longer than its mask, its bias or its ring allows."""

from collections.abc import Iterator

from torch import Tensor

from attngen._core.checks import LENGTH_LIMIT
from attngen._families.attention.mask import WORD_BITS
from attngen._families.attention.reference.problem import Problem


def check_lengths(problem: Problem, queries: int, keys: int) -> None:
    for name, most_queries, most_keys in _limits(problem):
        for what, length, most in (("queries", queries, most_queries), ("keys", keys, most_keys)):
            if length > most:
                raise ValueError(f"{name} must cover a sequence's {length} {what}, but covers {most}")


def _limits(problem: Problem) -> Iterator[tuple[str, int, int]]:
    if problem.ring_size:
        yield (
            "ring_size",
            problem.ring_size - (problem.kept_tokens or 0) - (problem.window_left or 0),
            LENGTH_LIMIT,
        )
    if problem.mask_blocks is not None and problem.mask_block_tokens and problem.mask_block_keys:
        rows, columns = problem.mask_blocks.shape[2:]
        yield "mask", rows * problem.mask_block_tokens, columns * problem.mask_block_keys
        yield "mask", LENGTH_LIMIT, problem.mask_keys or LENGTH_LIMIT
    if problem.mask_bits is not None:
        yield "mask", _unless_broadcast(problem.mask_bits, 2), WORD_BITS * problem.mask_bits.shape[3]
    if problem.bias is not None:
        yield "bias", _unless_broadcast(problem.bias, 2), _unless_broadcast(problem.bias, 3)


def _unless_broadcast(matrices: Tensor, axis: int) -> int:
    return LENGTH_LIMIT if matrices.shape[axis] == 1 else matrices.shape[axis]
