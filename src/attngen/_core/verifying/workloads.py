"""What a family's `workloads(kernel, kinds, device)` yields, for `gen-kernels tune` to time."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

Kind = dict[str, list[Any]]  # values of each axis, any mix of which gets the kernel


class Workload:
    """A call of a public function. `state` is a tensor that it both reads and writes."""

    def __init__(self, call: partial[Any], state: Tensor | None = None) -> None:
        self.call = call
        self._states = [] if state is None else [(state, state.clone())]

    def results(self) -> list[Tensor]:
        """Runs it from its first state. They are copies in float32, with 0 for -inf."""
        for state, first in self._states:
            state.copy_(first)
        returned = self.call()
        tensors = [x for x in (returned if isinstance(returned, tuple) else [returned]) if x is not None]
        copies = [x.to(torch.float32, copy=True) for x in (*tensors, *(state for state, _ in self._states))]
        return [x.masked_fill_(x.isneginf(), 0) for x in copies]


Workloads = Iterator[tuple[str, Workload]]


def shuffled_pages(lengths: list[int], page_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A page table in which no two entries are alike, and the lengths."""
    each = -(-max(lengths) // page_size)
    table = torch.randperm(len(lengths) * each, dtype=torch.int32, device=device).view(-1, each)
    return table, table.new_tensor(lengths)
