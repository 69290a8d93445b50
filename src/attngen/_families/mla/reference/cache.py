"""Writes new tokens into a latent cache, and reads cached ones back."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import (
    INDEX,
    REAL,
    expect,
    expect_device,
    expect_tensors,
    expect_within,
    require_count,
    require_positive,
    require_type,
)
from attngen._core.overlap import is_same_view, require_apart
from attngen._core.page_map import PageMap, as_bytes
from attngen._families.cache.reference.append_problem import AppendProblem
from attngen._families.mla.reference.rows import (
    PACKED_LATENT,
    check_cache,
    check_format,
    encode_rows,
    read_slots,
    width_of,
)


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
) -> Tensor | None:
    """`attngen.mla.append` in plain PyTorch."""
    problem = _checked_append(**locals())
    placement, rotation = problem.place(), problem.rotation
    q_pe_out = q_pe if q_pe_out is None else q_pe_out
    if placement.written.any():
        require_positive("cache_scale", cache_scale)
    if not len(placement.rows):
        return q_pe_out

    tokens = torch.unravel_index(placement.rows, latent.shape[:-1])
    keys = problem.k[tokens]
    if rotation is not None and placement.positions is not None:
        keys = rotation.apply(keys, placement.positions)
        if q_pe is not None and q_pe_out is not None:
            q_pe_out[tokens] = rotation.apply(q_pe[tokens], placement.positions)
        if k_pe_out is not None:
            k_pe_out[tokens] = keys[:, 0]
    rows = torch.cat([problem.v[tokens], keys], -1)[placement.written]
    as_bytes(cache)[placement.slots] = as_bytes(encode_rows(rows, cache.dtype, cache_scale))
    return q_pe_out


def _checked_append(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Tensor,
    cache_scale: Tensor | None,
    q_pe: Tensor | None,
    q_pe_out: Tensor | None,
    k_pe_out: Tensor | None,
    **shared: Any,
) -> AppendProblem:
    """The call as an append_kv of one head, whose key is k_pe and whose value is the latent."""
    expect_tensors(latent=latent, cache=cache)
    rotated = {"q_pe": q_pe, "q_pe_out": q_pe_out, "k_pe_out": k_pe_out}
    expect_device(latent.device, k_pe=k_pe, cache=cache, cache_scale=cache_scale, **rotated, **shared)
    require_type("rope_interleaved", shared["rope_interleaved"], int)
    is_ragged, has_slots = shared["cu_seqlens_q"] is not None, shared["slot_mapping"] is not None
    batched = [] if is_ragged else [("batch", "tokens", "latent_dim")]
    expect("latent", latent, REAL, *batched, *[("tokens", "latent_dim")] * (is_ragged or has_slots))
    tokens = latent.shape[:-1]
    expect("k_pe", k_pe, (latent.dtype,), (*tokens, "rope_dim"))
    if shared["rope"] is not None and k_pe is None:
        raise ValueError("rope needs k_pe")
    if q_pe is None and q_pe_out is not None:
        raise ValueError("q_pe_out needs q_pe")
    for name, tensor in rotated.items():
        if tensor is not None and shared["rope"] is None:
            raise ValueError(f"{name} needs rope")
    if not has_slots and (shared["page_table"] is None or shared["kv_lens"] is None):
        raise ValueError("mla.append needs page_table and kv_lens, or slot_mapping")

    k_pe = latent[..., :0] if k_pe is None else k_pe
    latent_dim, rope_dim = latent.shape[-1], k_pe.shape[-1]
    check_cache("cache", cache, latent.dtype, latent_dim + rope_dim)
    check_format(cache, cache_scale, latent_dim, rope_dim)
    expect("k_pe_out", k_pe_out, (latent.dtype,), k_pe.shape)
    expect("q_pe", q_pe, (latent.dtype,), (*tokens, "heads", rope_dim))
    if q_pe is not None:
        expect("q_pe_out", q_pe_out, (latent.dtype,), q_pe.shape)
    absent: dict[str, Any] = dict.fromkeys(field.name for field in fields(AppendProblem))
    own: dict[str, Any] = {"k": k_pe[..., None, :], "v": latent[..., None, :], "k_cache": cache}
    problem = AppendProblem(**absent | own | shared)
    problem.check_placement()
    _check_overlaps(latent, k_pe, cache, q_pe, q_pe if q_pe_out is None else q_pe_out, k_pe_out)
    return problem


def _check_overlaps(
    latent: Tensor,
    k_pe: Tensor,
    cache: Tensor,
    q_pe: Tensor | None,
    q_pe_out: Tensor | None,
    k_pe_out: Tensor | None,
) -> None:
    """q_pe and k_pe may each be rotated in place."""
    require_apart("cache", cache, latent=latent, k_pe=k_pe, q_pe=q_pe, q_pe_out=q_pe_out, k_pe_out=k_pe_out)
    other_q_pe = None if is_same_view(q_pe_out, q_pe) else q_pe
    other_k_pe = None if is_same_view(k_pe_out, k_pe) else k_pe
    name = "q_pe" if q_pe_out is q_pe else "q_pe_out"
    require_apart(name, q_pe_out, latent=latent, k_pe=k_pe, k_pe_out=k_pe_out, q_pe=other_q_pe)
    require_apart("k_pe_out", k_pe_out, latent=latent, q_pe=q_pe, k_pe=other_k_pe)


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
) -> tuple[Tensor, Tensor]:
    """`attngen.mla.load` in plain PyTorch."""
    expect_tensors(cache=cache, page_table=page_table, kv_lens=kv_lens)
    expect_device(cache.device, page_table=page_table, kv_lens=kv_lens, cache_scale=cache_scale, out=out)
    out = new_rows(cache, start, count, dtype, out)
    width = out.shape[1]
    check_cache("cache", cache, out.dtype, width)
    check_format(cache, cache_scale, PACKED_LATENT, width - PACKED_LATENT)
    expect("kv_lens", kv_lens, INDEX, ("batch",))
    expect("page_table", page_table, INDEX, (len(kv_lens), "pages"))
    require_apart("out", out, cache=cache, page_table=page_table, kv_lens=kv_lens, cache_scale=cache_scale)

    slots, cu_seqlens = slots_in_range(cache, page_table, kv_lens, start, count)
    out[: len(slots)] = read_slots(cache, slots, cache_scale, out.dtype)
    out[len(slots) :] = 0
    return out, cu_seqlens


def new_rows(cache: Tensor, start: int, count: int, dtype: torch.dtype | None, out: Tensor | None) -> Tensor:
    """Checks the range of a load, and gives the tensor that it fills."""
    require_count("start", start, 0)
    require_count("count", count, 0)
    if cache.ndim != 4:
        raise ValueError(f"cache has shape {list(cache.shape)}, but needs [pages, page_size, 1, width]")
    if dtype is not None and dtype not in REAL:
        raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, got {dtype}")
    if out is None:
        dtype = dtype or (cache.dtype if cache.dtype in REAL else torch.bfloat16)
        return cache.new_empty(count, width_of(cache), dtype=dtype)
    expect("out", out, REAL if dtype is None else (dtype,), (count, width_of(cache)))
    return out


def slots_in_range(
    cache: Tensor, page_table: Tensor, kv_lens: Tensor, start: int = 0, count: int = 2**31 - 1
) -> tuple[Tensor, Tensor]:
    """The slots of those tokens of the sequences, laid end to end, and each sequence's offset among them.

    Refuses lengths and pages that are out of range. A length of 0 or less is padding.
    """
    page_map = PageMap(page_table, None, 0, 0, *cache.shape[:2])
    kv_lens = kv_lens.clamp(min=0)
    expect_within("kv_lens", kv_lens, 0, page_map.capacity + 1)
    firsts = torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)) - start
    offsets = firsts.clamp(0, count)
    sequences = torch.repeat_interleave(offsets.diff())
    tokens = torch.arange(len(sequences), device=cache.device) - firsts[sequences]
    pages, places = page_map.slots(sequences, tokens, "kv_lens")
    return pages * page_map.page_size + places, offsets.int()
