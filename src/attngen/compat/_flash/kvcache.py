"""`flash_attn_with_kvcache`: appends new tokens to a cache, then attends over it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attngen._core.arguments import Arguments
from attngen._core.checks import LENGTH_LIMIT, require_tensor
from attngen._core.formats import FP8, quantize_fp8
from attngen._core.several_launches import later, several_launches
from attngen._families.cache.append_kv import APPEND_KV
from attngen._families.cache.rotate import rotate
from attngen.compat._flash.attend import attend, check_inputs, finish, launch, read_queries
from attngen.compat._flash.direct import attend_directly, direct_sequences
from attngen.compat._flash.options import Options
from attngen.compat._flash.sequences import Tokens, per_sequence
from attngen.compat._flash.tensors import (
    Result,
    check_heads,
    dense_rows,
    indices,
    needs_padding,
    padded,
    table,
    unpadded,
)


@dataclass(slots=True)
class Cache:
    k: Tensor
    v: Tensor
    seqlens: Tensor | int | None  # before the new tokens, and counting the padding on the left
    batch_idx: Tensor | None
    leftpad: Tensor | None
    page_table: Tensor | None


@dataclass(slots=True)
class NewTokens:
    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    offsets: Tensor | None = None
    first_positions: Tensor | None = None


@dataclass(slots=True)
class _Slots:
    pages: Tensor | None
    starts: Tensor | None
    before: Tensor  # where each sequence ends without its new tokens
    ends: Tensor


def attend_cache(
    q: Tensor,
    cache: Cache,
    new: NewTokens,
    options: Options,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
) -> Result:
    if result := _attend_directly(q, cache, new, options, cu_seqlens_q, max_seqlen_q):
        return result
    check_inputs(q, cache.k, cache.v, options, ragged_q=cu_seqlens_q is not None, suffix="_cache")
    queries = read_queries(q, cu_seqlens_q, max_seqlen_q)
    batch = queries.batch
    pages, starts = _page_table(cache, batch), indices("cache_leftpad", cache.leftpad, batch)
    k, v = cache.k, cache.v
    rows, slots, _, dim = k.shape
    capacity = slots * (1 if pages is None else pages.shape[1])
    before = _sequence_ends(cache.seqlens, capacity, queries, batch)
    if pages is None and rows > batch:
        k, v = k[:batch], v[:batch]
    if new.k is None and new.v is None:
        if new.cos is not None or new.sin is not None:
            raise ValueError("rotary_cos and rotary_sin need new k and v, got none")
        keys = Tokens(k, None, _lengths(before, starts), capacity)
        return attend(queries, keys, v, options, pages, starts, options.unsplit)

    if q.dtype == FP8:
        new = _widened(new)
    dim_v = v.shape[-1]
    added = _read_new_keys(new, cache, batch, dim, dim_v)
    counts = added.lengths()
    if isinstance(cache.seqlens, int) and isinstance(counts, int):
        if cache.seqlens + counts > capacity:
            raise ValueError(
                f"cache_seqlens and the new keys must fit {capacity} slots, got {cache.seqlens} + {counts}"
            )
        ends = before + counts
    else:
        ends = before.clamp_max(LENGTH_LIMIT).add_(counts)  # or junk could wrap around, and pass for padding
    keys = Tokens(k, None, _lengths(ends, starts), capacity)
    is_padded = needs_padding(dim, dim_v)
    step = _append_and_attend_padded if is_padded else _append_and_attend
    result = step(
        dense_rows(q), k, v, queries, keys, added, new, _Slots(pages, starts, before, ends), options
    )
    return finish(result, queries, keys, options, dim_v) if is_padded or options.return_lse else result


def _attend_directly(
    q: Tensor,
    cache: Cache,
    new: NewTokens,
    options: Options,
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
) -> Result | None:
    k, v, lengths, pages = cache.k, cache.v, cache.seqlens, cache.page_table
    if type(lengths) is not Tensor or cache.batch_idx is not None or cache.leftpad is not None:
        return None
    if pages is None and (type(k) is not Tensor or k.shape[:1] != lengths.shape):  # it has rows to spare
        return None
    given = direct_sequences(cu_seqlens_q, max_seqlen_q, lengths, pages, options)
    if options.unsplit:
        given["batch_invariant"] = True
    if new.k is new.v is new.cos is new.sin is None:
        return attend_directly(q, k, v, options, given)
    if not cu_seqlens_q is new.offsets is new.first_positions is None or is_compiling():
        return None

    ends = given["kv_lens"] = torch.empty_like(lengths)
    append: Arguments = {"k": new.k, "v": new.v, "k_cache": k, "v_cache": v}
    append["kv_lens"], append["kv_lens_out"] = lengths, ends
    if pages is not None:
        append["page_table"] = pages
    if new.cos is not None or new.sin is not None:
        if not type(q) is type(new.k) is Tensor or not _rotates_with_the_keys(q, new.k, options):
            return None
        append["rope_cos"], append["rope_sin"], append["rope_interleaved"] = new.cos, new.sin, new.interleaved
        append["q"] = q
        q = append["q_out"] = torch.empty_like(q)
    return attend_directly(q, k, v, options, given, append)


def _advances(q: Tensor, options: Options) -> bool:
    """Without a mask, all of a sequence's queries take its first new position."""
    is_masked = options.causal or options.right is not None or options.is_local()
    return is_masked or (q.ndim == 4 and q.shape[1] == 1)


