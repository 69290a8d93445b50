"""The cached prefixes of a prefill: how long they are, and in which rounds they are taken."""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT, expect_within
from attngen._core.ragged_rows import ragged_rows


class Rounds(NamedTuple):
    capacity: int  # tokens that a row of the page table spans
    bound: int  # on the sum of the prefixes' lengths
    tokens: int  # of one round

    @property
    def starts(self) -> range:
        return range(0, self.bound, max(self.tokens, 1))

    @property
    def covered(self) -> int:
        """The last round may reach past the bound, at no cost."""
        return min(len(self.starts) * self.tokens, LARGEST_INT)


def plan_rounds(cache: Tensor, page_table: Tensor, budget: int, max_prefix_tokens: int | None) -> Rounds:
    capacity = min(page_table.shape[1] * cache.shape[1], LARGEST_INT)
    spanned = min(len(page_table) * capacity, LARGEST_INT)
    bound = spanned if max_prefix_tokens is None else min(max_prefix_tokens, spanned)
    return Rounds(capacity, bound, min(budget, bound))


def prefix_lens(
    kv_lens: Tensor, cu_seqlens_q: Tensor | None, tokens: int, capacity: int, bound: int, covered: int
) -> Tensor:
    """`tokens` counts each sequence's new tokens, or all if they are ragged. Padding has no prefix."""
    if cu_seqlens_q is None:
        new = torch.full_like(kv_lens, tokens)
    else:
        new = ragged_rows("cu_seqlens_q", cu_seqlens_q, tokens)[1]
    lengths = (kv_lens.long() - new) * ((new > 0) & (kv_lens > 0))
    expect_within("kv_lens less the new tokens", lengths, 0, capacity + 1)
    if (total := int(lengths.sum())) > covered:
        raise ValueError(f"max_prefix_tokens is {bound}, but the prefixes' lengths add up to {total}")
    return lengths.int()
