"""The indexer's logits in plain PyTorch. With an output of float64 they are computed in that."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import expect, expect_within, require_tensor
from attngen._core.declared import checked
from attngen._core.page_map import PageMap
from attngen._families.indexer.reference import formats
from attngen._families.indexer.reference.checks import expect_flags, expect_size
from attngen._families.indexer.reference.formats import Pair
from attngen._families.indexer.reference.key_blocks import expect_blocks_in_row, maxima_in
from attngen._families.indexer.reference.schedule import expect_blocks, loaded_rows, query_lengths
from attngen._families.indexer.reference.topk import expect_listed_keys, listed_keys
from attngen_families.indexer.indexer import IndexerLogits
from attngen_families.indexer.topk import MOST_BLOCK_KEYS

Queries = Tensor | tuple[Tensor, Tensor | None]

_MOST_HEADS, _BLOCK_UNIT = 64, 8
_MOST_PRODUCTS = 1 << 24  # in memory at once


def logits(
    q: Queries,
    k: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    clean: bool = True,
    max_keys: int | None = None,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    maxima_out: Tensor | None = None,
    first_blocks: int = 0,
    last_blocks: int = 0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    return evaluate(**packed_call(**locals()))


def paged_logits(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    clean: bool = True,
    max_keys: int | None = None,
    indices: Tensor | None = None,
    schedule: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    return evaluate(**paged_call(**locals()))


def packed_call(
    q: Queries,
    k: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean: bool,
    max_keys: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    **options: Any,
) -> Arguments:
    (q, q_scales), (keys, k_scales) = formats.unpack_pair("q", q), formats.unpack_pair("k", k)
    _expect_axes("q", q, 3, "[queries, heads, dim]")
    _expect_axes("k", keys, 2, "[keys, dim]")
    if blocks is not None or block_size is not None:
        options |= {"blocks": blocks, "block_size": block_size}
    columns = keys.shape[0] if blocks is None else _listed_keys(blocks, block_size, max_keys)
    out, clean = _output(q, q.shape[0], columns, max_keys, out_dtype, out, clean)
    return {
        "q": q,
        "q_scales": q_scales,
        "weights": weights,
        "out": out,
        "clean": clean,
        "k": keys,
        "k_scales": k_scales,
        "starts": starts,
        "ends": ends,
        "compressed": max_keys is not None,
        **options,
    }


def paged_call(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    clean: bool,
    max_keys: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    **options: Any,
) -> Arguments:
    q, q_scales = formats.unpack_pair("q", q)
    _expect_axes("q", q, 4, "[batch, next_n, heads, dim]")
    _expect_axes("cache", cache, 4, "[pages, page_size, 1, bytes + 4]")
    _expect_axes("page_table", page_table, 2, "[batch, pages]")
    rows, capacity = q.shape[0] * q.shape[1], page_table.shape[1] * cache.shape[1]
    if blocks is not None or block_size is not None:
        options |= {"blocks": blocks, "block_size": block_size}
    columns = capacity if blocks is None else _listed_keys(blocks, block_size, max_keys)
    out, clean = _output(q, rows, columns, max_keys, out_dtype, out, clean)
    return {
        "q": q,
        "q_scales": q_scales,
        "weights": weights,
        "out": out,
        "clean": clean,
        "cache": cache,
        "page_table": page_table,
        "kv_lens": require_tensor("kv_lens", kv_lens),
        **options,
    }


def evaluate(**arguments: Any) -> Tensor:
    call = checked(IndexerLogits, arguments)
    _check(call)
    if call.cache is None:
        starts, ends = _whole_ranges(call)
        _expect_columns(call, ends - starts)
    else:
        _check_paging(call)
    dtype = torch.promote_types(call.out.dtype, torch.float32)
    q = formats.decode(call.q, call.q_scales, dtype).flatten(0, -3)
    weights = call.weights.detach().to(dtype).flatten(0, -2)
    if call.clean:
        call.out.fill_(-math.inf)
    with torch.autocast(q.device.type, enabled=False):
        (_evaluate_packed if call.cache is None else _evaluate_paged)(call, q, weights)
    return call.out


def _whole_ranges(call: IndexerLogits) -> tuple[Tensor, Tensor]:
    assert call.k is not None and call.starts is not None and call.ends is not None
    starts = call.starts.long().clamp(0, len(call.k))
    return starts, call.ends.clamp(max=len(call.k)).maximum(starts)


def _most_keys(call: IndexerLogits) -> int:
    """That a row can have logits for."""
    return call.out.shape[1] if call.blocks is None else 1 << 30


def _expect_columns(call: IndexerLogits, key_counts: Tensor) -> None:
    if call.whole_ranges and (longest := max(key_counts.tolist(), default=0)) > call.out.shape[1]:
        raise ValueError(f"max_keys is {call.out.shape[1]}, but must reach a query's {longest} keys")


def _check_paging(call: IndexerLogits) -> None:
    """Refuses the values that the kernels report."""
    assert call.cache is not None and call.page_table is not None and call.kv_lens is not None
    table, (pages, page_size) = call.page_table, call.cache.shape[:2]
    lengths = query_lengths(call.kv_lens, call.indices, call.size.next_n)
    expect_within("kv_lens", lengths.flip(1), 0, table.shape[1] * page_size + 1)
    _expect_columns(call, lengths.flatten())
    lengths = lengths.clamp(max=_most_keys(call))
    in_use = (torch.arange(table.shape[1], device=table.device) * page_size < lengths[..., None]).any(1)
    expect_within("the pages in use in page_table", table[in_use], 0, pages)
    if call.indices is not None and (table != table[loaded_rows(lengths[:, 0], call.indices)])[in_use].any():
        raise ValueError("indices must be equal only for neighbours that have the same pages")


def _evaluate_packed(call: IndexerLogits, q: Tensor, weights: Tensor) -> None:
    assert call.k is not None
    k = formats.decode(call.k, call.k_scales, q.dtype)
    starts, ends = _whole_ranges(call)
    ends = ends.minimum(starts + _most_keys(call))
    _write(call, slice(None), q, k, weights, starts, ends)
    if call.maxima_out is not None:
        maxima_in(call, call.out, starts, ends, call.maxima_out)


def _evaluate_paged(call: IndexerLogits, q: Tensor, weights: Tensor) -> None:
    assert call.cache is not None and call.page_table is not None and call.kv_lens is not None
    page_map, next_n = PageMap.of(call.cache, call.page_table), call.size.next_n
    lengths = query_lengths(call.kv_lens, call.indices, next_n).clamp(max=_most_keys(call))
    for sequence, ends in enumerate(lengths):
        tokens = torch.arange(max(ends.tolist(), default=0), device=q.device)
        slots = page_map.slots(torch.full_like(tokens, sequence), tokens, "kv_lens")
        k = formats.decode(*formats.read_slots(call.cache, slots, formats.format_of(call.q)), q.dtype)
        rows = slice(sequence * next_n, (sequence + 1) * next_n)
        _write(call, rows, q[rows], k, weights[rows], torch.zeros_like(ends), ends)


def _write(
    call: IndexerLogits, own: slice, q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor
) -> None:
    out, keys = call.out[own], torch.arange(len(k), device=k.device)
    count = max(_MOST_PRODUCTS // max(q.shape[1] * len(k), 1), 1)
    for first in range(0, len(q), count):
        part = slice(first, first + count)
        scores = ((q[part] @ k.T).relu() * weights[part, :, None]).sum(1)
        if call.blocks is not None and call.block_size:
            listed = listed_keys(call.blocks[own][part], call.block_size)
            is_seen = (listed >= 0) & (listed < (ends - starts)[part, None])
            columns = (starts[part, None] + listed).where(is_seen, len(k))
            out[part] = F.pad(scores, (0, 1), value=-math.inf).gather(1, columns)
            continue
        rows, seen = ((starts[part, None] <= keys) & (keys < ends[part, None])).nonzero(as_tuple=True)
        out[part][rows, seen - starts[part][rows] if call.compressed else seen] = scores[rows, seen].to(
            out.dtype
        )


def _check(call: IndexerLogits) -> None:
    dim = formats.expect_pair("q", call.q, call.q_scales, *["..."] * (call.q.ndim - 1))
    rows, heads = call.q.shape[:-2].numel(), call.size.heads
    if not 0 < heads <= _MOST_HEADS:
        raise ValueError(f"q must have 1 to {_MOST_HEADS} heads, got {heads}")
    expect("weights", call.weights, (call.weights.dtype,), (rows, heads), call.q.shape[:-1])
    is_uncompressed = call.k is not None and not call.compressed and call.blocks is None
    expect("out", call.out, (call.out.dtype,), (rows, call.size.keys if is_uncompressed else "columns"))
    if call.blocks is not None and call.block_size:
        if call.block_size % _BLOCK_UNIT:
            raise ValueError(f"block_size must be a multiple of {_BLOCK_UNIT}, got {call.block_size}")
        if dim == formats.WIDE_DIM:
            raise ValueError(f"blocks needs a head size of at most 128, got {dim}")
        expect("blocks", call.blocks, (call.blocks.dtype,), (rows, "n"))
        expect_listed_keys("out", call.out, call.blocks, call.block_size)
    if call.maxima_out is not None:
        expect_blocks_in_row("maxima_out", call.maxima_out, call.size.columns, call.block_size)
    if call.cache is not None:
        formats.expect_cache(call.cache, call.q.shape[-1])
        expect_blocks("schedule", call.schedule)
        return
    assert call.k is not None
    key_dim = formats.expect_pair("k", call.k, call.k_scales, "keys")
    if formats.format_of(call.k) != formats.format_of(call.q):
        raise ValueError(f"k must be {formats.format_of(call.q).upper()} like q, got {call.k.dtype}")
    if key_dim != dim:
        raise ValueError(f"k must have a head size of {dim} like q, got {key_dim}")


def _expect_axes(name: str, tensor: Tensor, count: int, shape: str) -> None:
    if not isinstance(tensor, Tensor) or tensor.ndim != count:
        raise ValueError(f"{name} must have shape {shape}, got {list(require_tensor(name, tensor).shape)}")


def _listed_keys(blocks: Tensor, block_size: int | None, max_keys: int | None) -> int:
    _expect_axes("blocks", blocks, 2, "[queries, n]")
    if max_keys is not None:
        raise ValueError("max_keys cannot go with blocks")
    if block_size is None:
        raise ValueError("blocks needs a block_size of at least 1")
    expect_size("block_size", block_size)
    if block_size > MOST_BLOCK_KEYS:
        raise ValueError(f"block_size must be at most {MOST_BLOCK_KEYS}, got {block_size}")
    return blocks.shape[1] * block_size


def _output(
    q: Tensor,
    rows: int,
    keys: int,
    max_keys: int | None,
    dtype: torch.dtype | None,
    out: Tensor | None,
    clean: bool,
) -> tuple[Tensor, bool]:
    """The result, and whether to clean it. A new one always is, or it would hold an earlier call's data."""
    if max_keys is not None:
        expect_size("max_keys", max_keys)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float64):
        raise ValueError(f"out_dtype must be float32 or bfloat16, got {dtype}")
    if out is None:
        expect_flags(clean=clean)
        columns = keys if max_keys is None else max_keys
        return q.new_empty(rows, columns, dtype=dtype or torch.float32), True
    _expect_axes("out", out, 2, "[queries, columns]")
    if dtype is not None or (
        max_keys is not None and out.shape[1] != max_keys
    ):  # the operation checks the rest
        expect("out", out, (dtype or out.dtype,), (rows, "columns" if max_keys is None else max_keys))
    return out, clean