def _rotates_with_the_keys(q: Tensor, new_k: Tensor, options: Options) -> bool:
    return _advances(q, options) and q.shape[:-2] == new_k.shape[:-2]


@several_launches
def _append_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tokens,
    keys: Tokens,
    added: Tokens,
    new: NewTokens,
    slots: _Slots,
    options: Options,
) -> Result:
    q = _append(q, k, v, queries, added, new, slots, options)
    return launch(q, k, v, queries, keys, options, slots.pages, slots.starts, options.unsplit)


@several_launches
def _append_and_attend_padded(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tokens,
    keys: Tokens,
    added: Tokens,
    new: NewTokens,
    slots: _Slots,
    options: Options,
) -> Result:
    """Works on padded copies, and writes the caches back."""
    assert new.v is not None
    added, new = replace(added, heads=padded(added.heads)), replace(new, v=padded(new.v))
    wide_k, wide_v = padded(k), padded(v)
    result = _append_and_attend(padded(q), wide_k, wide_v, queries, keys, added, new, slots, options)
    later(lambda: (unpadded(wide_k, k.shape[-1], k), unpadded(wide_v, v.shape[-1], v)))
    return result


def _lengths(ends: Tensor, starts: Tensor | None) -> Tensor:
    """A sequence that ends before its start has no key. A negative start is left for a kernel to report."""
    if starts is None:
        return ends
    starts = starts.clamp(min=0)
    return ends.maximum(starts) - starts


def _page_table(cache: Cache, batch: int) -> Tensor | None:
    """An unpaged cache with `cache_batch_idx` is a paged one, whose pages are its rows."""
    pages, rows = (
        table("the page table", cache.page_table),
        indices("cache_batch_idx", cache.batch_idx, batch),
    )
    if rows is None:
        if pages is None and cache.k.shape[0] < batch:
            raise ValueError(f"k_cache must have a row for each of {batch} sequences, got {cache.k.shape[0]}")
        return pages
    if pages is None:
        return rows.unsqueeze(1)
    if batch and not pages.shape[0]:
        raise ValueError("the page table must have a row for cache_batch_idx to name, got none")
    inside = rows.clamp(0, pages.shape[0] - 1)  # any other gets pages of -1, for a kernel to report
    return pages.index_select(0, inside).masked_fill_((inside != rows).unsqueeze(1), -1)


