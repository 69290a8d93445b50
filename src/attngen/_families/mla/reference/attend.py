"""Attention over a latent cache. Each call becomes ordinary attention over the rows that it uses."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import (
    expect_tensors,
    expect_within,
    require_count,
    require_positive,
    require_tensor,
)
from attngen._core.declared import checked
from attngen._core.ragged_rows import ragged_rows
from attngen._families.attention.outputs import Result, checked_softmax_out
from attngen._families.attention.reference.attend import paged_attention
from attngen._families.cache.reference.rotation import unpack_rope
from attngen._families.mla.ranges import Ranges, keys_of
from attngen._families.mla.reference import v4_options
from attngen._families.mla.reference.cache import slots_in_range
from attngen._families.mla.reference.rows import check_cache, check_format, read_slots, slot_count, width_of
from attngen._families.mla.reference.v4_rows import (
    MIXED_BYTES,
    ScalesAfter,
    is_v4,
    layout_of,
    with_layout_unpacked,
)
from attngen_families.mla.mla import Mla, MlaSchedule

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
    softcap: float | None = None,
    sinks: Tensor | None = None,
    schedule: Tensor | None = None,
    shared_prefixes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    scales_after: ScalesAfter | None = None,
    return_softmax: str | None = None,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> Result:
    """`attngen.mla.decode` in plain PyTorch."""
    return _with_results(**with_layout_unpacked(dict(locals())))


def schedule(kv_lens: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`attngen.mla.schedule` in plain PyTorch."""
    out = schedule_for(kv_lens, out)
    checked(MlaSchedule, {"kv_lens": kv_lens, "schedule": out})
    blocks = (kv_lens.clamp(0, _LONGEST_SCHEDULED) + _BLOCK - 1) // _BLOCK
    return out.copy_(torch.nn.functional.pad((blocks + _BLOCKS_OF_OVERHEAD).cumsum(0), (1, 0)))


def sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor | Ranges,
    *,
    scale: float,
    counts: Tensor | None = None,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | Ranges | None = None,
    extra_counts: Tensor | None = None,
    sequences: Tensor | None = None,
    inverse_rope: tuple[Tensor, Tensor] | None = None,
    positions: Tensor | None = None,
    scales_after: ScalesAfter | None = None,
    holes_are_nan: bool = False,
    batch_invariant: bool = False,
    return_softmax: str | None = None,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> Result:
    """`attngen.mla.sparse` in plain PyTorch."""
    given = dict(locals())
    given |= keys_of(given.pop("indices"))
    del given["extra_indices"], given["inverse_rope"], given["scales_after"]
    given |= {} if extra_indices is None else keys_of(extra_indices, "extra_")
    return _with_results(**given | v4_arguments(sequences, inverse_rope, positions, scales_after))


def v4_arguments(
    sequences: Tensor | None,
    inverse_rope: tuple[Tensor, Tensor] | None,
    positions: Tensor | None,
    scales_after: ScalesAfter | None,
) -> dict[str, Any]:
    """Those of `sparse`, as the operation declares them."""
    given: dict[str, Any] = {"sequences": sequences, "positions": positions, "scales_after": scales_after}
    if inverse_rope is not None:
        given["inverse_cos"], given["inverse_sin"] = unpack_rope(inverse_rope, "inverse_rope")
    return with_layout_unpacked(given)


def is_sparse(call: Mla) -> bool:
    return call.indices is not None or call.ranges is not None


def output_for(q: Tensor, rope_dim: int, out: Tensor | None) -> Tensor:
    """Makes `out`, or checks its last axis, off which the operation reads the widths."""
    if not isinstance(q, Tensor) or type(rope_dim) is not int or rope_dim < 0:
        require_tensor("q", q)
        require_count("rope_dim", rope_dim, 0)
    shape = [*q.shape]
    if not shape or shape[-1] <= rope_dim:
        raise ValueError(f"q has shape {shape}, but needs a width above rope_dim, {rope_dim}")
    shape[-1] -= rope_dim
    if out is None:
        return q.new_empty(*shape)
    if not isinstance(out, Tensor) or not (found := out.shape) or found[-1] != shape[-1]:
        raise ValueError(f"out must have shape {shape}, got {list(require_tensor('out', out).shape)}")
    return out


