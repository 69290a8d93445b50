"""The cached prefixes of a prefill: how long they are, and the rounds in which they are taken."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT, expect_within
from attngen._core.declared import checked
from attngen._core.ragged_rows import ragged_rows
from attngen._families.attention.reference.merge import merge
from attngen_families.mla.mla_cache import MlaAccumulate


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


def accumulate(**arguments: Any) -> None:
    call = checked(MlaAccumulate, arguments)
    wide, out = call.wide, call.running if call.out is None else call.running.clone()
    if call.out is not None and call.out.numel() != out.numel():
        raise ValueError(f"out must have part's {len(out)} tokens, got shape {list(call.out.shape)}")
    firsts, counts = ragged_rows("cu_seqlens_q", call.cu_seqlens_q, len(out))
    lengths = call.prefix_lens.clamp(min=0)
    ends = lengths.cumsum(0) - call.start  # in the round
    for first, count, begin, end in torch.stack([firsts, counts, ends - lengths, ends], 1).tolist():
        if max(begin, 0) < min(end, call.count):
            rows = slice(first, first + count)
            source = wide if wide is not None and begin < 0 else call.running
            target = wide if wide is not None and end > call.count else out
            stats = [call.stats[rows], call.part_stats[rows]]
            merge([source[rows], call.part[rows]], stats, out=target[rows], softmax_out=stats[0])
    if call.out is not None:
        call.out.copy_(out.view_as(call.out))
