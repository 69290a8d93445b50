"""The indexer's quantize, append and gather in plain PyTorch."""

import torch
from torch import Tensor

from attngen._core.checks import ANY_INDEX, INDEX, REAL, expect, expect_device, expect_tensors, expect_within
from attngen._core.page_map import PageMap, Slots, as_bytes
from attngen._core.ragged_rows import ragged_rows
from attngen._families.indexer.reference import formats
from attngen._families.indexer.reference.checks import expect_own_memory, expect_size
from attngen._families.indexer.reference.formats import Format, Pair


def quantize(x: Tensor, *, format: Format = "fp8") -> Pair:
    expect_tensors(x=x)
    formats.channels_per_byte(format)
    expect("x", x, REAL, ("rows", "dim"), ("tokens", "heads", "dim"), ("batch", "tokens", "heads", "dim"))
    formats.expect_dim("x", x.shape[-1])
    return formats.encode(x, format)


def dequantize(pair: Tensor | tuple[Tensor, Tensor | None], *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The real values of what `quantize` or `gather` returned."""
    values, scales = formats.unpack_pair("pair", pair)
    formats.expect_pair("pair", values, scales, *["..."] * (values.ndim - 1))
    return formats.decode(values, scales, dtype)


def append(
    k: Tensor,
    cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> None:
    expect_tensors(k=k, cache=cache)
    placement = {"page_table": page_table, "kv_lens": kv_lens, "slot_mapping": slot_mapping}
    expect_device(k.device, cache=cache, cu_seqlens_q=cu_seqlens_q, **placement)
    if [value is None for value in placement.values()] not in ([False, False, True], [True, True, False]):
        raise ValueError("append needs either page_table and kv_lens, or slot_mapping")
    is_ragged = cu_seqlens_q is not None or (slot_mapping is not None and k.ndim == 2)
    expect("k", k, REAL, ("tokens", "dim") if is_ragged else ("batch", "tokens", "dim"))
    dim = k.shape[-1]
    formats.expect_dim("k", dim)
    format: Format = "fp4" if cache.shape[-1:] == (dim // 2 + formats.SCALE_BYTES,) else "fp8"
    formats.expect_cache(cache, dim // formats.channels_per_byte(format))
    expect_own_memory("cache", cache, k=k, cu_seqlens_q=cu_seqlens_q, **placement)

    rows, slots = _place_new_keys(k, cache, page_table, kv_lens, slot_mapping, cu_seqlens_q)
    values, scales = formats.encode(k.detach().flatten(0, -2)[rows], format)
    cached_values, cached_scales = formats.page_views(cache)
    cached_values[slots] = as_bytes(values)
    cached_scales[slots] = scales.view(torch.uint8).view(-1, formats.SCALE_BYTES)


def gather(
    cache: Tensor, page_table: Tensor, cu_seqlens_k: Tensor, tokens: int, *, format: Format = "fp8"
) -> Pair:
    values, scales = new_gathered(cache, tokens, format)
    expect_tensors(page_table=page_table, cu_seqlens_k=cu_seqlens_k)
    expect_device(cache.device, page_table=page_table, cu_seqlens_k=cu_seqlens_k)
    formats.expect_dim("cache", values.shape[-1] * formats.channels_per_byte(format))
    formats.expect_cache(cache, values.shape[-1])
    rows, slots = _find_cached_keys(cache, page_table, cu_seqlens_k, tokens)
    for packed, found in zip((values, scales), formats.read_slots(cache, slots, format), strict=True):
        as_bytes(packed).zero_()[rows] = as_bytes(found)
    return values, scales


def new_gathered(cache: Tensor, tokens: int, format: Format) -> Pair:
    expect_tensors(cache=cache)
    if cache.ndim != 4 or cache.shape[3] <= formats.SCALE_BYTES:
        raise ValueError(f"cache must have shape [pages, page_size, 1, bytes + 4], got {list(cache.shape)}")
    expect_size("tokens", tokens)
    dim = (cache.shape[3] - formats.SCALE_BYTES) * formats.channels_per_byte(format)
    return formats.new_pair(cache, (tokens,), dim, format)


def _place_new_keys(
    k: Tensor,
    cache: Tensor,
    page_table: Tensor | None,
    kv_lens: Tensor | None,
    slot_mapping: Tensor | None,
    cu_seqlens_q: Tensor | None,
) -> tuple[Tensor, Slots]:
    """The rows of `k` that are written, and their slots. Refuses what is out of range."""
    pages, page_size = cache.shape[:2]
    if cu_seqlens_q is None:
        counts = torch.full((len(k),), k.shape[1:-1].numel(), device=k.device)
        firsts = counts.cumsum(0) - counts
    else:
        firsts, counts = _ragged_rows("cu_seqlens_q", cu_seqlens_q, len(k))
    sequences, places = _tokens_of(counts)
    rows = firsts[sequences] + places
    if slot_mapping is not None:
        expect("slot_mapping", slot_mapping, ANY_INDEX, k.shape[:-1])
        mapped = slot_mapping.flatten()[rows].long()
        expect_within("slot_mapping", mapped, -1, pages * page_size)
        written = mapped >= 0
        return rows[written], (mapped[written] // page_size, mapped[written] % page_size)
    assert page_table is not None and kv_lens is not None
    page_map = page_map_of(cache, page_table, len(counts))
    expect("kv_lens", kv_lens, INDEX, (len(page_table),))
    tokens = (kv_lens - counts)[sequences] + places
    written = tokens >= 0
    return rows[written], page_map.slots(sequences[written], tokens[written], "kv_lens")


def _find_cached_keys(
    cache: Tensor, page_table: Tensor, cu_seqlens_k: Tensor, tokens: int
) -> tuple[Tensor, Slots]:
    """The rows that `gather` fills, and their slots. Refuses what is out of range."""
    firsts, counts = _ragged_rows("cu_seqlens_k", cu_seqlens_k, tokens)
    sequences, places = _tokens_of(counts)
    page_map = page_map_of(cache, page_table, len(counts))
    return firsts[sequences] + places, page_map.slots(sequences, places, "cu_seqlens_k")


def page_map_of(cache: Tensor, page_table: Tensor, batch: int) -> PageMap:
    page_map = PageMap(page_table, None, 0, 0, cache.shape[0], cache.shape[1])
    page_map.check(batch)
    return page_map


def _ragged_rows(name: str, offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    expect(name, offsets, INDEX, ("batch + 1",))
    if len(offsets) == 0:
        raise ValueError(f"{name} must have batch + 1 offsets, got none")
    return ragged_rows(name, offsets, tokens)


def _tokens_of(counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its place among that one's rows."""
    sequences = torch.repeat_interleave(counts)
    return sequences, torch.arange(len(sequences), device=counts.device) - (counts.cumsum(0) - counts)[
        sequences
    ]
