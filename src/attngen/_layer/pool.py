"""The paged cache of several layers."""

import math
from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor

from attngen import buffers
from attngen._core.checks import ANY_INDEX, INDEX, REAL, expect, require_count, require_tensor, require_type
from attngen._core.page_map import as_bytes
from attngen._core.several_launches import later, several_launches
from attngen._layer import host_pages

_OFFSET_BITS = 2**31 - 1  # of a block offset; the sign selects the secondary pool


@dataclass(frozen=True, eq=False)
class KVPool:
    """Pages that each hold `page_size` tokens of every layer. `AttentionLayer.new_pool` makes one.

    Args:
        data: `[pages, layers, 2, kv_heads, page_size, dim]`, keys before values, with any strides that the
            operations take. Latent attention has 1 in place of the 2.
        block_scales: For NVFP4, the same with a last axis of dim / 16.
        secondary_pages: How many of the last pages are the secondary pool.
        index_keys: For an indexer, `[pages, layers, 1, 1, page_size, width]`: a key for each row of `data`.
        compressed: For a compressor, the pool of its rows, and of any `RowIndexer`'s keys.
        states: For a compressor, float32 `[sequences, layers, slots, width]`: its unfinished groups.
    """

    data: Tensor
    _: KW_ONLY
    block_scales: Tensor | None = None
    secondary_pages: int = 0
    index_keys: Tensor | None = None
    compressed: "KVPool | None" = None
    states: Tensor | None = None
    # By layer: whether tokens were evicted, so that a token's number no longer tells its position.
    _is_compacted: list[bool] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        shape = require_tensor("data", self.data).shape
        if len(shape) != 6 or shape[2] not in (1, 2):
            raise ValueError(
                f"data must have shape [pages, layers, 2 or 1, kv_heads, page_size, dim], got {list(shape)}"
            )
        expect("block_scales", self.block_scales, (torch.float8_e4m3fn, torch.uint8), (*shape[:-1], "blocks"))
        expect("index_keys", self.index_keys, (*REAL, torch.uint8), (*shape[:2], 1, 1, shape[4], "width"))
        expect(
            "states", self.states, (torch.float32, torch.float64), ("sequences", shape[1], "slots", "width")
        )
        if self.compressed is not None:
            require_type("compressed", self.compressed, KVPool)
        require_count("secondary_pages", self.secondary_pages, 0)
        if self.secondary_pages > shape[0]:
            raise ValueError(f"secondary_pages is {self.secondary_pages}, but data has {shape[0]} pages")
        object.__setattr__(self, "_is_compacted", [False] * shape[1])

    @property
    def primary_pages(self) -> int:
        return self.data.shape[0] - self.secondary_pages

    @property
    def layers(self) -> int:
        return self.data.shape[1]

    @property
    def page_size(self) -> int:
        return self.data.shape[4]

    def caches(self, layer: int | None = None) -> list[Tensor]:
        """Views `[2 or 1, pages, page_size, kv_heads, dim]` of a layer's data, block scales and index keys.

        Without `layer`, they have a first axis of layers. `move_kv` and `compact_kv` take either list.
        """
        if layer is None:
            return [tensor.permute(1, 2, 0, 4, 3, 5) for tensor in self._tensors()]
        if not 0 <= layer < self.layers:
            raise ValueError(f"the layer's index is {layer}, but the pool has {self.layers} layers")
        return [tensor.select(1, layer).permute(1, 0, 3, 2, 4) for tensor in self._tensors()]

    @several_launches
    def copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        """Copies whole pages, within a pool or between the two. All are read before any is written.

        A pair with a negative page is skipped. One with a page past the pool is a bad value, and is dropped.
        """
        expect("sources", require_tensor("sources", sources), ANY_INDEX, ("pages",))
        expect("targets", require_tensor("targets", targets), ANY_INDEX, sources.shape)
        if not sources.shape[0]:
            return
        in_use = (sources >= 0) & (targets.to(sources.device) >= 0)
        for name, pages in (("sources", sources), ("targets", targets)):
            self._require_pages(name, pages.where(in_use.to(pages.device), -1))
        later(lambda: self._copy_pages(sources.to(self.data.device), targets.to(self.data.device)))

    def page_table(self, block_offsets: Tensor) -> Tensor:
        """Turns TensorRT-LLM's `[batch, 2, blocks]` offsets into this pool into a page table.

        An offset that starts no page of its part of the pool gives -1, which is a bad value if it is used.
        """
        expect("block_offsets", require_tensor("block_offsets", block_offsets), INDEX, ("batch", 2, "blocks"))
        offsets = block_offsets[:, 0]
        blocks, blocks_per_page = offsets & _OFFSET_BITS, self.layers * self.data.shape[2]
        pages, is_secondary = blocks // blocks_per_page, offsets < 0
        is_in_pool = torch.where(is_secondary, pages < self.secondary_pages, pages < self.primary_pages)
        pages = torch.where(is_secondary, pages + self.primary_pages, pages)
        return pages.where(is_in_pool & (blocks % blocks_per_page == 0), -1)

    def _require_pages(self, name: str, pages: Tensor) -> None:
        count = self.data.shape[0]
        if pages.is_cpu and not torch.compiler.is_compiling():
            if (last := int(pages.max())) >= count:
                raise ValueError(f"{name} must name pages of the pool, which has {count}, got {last}")
        else:  # only a kernel can report one, and this one reads a byte for each
            buffers.gather_batch(pages.new_empty(count, 1, dtype=torch.uint8), pages)

    def _copy_pages(self, sources: Tensor, targets: Tensor) -> None:
        """No shape may depend on values, so a dropped pair repeats a good one, or copies page 0 to itself."""
        pairs = torch.stack([sources.long(), targets.long()])
        is_good = ((pairs >= 0) & (pairs < self.data.shape[0])).all(0)
        stand_in = pairs.where(is_good, 0).index_select(1, is_good.int().argmax(0, keepdim=True))
        sources, targets = pairs.where(is_good, stand_in)
        for tensor in map(as_bytes, self._tensors()):
            tensor[targets] = tensor[sources]

    def _tensors(self) -> list[Tensor]:
        return [x for x in (self.data, self.block_scales, self.index_keys) if x is not None]


def allocate_pages(
    primary: int, secondary: int, page: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    if not secondary or device.type != "cuda":
        return torch.empty(primary + secondary, *page, dtype=dtype, device=device)
    page_bytes = math.prod(page) * dtype.itemsize
    return (
        host_pages.allocate(primary * page_bytes, secondary * page_bytes, device).view(dtype).view(-1, *page)
    )
