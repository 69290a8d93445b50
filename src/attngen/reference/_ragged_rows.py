"""Each request's rows of a ragged tensor, by the kernels' rules."""

import torch
from torch import Tensor


def ragged_rows(name: str, offsets: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """First rows and counts. A request that ends where it starts, or earlier, is padding and has none."""
    begins, ends = offsets[:-1].long(), offsets[1:].long()
    floors = torch.cat([begins[:1], begins[:-1]]).clamp(min=0)
    for index in ((begins < ends) & ((begins < floors) | (ends > total))).nonzero().flatten().tolist():
        raise ValueError(
            f"{name} gives request {index} the rows from {int(begins[index])} to {int(ends[index])}, but "
            f"must give it rows of its own, within the tensor's {total}"
        )
    return begins.clamp(0, total), (ends - begins).clamp(min=0)
