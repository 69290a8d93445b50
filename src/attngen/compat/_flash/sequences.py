"""The sequences of a call. Lengths stay on the device, so that nothing waits for it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._core.checks import LENGTH_LIMIT


@dataclass(slots=True)
class Tokens:
    """`[batch, tokens, heads, dim]`, or `[tokens, heads, dim]` with offsets."""

    heads: Tensor
    offsets: Tensor | None = None
    used: Tensor | None = None  # how many of each sequence's tokens count
    longest: int | None = None

    @property
    def batch(self) -> int:
        return self.heads.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def lengths(self) -> Tensor | int:
        if self.used is not None:
            return self.used
        if self.offsets is None:
            return self.heads.shape[1]
        return self.offsets.diff().clamp(0, LENGTH_LIMIT)  # so that junk cannot wrap a sum around

    def spread(self, values: Tensor) -> Tensor:
        """Gives each token its sequence's entry of `values`, `[batch, ...]`."""
        if self.offsets is None:
            return values.unsqueeze(1).expand(-1, self.heads.shape[1], *values.shape[1:])
        return values[self._sequence_numbers(self.offsets)]

    def positions(self, first: Tensor, advances: bool = True) -> Tensor:
        """Numbers each sequence's tokens from its entry of `first`. Rows that no sequence has get 0."""
        rows = self._rows()
        if self.offsets is None:
            return first.unsqueeze(1) + rows if advances else self.spread(first).contiguous()
        sequences = self._sequence_numbers(self.offsets)
        begins, ends, first = self.offsets[sequences], self.offsets[1:][sequences], first[sequences]
        return torch.where((begins <= rows) & (rows < ends), first - begins + rows if advances else first, 0)

    def own_pages(self) -> Tensor:
        """A page table that reads each row of a batch, or the whole of a ragged tensor, as one page.

        A ragged sequence that reaches into another's rows gets -1, for a kernel to report.
        """
        if self.offsets is not None:
            return -self.trespasses().int().unsqueeze(1)
        return torch.arange(self.batch, dtype=torch.int32, device=self.heads.device).unsqueeze(1)

    def trespasses(self) -> Tensor:
        """Marks the sequences that leave their own rows."""
        if self.offsets is None:
            return per_sequence(self.lengths(), self) > self.heads.shape[1]
        begins, ends = self.offsets[:-1], self.offsets[1:]
        is_outside = (begins < pad(begins[:-1].clamp(min=0), (1, 0))) | (ends > self.heads.shape[0])
        return is_outside if self.used is None else is_outside | (self.used > ends.long() - begins)

    def _rows(self) -> Tensor:
        return torch.arange(self.heads.shape[-3], dtype=torch.int32, device=self.heads.device)

    def _sequence_numbers(self, offsets: Tensor) -> Tensor:
        return (torch.searchsorted(offsets, self._rows(), right=True) - 1).clamp(0, self.batch - 1)


def per_sequence(lengths: Tensor | int, tokens: Tokens) -> Tensor:
    if isinstance(lengths, Tensor):
        return lengths
    return torch.full((tokens.batch,), lengths, dtype=torch.int32, device=tokens.heads.device)


def length_bound(value: int | Tensor | None) -> int | None:
    """A `max_seqlen`. One that is a tensor is dropped where reading it would wait or break a graph."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, Tensor) and (value.is_cuda or torch.compiler.is_compiling()):
        return None
    return int(value)
