"""Batch invariance for sliding windows.

The kernel's steps over the keys begin where a tile's first window does, and so would move with the cuts of a
prompt. Here each token is a sequence of its own, which has the pages of its window and no other.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

from attngen.integrations.vllm.steps import Limits


class TokenWindows(NamedTuple):
    """A page table and a length for each token."""

    block_table: Tensor
    seq_lens: Tensor

    @classmethod
    def empty(cls, window: int, limits: Limits, device: torch.device) -> "TokenWindows":
        columns = -(-min(window, limits.keys) // limits.block_size) + 1
        table = torch.zeros(limits.tokens, columns, dtype=torch.int32, device=device)
        return cls(table, table.new_zeros(limits.tokens))

    def first(self, tokens: int) -> "TokenWindows":
        return TokenWindows(self.block_table[:tokens], self.seq_lens[:tokens])

    def filled(self, step: CommonAttentionMetadata, window: int, block_size: int) -> "TokenWindows":
        """In place, since graphs follow these tensors."""
        table, ends = step.block_table_tensor, step.query_start_loc[1:]
        tokens = torch.arange(step.num_actual_tokens, dtype=torch.int32, device=table.device)
        requests = torch.searchsorted(ends, tokens, right=True).clamp_(max=len(ends) - 1)
        later_tokens = ends[requests] - 1 - tokens  # negative for padding
        lengths = (step.seq_lens[requests] - later_tokens) * (later_tokens >= 0)
        passed_blocks = (lengths - window).clamp_(min=0) // block_size
        columns = passed_blocks[:, None] + torch.arange(self.block_table.shape[1], device=table.device)

        windows = self.first(len(tokens))
        windows.block_table.copy_(table[requests[:, None], columns.clamp_(max=table.shape[1] - 1)])
        torch.sub(lengths, passed_blocks * block_size, out=windows.seq_lens)
        return windows