def schedule_for(kv_lens: Tensor, out: Tensor | None) -> Tensor:
    size = require_tensor("kv_lens", kv_lens).numel() + 1
    return kv_lens.new_empty(size) if out is None else out


def attend(return_softmax: str | None = None, **arguments: Any) -> Tensor:
    """Runs the operation. It also returns the softmax figures, in the precision that they have."""
    if arguments.get("indices") is None and arguments.get("ranges") is None:
        expect_tensors(page_table=arguments.get("page_table"), kv_lens=arguments.get("kv_lens"))
    call = checked(Mla, arguments)
    out, mode = (
        call.out,
        return_softmax or ("lse" if call.stats is None and call.max_scores is None else "stats"),
    )
    (q, k, v), options = as_paged_attention(call)
    options["scale"] = min(max(call.scale, 1e-30), 1e30)  # attention's range; q takes what lies beyond it
    q = q.to(k.dtype) * (call.scale / options["scale"])
    values, softmax = paged_attention(q, k, v, return_softmax=mode, **options)
    if call.inverse_cos is not None:
        values = v4_options.turned_back(call, values, options["kv_lens"] > 0)
    if is_sparse(call):
        values, softmax = (x.view(*out.shape[:-2], *x.shape[2:]) for x in (values, softmax))
    if call.holes_are_nan:
        has_hole = _has_hole(call.cache, call.indices, call.counts)
        has_hole = has_hole | _has_hole(call.extra_cache, call.extra_indices, call.extra_counts)
        values[has_hole], softmax[has_hole] = torch.nan, torch.nan

    if call.cu_seqlens_q is None or call.clears_out:
        out.copy_(values)
    else:
        for first, count in zip(*ragged_rows("cu_seqlens_q", call.cu_seqlens_q, len(q)), strict=True):
            out[first : first + count] = values[first : first + count]
    lse = softmax if mode == "lse" else softmax[..., 0] + softmax[..., 1].log()
    if call.softmax_omits_sinks and call.sinks is not None:
        out.mul_((lse - call.sinks).sigmoid().masked_fill(lse == -torch.inf, 1)[..., None])
    if call.lse is not None:
        call.lse.copy_(lse.masked_fill(lse.isneginf(), torch.inf) if call.flips_empty_lse else lse)
    if call.stats is not None:
        call.stats.copy_(softmax)
    if call.max_scores is not None:
        call.max_scores.copy_(softmax[..., 0])
    return softmax


def as_paged_attention(call: Mla) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
    """q, k and v, and the options. Rows in use become pages of one token, in a dtype that keeps them exact.

    In a sparse call, every query token is a sequence of its own.
    """
    q, cache = _joined(call.q, call.q_rope), _joined(call.cache, call.cache_rope)
    latent_dim, width = call.size.latent_dim, q.shape[-1]
    if call.size.heads == 0:
        raise ValueError(f"q must have at least one head, got shape {list(q.shape)}")
    check_cache("cache", cache, q.dtype, width, layout_of(call), flat=is_sparse(call))
    check_format(cache, call.cache_scale, latent_dim, width - latent_dim)
    if q.numel():
        require_positive("cache_scale", call.cache_scale)

    if is_sparse(call):
        rows, keys, lengths = _sparse_keys(call, cache)
        q = q.flatten(0, -3)[:, None]
    else:
        rows, keys, lengths = _dense_keys(call, cache)
    in_use = torch.arange(int(lengths.max()) if len(lengths) else 0, device=q.device) < lengths[:, None]
    options = {
        "page_table": keys.new_zeros(in_use.shape).masked_scatter(in_use, keys),
        "kv_lens": lengths,
        "causal": call.causal,
        "scale": call.scale,
        "softcap": call.softcap,
        "sinks": None if call.softmax_omits_sinks else call.sinks,
        "cu_seqlens_q": call.cu_seqlens_q,
        "max_seqlen_q": None if call.cu_seqlens_q is None else max(len(q), 1),
    }
    return (q, rows[:, None, None], rows[:, None, None, :latent_dim]), options


