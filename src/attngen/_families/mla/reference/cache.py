"""Writes new tokens into a latent cache, and reads cached ones back."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import REAL, expect, expect_within, require_count, require_positive, require_tensor
from attngen._core.declared import checked
from attngen._core.page_map import PageMap
from attngen._families.cache.reference.placement import place
from attngen._families.cache.reference.rotation import Rotation, with_rope_unpacked
from attngen._families.mla.reference.rows import (
    PACKED_LATENT,
    check_cache,
    check_format,
    read_slots,
    width_of,
    write_rows,
)
from attngen._families.mla.reference.v4_rows import ScalesAfter, layout_of, with_layout_unpacked
from attngen_families.mla.mla_cache import MlaAppend, MlaLoad


def append(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    cache_scale: Tensor | None = None,
    q_pe: Tensor | None = None,
    q_pe_out: Tensor | None = None,
    k_pe_out: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    positions: Tensor | None = None,
    scales_after: ScalesAfter | None = None,
) -> Tensor | None:
    """`attngen.mla.append` in plain PyTorch."""
    write(**with_layout_unpacked(with_rope_unpacked(dict(locals()))))
    return q_pe if q_pe_out is None else q_pe_out


def write(**arguments: Any) -> None:
    call = checked(MlaAppend, arguments)
    latent, cache, q_pe = call.latent, call.cache, call.q_pe
    k_pe = (latent[..., :0] if call.k_pe is None else call.k_pe)[..., None, :]  # as one head
    check_cache("cache", cache, latent.dtype, latent.shape[-1] + k_pe.shape[-1], layout_of(call))
    check_format(cache, call.cache_scale, latent.shape[-1], k_pe.shape[-1])
    rotation = None if call.rope_cos is None else Rotation.of(call, k_pe)
    placement = place(call, cache, call.q_lens)
    if placement.written.any():
        require_positive("cache_scale", call.cache_scale)
    if not len(placement.rows):
        return

    tokens = torch.unravel_index(placement.rows, latent.shape[:-1])
    keys = k_pe[tokens]
    if rotation is not None:
        positions = rotation.positions_of(placement.rows, placement.numbers, placement.skipped)
        keys = rotation.apply(keys, positions)
        if q_pe is not None:
            (q_pe if call.q_pe_out is None else call.q_pe_out)[tokens] = rotation.apply(
                q_pe[tokens], positions
            )
        if call.k_pe_out is not None:
            call.k_pe_out[tokens] = keys[:, 0]
    rows = torch.cat([latent[tokens], keys[:, 0]], -1)[placement.written]
    write_rows(cache, placement.slots, rows, call.cache_scale, layout_of(call))


def load(
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    count: int,
    start: int = 0,
    dtype: torch.dtype | None = None,
    cache_scale: Tensor | None = None,
    out: Tensor | None = None,
    scales_after: ScalesAfter | None = None,
) -> tuple[Tensor, Tensor]:
    """`attngen.mla.load` in plain PyTorch."""
    out, cu_seqlens = new_results(cache, kv_lens, start, count, dtype, out)
    read(**with_layout_unpacked(dict(locals())))
    return out, cu_seqlens


def read(**arguments: Any) -> None:
    call = checked(MlaLoad, arguments)
    cache, out = call.cache, call.out
    check_cache("cache", cache, out.dtype, call.size.width, layout_of(call))
    check_format(cache, call.cache_scale, PACKED_LATENT, call.size.width - PACKED_LATENT)
    slots, offsets = slots_in_range(cache, call.page_table, call.kv_lens, call.start, call.size.count)
    out[: len(slots)] = read_slots(cache, slots, call.cache_scale, out.dtype, layout_of(call))
    out[len(slots) :] = 0
    call.cu_seqlens.copy_(offsets)
    if call.cu_seqlens_q is not None and call.narrowed_q is not None:
        met, sequences = offsets.diff().nonzero()[:, 0], torch.arange(len(offsets), device=offsets.device)
        call.narrowed_q[:] = call.cu_seqlens_q[sequences.clamp(met[0], met[-1] + 1)] if len(met) else 0


def new_results(
    cache: Tensor, kv_lens: Tensor, start: int, count: int, dtype: torch.dtype | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Checks the range of a load, and gives the rows and the offsets that it fills."""
    require_count("start", start, 0)
    require_count("count", count, 0)
    if require_tensor("cache", cache).ndim != 4:
        raise ValueError(f"cache has shape {list(cache.shape)}, but needs [pages, page_size, 1, width]")
    if dtype is not None and dtype not in REAL:
        raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, got {dtype}")
    if out is None:
        dtype = dtype or (cache.dtype if cache.dtype in REAL else torch.bfloat16)
        out = cache.new_empty(count, width_of(cache), dtype=dtype)
    else:
        expect("out", out, REAL if dtype is None else (dtype,), (count, width_of(cache)))
    return out, require_tensor("kv_lens", kv_lens).new_empty(kv_lens.numel() + 1, dtype=torch.int32)


def slots_in_range(
    cache: Tensor, page_table: Tensor, kv_lens: Tensor, start: int = 0, count: int = 2**31 - 1
) -> tuple[Tensor, Tensor]:
    """The slots of those tokens of the sequences, laid end to end, and each sequence's offset among them.

    Refuses lengths and pages that are out of range. A length of 0 or less is padding.
    """
    page_map = PageMap.of(cache, page_table)
    kv_lens = kv_lens.clamp(min=0)
    expect_within("kv_lens", kv_lens, 0, page_map.capacity + 1)
    firsts = torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)) - start
    offsets = firsts.clamp(0, count)
    sequences = torch.repeat_interleave(offsets.diff())
    tokens = torch.arange(len(sequences), device=cache.device) - firsts[sequences]
    pages, places = page_map.slots(sequences, tokens, "kv_lens")
    return pages * page_map.page_size + places, offsets.int()
