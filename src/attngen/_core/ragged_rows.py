"""Each request's rows of a ragged tensor, by the kernels' rules."""

from itertools import pairwise

import torch
from torch import Tensor


def ragged_rows(name: str, offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """First rows and counts. A request that ends where it starts, or earlier, is padding and has none."""
    for complaint in bad_offsets(name, offsets, total).values():
        raise ValueError(complaint)
    return offsets[:-1].long().clamp(0, total), offsets.long().diff().clamp(min=0)


def unrolled(counts: Tensor, firsts: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """For the requests' items laid end to end: each one's request, and its number there, from `firsts` on."""
    requests = torch.repeat_interleave(counts)
    shifts = firsts + counts - counts.cumsum(0)
    return requests, torch.arange(len(requests), device=counts.device) + shifts[requests]


def bad_offsets(name: str, offsets: Tensor, total: int) -> dict[int, str]:
    """What is wrong, by request."""
    complaints, taken = {}, 0
    for request, (begin, end) in enumerate(pairwise(offsets.tolist())):
        if begin < end and (begin < 0 or begin < taken <= total or end > total):
            complaints[request] = (
                f"{name} gives request {request} the rows from {begin} to {end}, but must give it rows of "
                f"its own, within the tensor's {total}"
            )
        if begin != end:
            taken = begin
    return complaints
