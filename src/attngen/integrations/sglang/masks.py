"""SGLang's trees of drafts and spans of images, in attngen's forms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen.integrations.sglang.memory import Buffers


def copy_trees(mask: Tensor, prefix_lens: Tensor, trees: Tensor, buffers: Buffers) -> None:
    """Cuts `[batch, drafts, drafts]` out of a flat mask, whose rows each span a prefix and its drafts.

    Requests that pad the batch lie past the mask's end, and get junk.
    """
    drafts = trees.shape[1]
    row_lens = buffers.copy("mask row", prefix_lens).add_(drafts)
    numbers = buffers.numbers("drafts", drafts)
    earlier_lens = buffers.offsets("mask rows", row_lens)[:-1, None, None]
    places = buffers.copy("places", earlier_lens.expand_as(trees), torch.int64)
    places.mul_(drafts).addcmul_(numbers[:, None], row_lens[:, None, None])
    places.add_(row_lens.sub_(drafts)[:, None, None]).add_(numbers)
    torch.take(mask, places.clamp_(max=len(mask) - 1), out=trees)


def tree_bits(trees: Tensor, buffers: Buffers) -> Tensor:
    """bool `[batch, drafts, drafts]` as a `tree_mask` of ragged queries."""
    rows = trees.flatten(0, 1)
    words = -(-rows.shape[1] // 32)
    bits = buffers.take("tree bits", len(rows), words, 32).zero_()
    bits.flatten(1)[:, : rows.shape[1]] = rows
    bits <<= buffers.numbers("shifts", 32)
    return torch.sum(bits, -1, dtype=torch.int32, out=buffers.take("tree", len(rows), words))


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
