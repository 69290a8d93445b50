"""Fills and copies between the batch buffers of a serving engine, for any dtype and size.

Every function writes in place, checks its arguments first, and raises ValueError if one is wrong. Slots,
offsets and sizes are int32 or int64 tensors, which are read on the device. One that leads outside its tensor
is a bad value: see `attngen.check`.
"""

from attngen._families.cache.buffers import (
    copy_batch,
    fill,
    fill_batch,
    gather_batch,
    merge_logits,
    scatter_beams,
    tile_beams,
)

__all__ = [
    "copy_batch",
    "fill",
    "fill_batch",
    "gather_batch",
    "merge_logits",
    "scatter_beams",
    "tile_beams",
]
