"""SGLang's trees of drafts and spans of images, in attngen's forms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def trees_of_full_mask(mask: Tensor, prefix_lens: Tensor, drafts: int) -> Tensor:
    """Cuts `[batch, drafts, drafts]` out of a flat mask, whose rows each span a prefix and its drafts.

    Requests that pad the batch lie past the mask's end, and get junk.
    """
    row_lens = (prefix_lens + drafts)[:, None, None]
    first_rows = (row_lens.cumsum(0) - row_lens) * drafts
    numbers = torch.arange(drafts, device=mask.device)
    places = first_rows + (numbers[:, None] + 1) * row_lens - drafts + numbers
    return mask[places.clamp_(max=len(mask) - 1)]


def tree_bits(trees: Tensor) -> Tensor:
    """bool `[batch, drafts, drafts]` as a `tree_mask` of ragged queries."""
    rows = torch.nn.functional.pad(trees.flatten(0, 1).int(), (0, -trees.shape[-1] % 32))
    shifts = torch.arange(32, dtype=torch.int32, device=trees.device)
    return (rows.view(len(rows), -1, 32) << shifts).sum(-1, dtype=torch.int32)


def image_ranges(inputs: Sequence[Any], prefix_lens: Sequence[int], q_lens: Sequence[int]) -> Tensor | None:
    """The `key_ranges` that show each token of an image all of it that this step holds, if there is one."""
    ranges, first_row = torch.zeros(sum(q_lens), 2, dtype=torch.int32), 0
    for request, prefix, queries in zip(inputs, prefix_lens, q_lens, strict=True):
        images = [item for item in request.mm_items if item.is_image()] if request else []
        for first, last in (span for image in images for span in image.offsets):
            begin, end = max(first, prefix), min(last + 1, prefix + queries)
            if begin < end:
                ranges[first_row + begin - prefix : first_row + end - prefix] = torch.tensor([begin, end])
        first_row += queries
    return ranges if ranges.any() else None
