"""Attention over a latent cache. Each call becomes ordinary attention over the rows that it uses."""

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
from attngen._core.overlap import require_apart
from attngen._core.ragged_rows import ragged_rows
from attngen._families.attention.reference.attend import Result, fill_owned_rows
from attngen._families.attention.reference.checks import check
from attngen._families.attention.reference.evaluate import evaluate
from attngen._families.attention.reference.problem import Problem
from attngen._families.mla.reference.cache import slots_in_range
from attngen._families.mla.reference.rows import check_cache, check_format, read_slots, slot_count
from attngen._families.mla.reference.scale import check_scale

_BATCHED, _RAGGED = ("batch", "tokens", "heads", "width"), ("tokens", "heads", "width")

# As in templates/mla/schedule.h: a request costs its blocks of keys, and some more for its start and end.
_BLOCK, _BLOCKS_OF_OVERHEAD, _LONGEST_SCHEDULED = 64, 4, 1 << 24


def decode(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    causal: bool,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    schedule: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    return_softmax: str | None = None,
    out: Tensor | None = None,
) -> Result:
    """`attngen.mla.decode` in plain PyTorch."""
    return _run(decode_problem(**locals()), q, out)


def schedule(kv_lens: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`attngen.mla.schedule` in plain PyTorch."""
    expect_tensors(kv_lens=kv_lens)
    expect("kv_lens", kv_lens, INDEX, ("batch",))
    expect("out", out, INDEX, (len(kv_lens) + 1,))
    expect_device(kv_lens.device, out=out)
    require_apart("schedule", out, kv_lens=kv_lens)
    blocks = (kv_lens.clamp(0, _LONGEST_SCHEDULED) + _BLOCK - 1) // _BLOCK
    starts = torch.nn.functional.pad((blocks + _BLOCKS_OF_OVERHEAD).cumsum(0), (1, 0)).int()
    return starts if out is None else out.copy_(starts)


def sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor | None = None,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    return_softmax: str | None = None,
    out: Tensor | None = None,
) -> Result:
    """`attngen.mla.sparse` in plain PyTorch."""
    return _run(sparse_problem(**locals()), q, out)


def decode_problem(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    schedule: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Problem:
    expect_tensors(q=q, cache=cache, page_table=page_table, kv_lens=kv_lens)
    offsets = options.get("cu_seqlens_q")
    expect("cu_seqlens_q", offsets, INDEX, ("batch + 1",))
    expect("q", q, REAL, _BATCHED if offsets is None else _RAGGED)
    _check_bound(q, offsets, options.get("max_seqlen_q"))
    require_type("causal", options["causal"], int)
    batch = len(q) if offsets is None else len(offsets) - 1
    expect_device(q.device, page_table=page_table, kv_lens=kv_lens, schedule=schedule)
    latent_dim = _check_widths(q, cache, rope_dim, cache_scale, out, flat=False)
    expect("page_table", page_table, INDEX, (batch, "pages"))
    expect("kv_lens", kv_lens, INDEX, (batch,))
    expect("schedule", schedule, INDEX, (batch + 1,))
    if offsets is not None and len(q):
        counts, bound = ragged_rows("cu_seqlens_q", offsets, len(q))[1], options["max_seqlen_q"]
        expect_within("the steps of cu_seqlens_q, which max_seqlen_q bounds,", counts, 0, bound + 1)
        kv_lens = kv_lens * (counts > 0)  # a request without queries uses no key
    kv_lens = kv_lens.clamp(min=0) if q.numel() else torch.zeros_like(kv_lens)
    slots, _ = slots_in_range(cache, page_table, kv_lens)
    return _over_rows(q, *_distinct_rows(q, cache, slots, cache_scale), kv_lens, latent_dim, options)


def sparse_problem(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    counts: Tensor | None = None,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    out: Tensor | None = None,
    **options: Any,
) -> Problem:
    """Every query token is a sequence of its own."""
    expect_tensors(q=q, cache=cache, indices=indices)
    expect("q", q, REAL, _BATCHED, _RAGGED)
    latent_dim = _check_widths(q, cache, rope_dim, cache_scale, out, flat=True)
    chosen = _chosen("", q, cache, indices, counts)
    rows, keys = _distinct_rows(q, cache, indices[chosen], cache_scale)
    if extra_cache is not None and extra_indices is not None:
        check_cache("extra_cache", extra_cache, q.dtype, q.shape[-1], flat=True)
        if extra_cache.dtype != cache.dtype:
            raise ValueError(f"extra_cache has dtype {extra_cache.dtype}, but needs cache's, {cache.dtype}")
        extra_chosen = _chosen("extra_", q, extra_cache, extra_indices, extra_counts)
        extra_rows, extra_keys = _distinct_rows(q, extra_cache, extra_indices[extra_chosen], cache_scale)
        table = [indices.masked_scatter(chosen, keys)]
        table += [extra_indices.masked_scatter(extra_chosen, extra_keys + len(rows))]
        chosen = torch.cat([chosen, extra_chosen], -1)
        rows, keys = torch.cat([rows, extra_rows]), torch.cat(table, -1)[chosen]
    elif extra_cache is not None or extra_indices is not None:
        raise ValueError("extra_cache and extra_indices need each other")
    elif extra_counts is not None:
        raise ValueError("extra_counts needs extra_cache and extra_indices")
    lengths = chosen.sum(-1, dtype=torch.int32).flatten()
    return _over_rows(q.flatten(0, -3)[:, None], rows, keys, lengths, latent_dim, options)


def _check_bound(q: Tensor, offsets: Tensor | None, max_seqlen_q: int | None) -> None:
    if offsets is None and max_seqlen_q:
        raise ValueError("max_seqlen_q needs cu_seqlens_q")
    if offsets is not None and len(q):
        require_count("max_seqlen_q, which cu_seqlens_q needs,", max_seqlen_q)


def _check_widths(
    q: Tensor, cache: Tensor, rope_dim: int, cache_scale: Tensor | None, out: Tensor | None, flat: bool
) -> int:
    latent_dim = latent_width(q, rope_dim)
    if q.shape[-2] == 0:
        raise ValueError(f"q must have at least one head, got shape {list(q.shape)}")
    expect_device(q.device, cache=cache, cache_scale=cache_scale, out=out)
    check_cache("cache", cache, q.dtype, q.shape[-1], flat=flat)
    check_format(cache, cache_scale, latent_dim, rope_dim)
    expect("out", out, (q.dtype,), (*q.shape[:-1], latent_dim))
    if q.numel():
        require_positive("cache_scale", cache_scale)
    return latent_dim


def latent_width(q: Tensor, rope_dim: int) -> int:
    require_count("rope_dim", rope_dim, 0)
    if q.ndim == 0 or rope_dim >= q.shape[-1]:
        raise ValueError(f"q has shape {list(q.shape)}, but needs a width above rope_dim, {rope_dim}")
    return q.shape[-1] - rope_dim


def _chosen(prefix: str, q: Tensor, cache: Tensor, indices: Tensor, counts: Tensor | None) -> Tensor:
    """Which of `indices` name a key."""
    names = f"{prefix}cache", f"{prefix}indices", f"{prefix}counts"
    expect(names[1], indices, INDEX, (*q.shape[:-2], "topk"))
    expect(names[2], counts, INDEX, q.shape[:-2])
    expect_device(q.device, **dict(zip(names, (cache, indices, counts), strict=True)))
    chosen = (indices >= 0) & (indices.long() < slot_count(cache))
    if counts is not None:
        expect_within(names[2], counts.clamp(min=0), 0, indices.shape[-1] + 1)
        chosen &= torch.arange(indices.shape[-1], device=q.device) < counts[..., None]
    return chosen


def _distinct_rows(q: Tensor, cache: Tensor, slots: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The real rows at `slots` without repeats, and which of them each slot has."""
    distinct, keys = torch.unique(slots.long(), return_inverse=True)
    return read_slots(cache, distinct, scale, torch.promote_types(q.dtype, torch.float32)), keys.int()


def _over_rows(
    q: Tensor, rows: Tensor, keys: Tensor, lengths: Tensor, latent_dim: int, options: dict[str, Any]
) -> Problem:
    """`rows` become pages of one token. `keys` lists the first sequence's pages, then the second's."""
    check_scale(options["scale"])
    in_use = torch.arange(int(lengths.max()) if len(lengths) else 0, device=q.device) < lengths[:, None]
    page_table = keys.new_zeros(in_use.shape).masked_scatter(in_use, keys)

    def problem(pages: Tensor) -> Problem:
        return Problem(q, pages, pages[..., :latent_dim], page_table=page_table, kv_lens=lengths, **options)

    check(problem(q.new_empty(0, 1, 1, q.shape[-1])))  # `rows` have a wider dtype, which keeps them exact
    return problem(rows[:, None, None])


def _run(problem: Problem, q: Tensor, out: Tensor | None) -> Result:
    result = evaluate(problem, torch.promote_types(q.dtype, torch.float32))
    values = result.out.to(q.dtype)
    out = torch.unflatten(values, 0, q.shape[:-2]) if out is None else fill_owned_rows(problem, out, values)
    if not problem.return_softmax:
        return out
    return out, torch.unflatten(result.softmax(problem.return_softmax), 0, q.shape[:-2])