def _sequence_ends(seqlens: Tensor | int | None, capacity: int, queries: Tokens, batch: int) -> Tensor:
    if isinstance(seqlens, int):
        if not 0 <= seqlens <= capacity:
            raise ValueError(f"cache_seqlens must be from 0 to the cache's {capacity} slots, got {seqlens}")
        return per_sequence(seqlens, queries)
    ends = indices("cache_seqlens", seqlens, batch)
    return per_sequence(capacity, queries) if ends is None else ends


def _widen(tensor: Any) -> Any:
    """New tokens are rotated and appended in bfloat16, which holds every FP8 value."""
    return tensor.bfloat16() if isinstance(tensor, Tensor) and tensor.dtype == FP8 else tensor


def _widened(new: NewTokens) -> NewTokens:
    for name, heads in (("k", new.k), ("v", new.v)):
        if isinstance(heads, Tensor) and heads.dtype != FP8:
            raise ValueError(f"{name} must be float8_e4m3fn like q, got {heads.dtype}")
    return replace(new, k=_widen(new.k), v=_widen(new.v), cos=_widen(new.cos), sin=_widen(new.sin))


def _read_new_keys(new: NewTokens, cache: Cache, batch: int, dim: int, dim_v: int) -> Tokens:
    if new.k is None or new.v is None:
        raise ValueError("k and v need each other, got only one")
    if cache.seqlens is None:
        raise ValueError("k and v need cache_seqlens, got none")
    check_heads("k", new.k, new.offsets is not None, dim)
    check_heads("v", new.v, new.offsets is not None, dim_v)
    if (new.cos is None) != (new.sin is None):
        raise ValueError("rotary_cos and rotary_sin need each other, got only one")
    if new.cos is not None and 2 * require_tensor("rotary_cos", new.cos).shape[-1] > dim:
        raise ValueError(f"rotary_cos must have at most {dim // 2} columns, got {new.cos.shape[-1]}")
    keys = Tokens(dense_rows(new.k), indices("cu_seqlens_k_new", new.offsets, batch + 1))
    if keys.batch != batch:
        raise ValueError(f"k must have q's {batch} sequences, got {keys.batch}")
    return keys


def _append(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    queries: Tokens,
    keys: Tokens,
    new: NewTokens,
    slots: _Slots,
    options: Options,
) -> Tensor:
    """Fills the slots from `before` up to `ends`. Returns the queries, with any rotation."""
    assert new.v is not None
    pages = Tokens(k_cache).own_pages() if slots.pages is None else slots.pages
    call: Arguments = {"k": keys.heads, "v": dense_rows(new.v), "k_cache": k_cache, "v_cache": v_cache}
    call["page_table"], call["kv_lens"] = pages, slots.ends
    if keys.offsets is not None:
        call["cu_seqlens_q"] = keys.offsets
    is_fp8 = q.dtype == FP8
    if options.descales is not None and not is_fp8:  # beside FP8 queries, new keys come divided already
        call |= options.descales.of_fp8(q, k_cache, keys.batch)
    if new.cos is None or new.sin is None:
        APPEND_KV.run(call)
        return q

    rope, q = (new.cos, new.sin), _widen(q)
    given = indices("rotary_seqlens", new.first_positions, keys.batch)
    first = slots.before if given is None else given
    rotated: Tensor = q.new_empty(size=q.shape)
    if queries.offsets is keys.offsets and _rotates_with_the_keys(q, keys.heads, options):
        call["q"], call["q_out"] = q, rotated
    else:
        positions = queries.positions(first, _advances(q, options))
        positions = positions.clamp(min=0) if given is None else positions  # a negative length is padding
        rotate(q, rope, positions, rope_interleaved=new.interleaved, out=rotated)
    call |= {"rope_cos": new.cos, "rope_sin": new.sin, "rope_interleaved": new.interleaved}
    if given is not None:
        call["positions"] = keys.positions(given)
    APPEND_KV.run(call)
    if not is_fp8:
        return rotated
    narrow = rotated.new_empty(rotated.shape, dtype=FP8)
    later(lambda: narrow.copy_(quantize_fp8(rotated)))
    return narrow
