"""The pool that a layer's settings call for: a new one, and the layer's views of a given one."""

from dataclasses import replace

import torch
from torch import Tensor

from attngen._core.checks import REAL, expect, refuse_given, require_count, require_type
from attngen._core.formats import FP8, NVFP4_BLOCK
from attngen._layer.pool import KVPool, allocate_pages
from attngen._layer.settings import Settings


def new_pool(
    layer: Settings,
    pages: int,
    page_size: int,
    layers: int,
    secondary_pages: int,
    compressed_pages: int,
    sequences: int,
    device: torch.device | str | int | None,
) -> KVPool:
    for name, count in (("pages", pages), ("page_size", page_size), ("layers", layers)):
        require_count(name, count)
    require_count("secondary_pages", secondary_pages, 0)
    place, page = torch.empty(0, device=device).device, (layers, page_size)
    if layer.compressor is None:
        counts = {"compressed_pages": compressed_pages or None, "sequences": sequences or None}
        refuse_given("needs a compressor", **counts)
        return _allocate(layer, pages, secondary_pages, *page, place, layer.indexer is not None)
    require_count("compressed_pages", compressed_pages)
    require_count("sequences", sequences)
    shape = sequences, layers, layer._state_slots, sum(layer._state_widths)
    return replace(
        _allocate(layer, pages, secondary_pages, *page, place, False),
        compressed=_allocate(layer, compressed_pages, 0, *page, place, layer.indexer is not None),
        states=torch.empty(shape, dtype=torch.promote_types(layer.dtype, torch.float32), device=place),
    )


def caches(layer: Settings, pool: KVPool) -> list[Tensor]:
    require_type("pool", pool, KVPool)
    if layer.compressor is None:
        return _views(layer, "pool", pool, layer.indexer is not None)
    if pool.compressed is None or pool.states is None:
        raise ValueError("pool must have compressed and states, for a layer with a compressor")
    views = _views(layer, "pool", pool, False)
    views += _views(layer, "pool.compressed", pool.compressed, layer.indexer is not None)
    expect("pool.states", pool.states, REAL, ("sequences", "layers", "slots", sum(layer._state_widths)))
    return [*views, pool.states[:, layer.index or 0, :, None]]


def _views(layer: Settings, name: str, pool: KVPool, is_indexed: bool) -> list[Tensor]:
    parts, kv_heads, width = layer._stored_row
    shape = ("pages", "layers", parts, kv_heads, "page_size", width)
    expect(f"{name}.data", pool.data, (layer._cache_dtype,), shape)
    if layer._has_block_scales != (pool.block_scales is not None):
        raise ValueError(f"{name} must have block_scales for an NVFP4 cache, and for no other")
    if is_indexed != (pool.index_keys is not None):
        raise ValueError(f"{name} must have index_keys if an indexer chooses among its rows, and only then")
    if layer.index is None and pool.layers != 1:
        raise ValueError(f"index is needed, to tell which of the pool's {pool.layers} layers this is")
    return pool.caches(layer.index or 0)


def _allocate(
    layer: Settings,
    pages: int,
    secondary: int,
    layers: int,
    page_size: int,
    device: torch.device,
    is_indexed: bool,
) -> KVPool:
    *heads, width = layer._stored_row

    def allocate(heads: list[int], width: int, dtype: torch.dtype) -> Tensor:
        return allocate_pages(pages, secondary, (layers, *heads, page_size, width), dtype, device)

    return KVPool(
        allocate(heads, width, layer._cache_dtype),
        block_scales=allocate(heads, 2 * width // NVFP4_BLOCK, FP8) if layer._has_block_scales else None,
        secondary_pages=secondary,
        index_keys=allocate([1, 1], *layer._index_row) if is_indexed else None,
    )
