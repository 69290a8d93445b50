"""The indexer's quantize, append and gather in plain PyTorch."""

import torch
from torch import Tensor

from attngen._checks import ANY_INDEX, INDEX, REAL, expect, expect_device, expect_tensors, expect_within

from . import _index_formats as formats
from ._index_formats import Format, Pair
from ._page_map import PageMap, Slots, as_bytes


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

    rows, slots = place_new_keys(k, cache, page_table, kv_lens, slot_mapping, cu_seqlens_q)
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
    rows, slots = find_cached_keys(cache, page_table, cu_seqlens_k, tokens)
    for packed, found in zip((values, scales), formats.read_slots(cache, slots, format), strict=True):
        as_bytes(packed).zero_()[rows] = as_bytes(found)
    return values, scales


def new_gathered(cache: Tensor, tokens: int, format: Format) -> Pair:
    expect_tensors(cache=cache)
    if cache.ndim != 4 or cache.shape[3] <= formats.SCALE_BYTES:
        raise ValueError(f"cache must have shape [pages, page_size, 1, bytes + 4], got {list(cache.shape)}")
    if not isinstance(tokens, int | torch.SymInt) or tokens < 0:
        raise ValueError(f"tokens must be an integer of at least 0, got {tokens!r}")
    dim = (cache.shape[3] - formats.SCALE_BYTES) * formats.channels_per_byte(format)
    return formats.new_pair(cache, (tokens,), dim, format)


def place_new_keys(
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
        offsets = torch.arange(len(k) + 1, device=k.device) * k.shape[1:-1].numel()
    else:
        offsets = _checked_offsets("cu_seqlens_q", cu_seqlens_q, len(k))
    rows, sequences = _rows_within(offsets)
    if slot_mapping is not None:
        expect("slot_mapping", slot_mapping, ANY_INDEX, k.shape[:-1])
        mapped = slot_mapping.flatten()[rows].long()
        expect_within("slot_mapping", mapped, -1, pages * page_size)
        written = mapped >= 0
        return rows[written], (mapped[written] // page_size, mapped[written] % page_size)
    assert page_table is not None and kv_lens is not None
    page_map = page_map_of(cache, page_table, len(offsets) - 1)
    expect("kv_lens", kv_lens, INDEX, (len(page_table),))
    expect_within("kv_lens", kv_lens, 0)
    tokens = kv_lens[sequences] - (offsets[sequences + 1] - rows)
    written = tokens >= 0
    return rows[written], page_map.slots(sequences[written], tokens[written], "kv_lens")


def find_cached_keys(
    cache: Tensor, page_table: Tensor, cu_seqlens_k: Tensor, tokens: int
) -> tuple[Tensor, Slots]:
    """The rows that `gather` fills, and their slots. Refuses what is out of range."""
    offsets = _checked_offsets("cu_seqlens_k", cu_seqlens_k, tokens)
    rows, sequences = _rows_within(offsets)
    page_map = page_map_of(cache, page_table, len(offsets) - 1)
    return rows, page_map.slots(sequences, rows - offsets[sequences], "cu_seqlens_k")


def page_map_of(cache: Tensor, page_table: Tensor, batch: int) -> PageMap:
    page_map = PageMap(page_table, None, 0, 0, cache.shape[0], cache.shape[1])
    page_map.check(batch)
    return page_map


def _checked_offsets(name: str, offsets: Tensor, tokens: int) -> Tensor:
    expect(name, offsets, INDEX, ("batch + 1",))
    if len(offsets) == 0:
        raise ValueError(f"{name} must have batch + 1 offsets, got none")
    expect_within(name, offsets, 0, tokens + 1)
    expect_within(f"the steps of {name}", offsets.diff(), 0)
    return offsets.long()


def _rows_within(offsets: Tensor) -> tuple[Tensor, Tensor]:
    sequences = torch.repeat_interleave(offsets.diff())
    return offsets[0] + torch.arange(len(sequences), device=offsets.device), sequences
