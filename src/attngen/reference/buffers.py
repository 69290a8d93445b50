"""`attngen.buffers` in plain PyTorch."""

from attngen._families.cache.reference.buffers import (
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
