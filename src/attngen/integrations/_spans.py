"""A mask reduced to the range of keys that each query sees. Nothing here waits for the device."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor


class Spans(NamedTuple):
    """A query sees `total` of the keys in [first, stop). If it sees none, all three are 0."""

    first: Tensor  # [batch, queries], as are the next three
    stop: Tensor
    total: Tensor
    own: Tensor  # where each query stands among the keys; only a hint at the mask's structure
    seen: Tensor  # bool [batch, keys]: whether any query sees the key

    def gapless(self) -> Tensor:
        return self.stop - self.first == self.total

    def equal(self, first: Tensor, stop: Tensor) -> Tensor:
        """For each query, whether it sees exactly [first, stop)."""
        same = (first == self.first) & (stop == self.stop) & self.gapless()
        return torch.where(self.total == 0, stop <= first, same)

    def without_unseen_keys(self) -> tuple["Spans", Tensor]:
        """The spans once the keys are sorted with the seen ones first, and that order."""
        before = _seen_before(self.seen)
        first, stop, own = (
            before.gather(1, keys.clamp(0, self.seen.shape[1])) for keys in (self.first, self.stop, self.own)
        )
        order = self.seen.logical_not().argsort(dim=1, stable=True)
        return Spans(first, stop, self.total, own, self.seen.gather(1, order)), order

    def split_at(self, starts: Tensor) -> "Spans":
        """Keeps each query to its own sequence. `starts` marks the queries that begin a further one."""
        keys = self.seen.shape[1]
        begin = torch.where(starts, self.own, 0).cummax(1).values
        later_starts = torch.where(starts, self.own, keys).roll(-1, 1)
        later_starts[:, -1] = keys
        end = later_starts.flip(1).cummin(1).values.flip(1)
        first, stop = self.first.maximum(begin), self.stop.minimum(end)
        before = _seen_before(self.seen)
        total = (before.gather(1, stop) - before.gather(1, first)).clamp(min=0)
        return _spans(first, stop, total, self.own, self.seen)


def of_dense(blocks: Iterable[Tensor], own: Tensor) -> Spans:
    """From a bool mask [batch, queries, keys], given as consecutive blocks of queries."""
    firsts, stops, totals, seens = [], [], [], []
    for block in blocks:
        flags = block.to(torch.uint8)
        firsts.append(flags.argmax(2))
        stops.append(flags.shape[2] - flags.flip(2).argmax(2))
        totals.append(flags.sum(2, dtype=torch.int32))
        seens.append(block.any(1))
    first, stop, total = torch.cat(firsts, 1), torch.cat(stops, 1), torch.cat(totals, 1)
    return _spans(first, stop, total, own.expand_as(first), torch.stack(seens).any(0))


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
    return _spans(first, stop, total, own, real)


def _spans(first: Tensor, stop: Tensor, total: Tensor, own: Tensor, seen: Tensor) -> Spans:
    sees_any = total > 0
    return Spans(first * sees_any, stop * sees_any, total, own, seen)


def _seen_before(seen: Tensor) -> Tensor:
    return torch.nn.functional.pad(seen.cumsum(1), (1, 0))
