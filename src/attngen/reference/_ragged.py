"""Each request's rows of a ragged tensor, by the rules of templates/common/ragged.h."""

import torch
from torch import Tensor


def split_rows(name: str, offsets: Tensor, total: int, in_use: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The first row and the number of rows of each request, on the CPU.

    A request that ends where it starts, or earlier, is padding. So is one that is not `in_use`.
    """
    offsets = offsets.cpu().long()
    begins, ends = offsets[:-1], offsets[1:]
    has_rows = ends > begins if in_use is None else (ends > begins) & in_use
    values, runs = torch.unique_consecutive(offsets, return_inverse=True)
    before = values[(runs[:-1] - 1).clamp(min=0)]
    is_bad = (begins < 0) | (ends > total) | ((begins < before) & (before <= total))
    for request in (has_rows & is_bad).nonzero().flatten().tolist():
        raise ValueError(
            f"{name} gives request {request} the rows from {int(begins[request])} to {int(ends[request])}, "
            f"but needs to give it rows of its own, within the tensor's {total}"
        )
    return begins * has_rows, (ends - begins) * has_rows
