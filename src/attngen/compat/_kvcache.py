"""`flash_attn_with_kvcache`: appends new tokens to a cache, then attends over it."""

from typing import Any, NamedTuple

from torch import Tensor

from attngen._append_kv import append_kv
from attngen._checks import require_tensor
from attngen._rotate import rotate
from attngen.compat._attend import Result, attend, check_inputs, read_queries
from attngen.compat._options import Options
from attngen.compat._sequences import Tokens, per_sequence
from attngen.compat._tensors import check_head_size, check_heads, dense_rows, indices, padded, table, unpadded
from attngen.reference._quantize import FP8, quantize_fp8


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    seqlens: Tensor | int | None  # before the new tokens, and counting the padding on the left
    batch_idx: Tensor | None
    leftpad: Tensor | None
    page_table: Tensor | None


class NewTokens(NamedTuple):
    k: Tensor | None
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    offsets: Tensor | None = None
    first_positions: Tensor | None = None


def attend_cache(
    q: Tensor,
    cache: Cache,
    new: NewTokens,
    options: Options,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
) -> Result:
    check_inputs(q, cache.k, cache.v, options, ragged_q=cu_seqlens_q is not None, suffix="_cache")
    queries = read_queries(q, cu_seqlens_q, max_seqlen_q)
    pages = _page_table(cache, queries.batch)
    starts = indices("cache_leftpad", cache.leftpad, queries.batch)
    capacity = cache.k.shape[1] * (1 if pages is None else pages.shape[1])
    ends = _sequence_ends(cache.seqlens, capacity, queries)
    k_cache, v_cache = padded(cache.k), padded(cache.v)

    if new.k is not None or new.v is not None:
        is_fp8 = q.dtype == FP8
        if is_fp8:
            new = _widened(new)
        added = _read_new_keys(new, cache, queries.batch)
        before, ends = ends, ends + added.lengths()
        rotated = _append(queries, added, new, k_cache, v_cache, pages, before, ends, options)
        unpadded(k_cache, cache.k.shape[-1], cache.k)
        unpadded(v_cache, cache.v.shape[-1], cache.v)
        if rotated is not None:
            rotated = quantize_fp8(rotated) if is_fp8 else rotated
            queries = Tokens(rotated[..., : q.shape[-1]], queries.offsets, None, queries.longest)
    elif new.cos is not None or new.sin is not None:
        raise ValueError("rotary_cos and rotary_sin need new k and v, got none")

    if pages is None and k_cache.shape[0] > queries.batch:
        k_cache, v_cache = k_cache[: queries.batch], v_cache[: queries.batch]
    keys = Tokens(k_cache, None, ends if starts is None else (ends - starts).clamp(min=0), capacity)
    return attend(queries, keys, v_cache, options, cache.v.shape[-1], pages, starts, options.unsplit)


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
    return rows.unsqueeze(1) if pages is None else pages.index_select(0, rows)


def _sequence_ends(seqlens: Tensor | int | None, capacity: int, queries: Tokens) -> Tensor:
    if isinstance(seqlens, int):
        if not 0 <= seqlens <= capacity:
            raise ValueError(f"cache_seqlens must be from 0 to the cache's {capacity} slots, got {seqlens}")
        return per_sequence(seqlens, queries)
    ends = indices("cache_seqlens", seqlens, queries.batch)
    return per_sequence(capacity, queries) if ends is None else ends


def _widen(tensor: Any) -> Any:
    """New tokens are rotated and appended in bfloat16, which holds every FP8 value."""
    return tensor.bfloat16() if isinstance(tensor, Tensor) and tensor.dtype == FP8 else tensor


def _widened(new: NewTokens) -> NewTokens:
    for name, heads in (("k", new.k), ("v", new.v)):
        if isinstance(heads, Tensor) and heads.dtype != FP8:
            raise ValueError(f"{name} must be float8_e4m3fn like q, got {heads.dtype}")
    return NewTokens(*map(_widen, new))


def _read_new_keys(new: NewTokens, cache: Cache, batch: int) -> Tokens:
    if new.k is None or new.v is None:
        raise ValueError("k and v need each other, got only one")
    if cache.seqlens is None:
        raise ValueError("k and v need cache_seqlens, got none")
    for name, heads, cached in (("k", new.k, cache.k), ("v", new.v, cache.v)):
        check_heads(name, heads, ragged=new.offsets is not None)
        check_head_size(name, heads, cached.shape[-1])
    if (new.cos is None) != (new.sin is None):
        raise ValueError("rotary_cos and rotary_sin need each other, got only one")
    if new.cos is not None and 2 * require_tensor("rotary_cos", new.cos).shape[-1] > new.k.shape[-1]:
        raise ValueError(
            f"rotary_cos must have at most {new.k.shape[-1] // 2} columns, got {new.cos.shape[-1]}"
        )
    keys = Tokens(padded(dense_rows(new.k)), indices("cu_seqlens_k_new", new.offsets, batch + 1))
    if keys.batch != batch:
        raise ValueError(f"k must have q's {batch} sequences, got {keys.batch}")
    return keys


def _append(
    queries: Tokens,
    keys: Tokens,
    new: NewTokens,
    k_cache: Tensor,
    v_cache: Tensor,
    pages: Tensor | None,
    before: Tensor,
    ends: Tensor,
    options: Options,
) -> Tensor | None:
    """Fills the slots from `before` up to `ends`. Returns the padded queries, if it rotates them."""
    assert new.v is not None
    if pages is None:
        pages = Tokens(k_cache[: keys.batch]).own_pages()
    arguments = keys.heads, padded(dense_rows(new.v)), k_cache, v_cache, pages, ends
    if new.cos is None or new.sin is None:
        return append_kv(*arguments, cu_seqlens_q=keys.offsets)

    rope, q = (new.cos, new.sin), padded(dense_rows(_widen(queries.heads)))
    given = indices("rotary_seqlens", new.first_positions, keys.batch)
    first = before if given is None else given
    # Without a mask, all of a sequence's queries take its first new position.
    is_masked = options.causal or options.window is not None or options.chunk_size is not None
    advances = is_masked or (q.ndim == 4 and q.shape[1] == 1)
    is_fused = advances and queries.offsets is keys.offsets and q.shape[:-2] == keys.heads.shape[:-2]
    rotated = q.new_empty(q.shape)
    if not is_fused:
        positions = queries.positions(first) if advances else queries.spread(first).contiguous()
        rotate(q, rope, positions, rope_interleaved=new.interleaved, out=rotated)
    append_kv(
        *arguments,
        cu_seqlens_q=keys.offsets,
        q=q if is_fused else None,
        q_out=rotated if is_fused else None,
        rope=rope,
        rope_interleaved=new.interleaved,
        positions=None if given is None else keys.positions(given),
    )
    return rotated