def _with_results(
    rope_dim: int, return_softmax: str | None, out: Tensor | None, softmax_out: Tensor | None, **options: Any
) -> Result:
    result = output_for(options["q"], rope_dim, out)
    if softmax_out is not None:
        checked_softmax_out(softmax_out, result.shape[:-1], return_softmax)
    softmax = attend(return_softmax, out=result, clears_out=out is None, **options)
    softmax = softmax if softmax_out is None else softmax_out.copy_(softmax)
    return (result, softmax) if return_softmax else result


def _joined(latent: Tensor, rope: Tensor | None) -> Tensor:
    return latent if rope is None else torch.cat([latent, rope], -1)


def _dense_keys(call: Mla, cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows in use, which of them each key has, sequence after sequence, and the sequences' lengths."""
    q, kv_lens, bound = call.q, call.kv_lens, call.max_seqlen_q or 0
    assert call.page_table is not None and kv_lens is not None
    if call.cu_seqlens_q is not None and len(q):
        require_count("max_seqlen_q, which cu_seqlens_q needs,", call.max_seqlen_q)
        _, counts = ragged_rows("cu_seqlens_q", call.cu_seqlens_q, len(q))
        expect_within("the steps of cu_seqlens_q, which max_seqlen_q bounds,", counts, 0, bound + 1)
        kv_lens = kv_lens * (counts > 0)  # a request without queries uses no key
    kv_lens = kv_lens.clamp(min=0) if q.numel() else torch.zeros_like(kv_lens)
    slots, _ = slots_in_range(cache, call.page_table, kv_lens)
    return *_distinct_rows(call, cache, slots), kv_lens


def _sparse_keys(call: Mla, cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `_dense_keys`."""
    indices, extra_indices = call.indices, call.extra_indices
    if call.ranges is not None:
        indices = v4_options.listed(call, cache, call.ranges, call.range_table, call.longest_range)
    assert indices is not None
    chosen = _chosen("counts", cache, indices, call.counts)
    rows, keys = _distinct_rows(call, cache, indices[chosen])
    if (extra_cache := call.extra_cache) is not None:
        check_cache("extra_cache", extra_cache, call.q.dtype, width_of(cache), layout_of(call), flat=True)
        size, extra_size = cache.shape[-1], extra_cache.shape[-1]
        if is_v4(cache) and (size == MIXED_BYTES) != (extra_size == MIXED_BYTES):
            raise ValueError(f"rows of 584 bytes share a call with no others, got {size} and {extra_size}")
        if call.extra_ranges is not None:
            ranges = call.extra_ranges, call.extra_range_table, call.extra_longest_range
            extra_indices = v4_options.listed(call, extra_cache, *ranges)
        assert extra_indices is not None
        extra_chosen = _chosen("extra_counts", extra_cache, extra_indices, call.extra_counts)
        extra_rows, extra_keys = _distinct_rows(call, extra_cache, extra_indices[extra_chosen])
        table = [indices.masked_scatter(chosen, keys)]
        table += [extra_indices.masked_scatter(extra_chosen, extra_keys + len(rows))]
        chosen = torch.cat([chosen, extra_chosen], -1)
        rows, keys = torch.cat([rows, extra_rows]), torch.cat(table, -1)[chosen]
    return rows, keys, chosen.sum(-1, dtype=torch.int32).flatten()


def _chosen(counts_name: str, cache: Tensor, indices: Tensor, counts: Tensor | None) -> Tensor:
    """Which of `indices` name a key."""
    chosen = (indices >= 0) & (indices.long() < slot_count(cache))
    if counts is not None:
        expect_within(counts_name, counts.clamp(min=0), 0, indices.shape[-1] + 1)
        chosen &= torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return chosen


def _has_hole(cache: Tensor | None, indices: Tensor | None, counts: Tensor | None) -> Tensor | bool:
    if cache is None or indices is None:
        return False
    return _chosen("counts", cache, indices, counts).sum(-1) < (
        indices.shape[-1] if counts is None else counts
    )


def _distinct_rows(call: Mla, cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The real rows at `slots` without repeats, and which of them each slot has."""
    distinct, keys = torch.unique(slots.long(), return_inverse=True)
    wide = torch.promote_types(call.q.dtype, torch.float32)
    return read_slots(cache, distinct, call.cache_scale, wide, layout_of(call)), keys.int()
