"""A mask reduced to the range of keys that each query sees."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_ELEMENTS_AT_ONCE = 1 << 26  # of a mask that has to be evaluated in full
_BLOCK_QUERIES = 16  # of a packed mask


class Spans(NamedTuple):
    """A query sees `total` of the keys in [first, stop). If it sees none, all three are 0."""

    first: Tensor  # [batch, queries], as are the next three
    stop: Tensor
    total: Tensor
    own: Tensor  # where each query stands among the keys; only a hint at the mask's structure
    keys: int

    def match(self, first: Tensor, stop: Tensor) -> bool:
        """Whether every query sees exactly its [first, stop). This alone waits for the device."""
        same = (first == self.first) & (stop == self.stop) & (stop - first == self.total)
        return bool(torch.where(self.total == 0, stop <= first, same).all())

    def sequences(self, starts: Tensor) -> tuple[Tensor, Tensor]:
        """The keys of each query's own sequence. `starts` marks the queries that begin a further one."""
        begin = torch.where(starts, self.own, 0).cummax(1).values
        later_starts = torch.where(starts, self.own, self.keys).roll(-1, 1)
        later_starts[:, -1] = self.keys
        return begin, later_starts.flip(1).cummin(1).values.flip(1)

    def split_at(self, starts: Tensor) -> "Spans":
        """Keeps each query to its own sequence, and forgets any gaps."""
        begin, end = self.sequences(starts)
        first, stop = self.first.maximum(begin), self.stop.minimum(end)
        return _spans(first, stop, (stop - first).clamp(min=0), self.own, self.keys)

    def last(self, queries: int) -> "Spans":
        first, stop, total, own = (x[:, -queries:] for x in (self.first, self.stop, self.total, self.own))
        return Spans(first, stop, total, own, self.keys)

    def dense(self) -> Iterator[Tensor]:
        """The mask without its gaps, in the form that `of_dense` takes."""
        numbers = torch.arange(self.keys, device=self.own.device)
        for piece in pieces(self.own.shape[0], self.own.shape[1], self.keys):
            first, stop = (edge.narrow(1, *piece)[:, None, :, None] for edge in (self.first, self.stop))
            yield (first <= numbers) & (numbers < stop)


def pieces(rows: int, queries: int, keys: int) -> list[tuple[int, int]]:
    """The first query and the size of each piece in which to evaluate a mask, to bound its memory.

    They hold whole blocks, and the last is no single query, which would be packed as a broadcast axis.
    """
    if torch.compiler.is_compiling():  # which fuses the mask away
        return [(0, queries)]
    size = max(1, _ELEMENTS_AT_ONCE // (rows * keys * _BLOCK_QUERIES)) * _BLOCK_QUERIES
    *starts, last = range(0, max(1, queries - 1), size)
    return [*((start, size) for start in starts), (last, queries - last)]


def of_dense(parts: Iterable[Tensor], own: Tensor, keys: int) -> Spans:
    """From the pieces of a bool mask [batch, 1, queries, keys]."""
    firsts, stops, totals = [], [], []
    for part in parts:
        flags = part[:, 0].to(torch.uint8)
        firsts.append(flags.argmax(2))
        stops.append(keys - flags.flip(2).argmax(2))
        totals.append(flags.sum(2, dtype=torch.int32))
    first, stop, total = torch.cat(firsts, 1), torch.cat(stops, 1), torch.cat(totals, 1)
    return _spans(first, stop, total, own.expand_as(first), keys)


def of_padding(real: Tensor, own: Tensor, causal: bool) -> Spans:
    """Of a causal or a full mask over the `real` keys [batch, keys], without making the whole mask."""
    batch, keys = real.shape
    own, numbers = own.expand(batch, -1), torch.arange(keys, device=real.device)
    last = own.clamp(0, keys - 1) if causal else torch.full_like(own, keys - 1)
    first = real.to(torch.uint8).argmax(1, keepdim=True).expand_as(own)
    stop = torch.where(real, numbers + 1, 0).cummax(1).values.gather(1, last)
    total = real.cumsum(1).gather(1, last)
    if causal:
        total = total * (own >= 0)
    return _spans(first, stop, total, own, keys)


def _spans(first: Tensor, stop: Tensor, total: Tensor, own: Tensor, keys: int) -> Spans:
    sees_any = total > 0
    return Spans(first * sees_any, stop * sees_any, total, own, keys)
