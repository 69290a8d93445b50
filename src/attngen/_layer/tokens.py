"""Where each token of a step stands in its sequence, by device work that a graph may hold."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Tokens(NamedTuple):
    sequences: Tensor | None  # None if the tokens have an axis of sequences
    lengths: Tensor  # of each token's sequence up to and with it, and 0 for padding

    @classmethod
    def ragged(cls, cu_seqlens_q: Tensor, kv_lens: Tensor, count: int) -> "Tokens":
        """Rows past the last offset belong to a sequence after the last."""
        rows, ends = torch.arange(count, dtype=torch.int32, device=kv_lens.device), cu_seqlens_q[1:]
        sequences = torch.searchsorted(ends.contiguous(), rows, right=True, out_int32=True)
        shifts = pad(kv_lens.clamp(min=0) - ends, (0, 1), value=-count)
        return cls(sequences, (shifts.index_select(0, sequences) + rows + 1).clamp(min=0))

    @classmethod
    def batched(cls, kv_lens: Tensor, each: int) -> "Tokens":
        lengths = kv_lens.clamp(min=0)[:, None]
        if each > 1:
            shifts = torch.arange(1 - each, 1, dtype=torch.int32, device=kv_lens.device)
            lengths = (lengths + shifts).clamp(min=0)
        return cls(None, lengths)

    def positions(self) -> Tensor:
        return (self.lengths - 1).clamp(min=0)

    def windows(self, size: int) -> Tensor:
        """The bounds of each token's last `size` keys."""
        return torch.stack([self.lengths - size, self.lengths], -1)

    def complete_groups(self, ratio: int) -> Tensor:
        """The bounds of the compressed rows that each token may see."""
        return pad((self.lengths // ratio)[..., None], (1, 0))

    def row_slots(self, page_table: Tensor, page_tokens: int, ratio: int) -> Tensor:
        """The slot of the compressed row that each ragged token completes, or -1."""
        assert self.sequences is not None
        positions, (sequences, width) = self.positions(), page_table.shape
        pages = page_table[
            self.sequences.clamp(max=sequences - 1), (positions // page_tokens).clamp(max=width - 1)
        ]
        slots = pages * (page_tokens // ratio) + positions % page_tokens // ratio
        return slots.masked_fill((self.lengths == 0) | (self.lengths % ratio != 0), -1)
