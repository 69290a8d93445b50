"""The indexer's logits in plain PyTorch. With an output of float64 they are computed in that."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._checks import INDEX, expect, expect_device, expect_tensors, expect_within, require_tensor

from . import _index_formats as formats
from ._index_cache import page_map_of
from ._index_formats import Pair
from ._index_schedule import expect_coverage, expect_schedule, query_lengths

Queries = Tensor | tuple[Tensor, Tensor | None]

_MOST_HEADS = 64
_MOST_PRODUCTS = 1 << 24  # in memory at once


class LogitsCall(NamedTuple):
    """In the order of templates/binding/indexer.cpp."""

    q: Tensor
    q_scales: Tensor | None
    weights: Tensor
    out: Tensor
    clean: bool
    k: Tensor | None = None
    k_scales: Tensor | None = None
    starts: Tensor | None = None
    ends: Tensor | None = None
    compressed: bool = False
    cache: Tensor | None = None
    page_table: Tensor | None = None
    kv_lens: Tensor | None = None
    indices: Tensor | None = None
    schedule: Tensor | None = None


def logits(
    q: Queries,
    k: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    clean: bool = True,
    max_keys: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    return evaluate(packed_call(q, k, weights, starts, ends, clean, max_keys, out_dtype, out))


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
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    call = paged_call(q, cache, weights, page_table, kv_lens, clean, max_keys, out_dtype, out)
    return evaluate(call._replace(indices=indices, schedule=schedule))


def packed_call(
    q: Queries,
    k: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    clean: bool,
    max_keys: int | None,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> LogitsCall:
    (q, q_scales), (keys, k_scales) = formats.unpack_pair("q", q), formats.unpack_pair("k", k)
    _expect_axes("q", q, "queries", "heads", "dim")
    _expect_axes("k", keys, "keys", "dim")
    out = _output(q, q.shape[0], keys.shape[0], max_keys, out_dtype, out)
    return LogitsCall(q, q_scales, weights, out, clean, keys, k_scales, starts, ends, max_keys is not None)


def paged_call(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    clean: bool,
    max_keys: int | None,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> LogitsCall:
    q, q_scales = formats.unpack_pair("q", q)
    _expect_axes("q", q, "batch", "next_n", "heads", "dim")
    _expect_axes("cache", cache, "pages", "page_size", "1", "bytes + 4")
    _expect_axes("page_table", page_table, "batch", "pages")
    out = _output(q, q.shape[0] * q.shape[1], page_table.shape[1] * cache.shape[1], max_keys, out_dtype, out)
    return LogitsCall(q, q_scales, weights, out, clean, cache=cache, page_table=page_table, kv_lens=kv_lens)


def evaluate(call: LogitsCall) -> Tensor:
    _check(call)
    check_values(call)
    dtype = torch.promote_types(call.out.dtype, torch.float32)
    q = formats.decode(call.q, call.q_scales, dtype).flatten(0, -3)
    weights = call.weights.detach().to(dtype).flatten(0, -2)
    if call.clean:
        call.out.fill_(-math.inf)
    (_evaluate_packed if call.cache is None else _evaluate_paged)(call, q, weights)
    return call.out


def check_values(call: LogitsCall) -> None:
    """Refuses lengths, pages and schedules that would give wrong logits."""
    if call.cache is None:
        return
    assert call.page_table is not None and call.kv_lens is not None
    (batch, next_n), (pages, page_size) = call.q.shape[:2], call.cache.shape[:2]
    width = call.page_table.shape[1]
    expect_within("kv_lens", call.kv_lens, 0, width * page_size + 1)
    lengths = query_lengths(call.kv_lens, call.indices, batch, next_n)
    in_use = (torch.arange(width, device=lengths.device) * page_size < lengths[..., None]).any(1)
    expect_within("the pages in use in page_table", call.page_table[in_use], 0, pages)
    if call.indices is not None:
        runs = (call.indices.diff(prepend=call.indices[:1]) != 0).cumsum(0)
        in_run_use = torch.zeros_like(call.page_table).index_add_(0, runs, in_use.int())[runs] > 0
        if ((call.page_table.diff(dim=0) != 0) & in_run_use[1:] & (runs.diff() == 0)[:, None]).any():
            raise ValueError("neighbours with equal indices must have equal rows of page_table")
    if call.schedule is not None:
        expect_coverage(call.schedule, batch * next_n, next_n, call.indices)


def _evaluate_packed(call: LogitsCall, q: Tensor, weights: Tensor) -> None:
    assert call.k is not None and call.starts is not None and call.ends is not None
    k = formats.decode(call.k, call.k_scales, q.dtype)
    starts = call.starts.long().clamp(0, len(k))
    ends = torch.minimum(call.ends.clamp(max=len(k)), starts + call.out.shape[1])
    _write(call.out, q, k, weights, starts, ends, call.compressed)


def _evaluate_paged(call: LogitsCall, q: Tensor, weights: Tensor) -> None:
    assert call.cache is not None and call.page_table is not None and call.kv_lens is not None
    batch, next_n = call.q.shape[:2]
    page_map = page_map_of(call.cache, call.page_table, batch)
    lengths = query_lengths(call.kv_lens, call.indices, batch, next_n).clamp(max=call.out.shape[1])
    for sequence, ends in enumerate(lengths):
        tokens = torch.arange(max(ends.tolist(), default=0), device=q.device)
        slots = page_map.slots(torch.full_like(tokens, sequence), tokens, "kv_lens")
        k = formats.decode(*formats.read_slots(call.cache, slots, formats.format_of(call.q)), q.dtype)
        rows = slice(sequence * next_n, (sequence + 1) * next_n)
        _write(call.out[rows], q[rows], k, weights[rows], torch.zeros_like(ends), ends, compressed=False)


def _write(
    out: Tensor, q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, compressed: bool
) -> None:
    keys = torch.arange(len(k), device=k.device)
    count = max(_MOST_PRODUCTS // max(q.shape[1] * len(k), 1), 1)
    for first in range(0, len(q), count):
        part = slice(first, first + count)
        scores = ((q[part] @ k.T).relu() * weights[part, :, None]).sum(1)
        rows, seen = ((starts[part, None] <= keys) & (keys < ends[part, None])).nonzero(as_tuple=True)
        out[part][rows, seen - starts[part][rows] if compressed else seen] = scores[rows, seen].to(out.dtype)


def _check(call: LogitsCall) -> None:
    expect_tensors(weights=call.weights)
    expect_device(call.q.device, **call._asdict())
    dim = formats.expect_pair("q", call.q, call.q_scales, *["..."] * (call.q.ndim - 1))
    rows, heads = call.q.shape[:-2].numel(), call.q.shape[-2]
    if not 0 < heads <= _MOST_HEADS:
        raise ValueError(f"q must have 1 to {_MOST_HEADS} heads, got {heads}")
    expect("weights", call.weights, (torch.float32, torch.bfloat16), (rows, heads), call.q.shape[:-1])
    expect("out", call.out, (torch.float32, torch.bfloat16, torch.float64), (rows, "columns"))
    if call.k is None:
        assert call.cache is not None and call.page_table is not None and call.kv_lens is not None
        formats.expect_cache(call.cache, call.q.shape[-1])
        page_map_of(call.cache, call.page_table, len(call.q))
        query_lengths(call.kv_lens, call.indices, *call.q.shape[:2])
        expect_schedule("schedule", call.schedule)
        return
    if call.k_scales is None:
        raise ValueError("k_scales must be a tensor, got none")
    key_dim = formats.expect_pair("k", call.k, call.k_scales, "keys")
    if formats.format_of(call.k) != formats.format_of(call.q):
        raise ValueError(f"k must be {formats.format_of(call.q).upper()} like q, got {call.k.dtype}")
    if key_dim != dim:
        raise ValueError(f"k must have a head size of {dim} like q, got {key_dim}")
    if not call.compressed:
        expect("out", call.out, (call.out.dtype,), (rows, len(call.k)))
    expect_tensors(starts=call.starts, ends=call.ends)
    expect("starts", call.starts, INDEX, (rows,))
    expect("ends", call.ends, INDEX, (rows,))


def _expect_axes(name: str, tensor: Tensor, *axes: str) -> None:
    if require_tensor(name, tensor).ndim != len(axes):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(tensor.shape)}")


def _output(
    q: Tensor, rows: int, keys: int, max_keys: int | None, dtype: torch.dtype | None, out: Tensor | None
) -> Tensor:
    if max_keys is not None and (not isinstance(max_keys, int | torch.SymInt) or max_keys < 0):
        raise ValueError(f"max_keys must be an integer of at least 0, got {max_keys!r}")
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float64):
        raise ValueError(f"out_dtype must be float32 or bfloat16, got {dtype}")
    if out is None:
        return q.new_empty((rows, keys if max_keys is None else max_keys), dtype=dtype or torch.float32)
    _expect_axes("out", out, "queries", "columns")
    expect("out", out, (dtype or out.dtype,), (rows, "columns" if max_keys is None else max_keys))
    return out
