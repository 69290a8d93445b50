"""Lists of words as int32 `[2, width]`: all their tokens, then where each word ends, padded with -1."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from attngen._core.checks import expect_within


def pack_words(words: Sequence[Sequence[int]], width: int) -> Tensor:
    rows = [token for word in words for token in word], list(accumulate(map(len, words)))
    return torch.tensor([row + [-1] * (width - len(row)) for row in rows], dtype=torch.int32)


def unpack_words(packed: Tensor) -> list[list[int]]:
    tokens, ends = packed.tolist()
    return [tokens[begin:end] for begin, end in pairwise([0, *ends]) if 0 <= begin < end <= len(tokens)]


def check_words(name: str, packed: Tensor, vocab: int) -> None:
    tokens, ends = packed
    for begin, end in pairwise([0, *ends.tolist()]):
        if end < 0:
            continue
        if not 0 <= begin <= end <= len(tokens):
            raise ValueError(f"{name} must have ends that rise within its width, and then padding, got {end}")
        expect_within(f"tokens of {name}", tokens[begin:end], 0, vocab)


def ends_with(history: list[int], word: list[int]) -> bool:
    return len(word) <= len(history) and history[len(history) - len(word) :] == word


def ends_with_word(packed: Tensor, history: list[int]) -> bool:
    return any(ends_with(history, word) for word in unpack_words(packed))
