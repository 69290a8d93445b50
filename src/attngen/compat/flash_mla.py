"""The MLA functions of FlashMLA's `flash_mla` module, on attngen's kernels.

As there, a sink scales the output down but is left out of the LSE, and a row that sees no key has an LSE of
+inf.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen import mla
from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.formats import FP8
from attngen._families.mla.operation import MLA, run_each_kv_head
from attngen._families.mla.reference.rows import PACKED, PACKED_BYTES
from attngen.compat._tensors import indices as checked_indices

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


@dataclass
class FlashMLASchedMeta:
    """Holds a step's schedule, which the first dense call makes for the layers after it."""

    tile_scheduler_metadata: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule, and None for `num_splits`. The arguments of older releases are not needed."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from `[batch, tokens, heads, width]` over a cache `[pages, page_size, kv_heads, width]`.

    With `indices`, `[batch, tokens, topk]`, each token attends the slots that it lists, and `topk_length`
    counts those of each sequence. `is_fp8_kvcache` says that a row of the cache is the 656 packed bytes.

    Returns:
        The output `[batch, tokens, heads, head_dim_v]`, and the float32 LSE `[batch, heads, tokens]`.
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        kind = type(tile_scheduler_metadata).__name__
        raise TypeError(f"tile_scheduler_metadata must come from get_mla_metadata, got {kind}")
    if num_splits is not None:
        raise ValueError("num_splits must be None, as get_mla_metadata gives it")
    batch, tokens, heads, width = _shape("q", q, "batch", "tokens", "heads", "width")
    out = _new_output(q, "head_dim_v", head_dim_v)
    lse = q.new_empty(batch, heads, tokens, dtype=torch.float32)
    cache = _cache("k_cache", k_cache, is_fp8_kvcache)
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    call = _arguments(q, cache, out, scale, attn_sink, lse=lse.transpose(1, 2))

    if indices is None:
        sparse_only = {
            "extra_k_cache": extra_k_cache,
            "extra_indices_in_kvcache": extra_indices_in_kvcache,
            "topk_length": topk_length,
            "extra_topk_length": extra_topk_length,
        }
        for name, value in sparse_only.items():
            if value is not None:
                raise ValueError(f"{name} needs indices")
        if block_table is None or cache_seqlens is None:
            raise ValueError("a call without indices needs block_table and cache_seqlens")
        if cache.shape[2] == 0 or heads % cache.shape[2]:
            raise ValueError(f"k_cache's heads must divide q's {heads}, got {cache.shape[2]}")
        schedule = _schedule(tile_scheduler_metadata, cache_seqlens, batch)
        run_each_kv_head(
            call
            | {"page_table": block_table, "kv_lens": cache_seqlens, "causal": causal, "schedule": schedule}
        )
    else:
        if causal:
            raise ValueError("causal excludes indices, which alone say what a token sees")
        if extra_k_cache is not None:
            extra_k_cache = _cache("extra_k_cache", extra_k_cache, is_fp8_kvcache)
        lists = {
            "indices": indices,
            "counts": _by_token("topk_length", topk_length, q),
            "extra_cache": extra_k_cache,
            "extra_indices": extra_indices_in_kvcache,
            "extra_counts": _by_token("extra_topk_length", extra_topk_length, q),
        }
        MLA.run(call | lists)
    return out, _mark_empty(lse)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends from `[tokens, heads, width]` over the rows of `kv`, `[rows, 1, width]`, that each token lists.

    `indices` is `[tokens, 1, topk]`, and `topk_length` counts those of each token.

    Returns:
        The output `[tokens, heads, d_v]`, and the largest score and the LSE, float32 `[tokens, heads]` each.
    """
    tokens, heads, _ = _shape("q", q, "tokens", "heads", "width")
    _shape("kv", kv, "rows", "1", "width")
    _shape("indices", indices, "tokens", "1", "topk")
    out, stats = _new_output(q, "d_v", d_v), q.new_empty(tokens, heads, 2, dtype=torch.float32)
    counts = checked_indices("topk_length", topk_length, tokens)
    MLA.run(_arguments(q, kv, out, sm_scale, attn_sink, stats=stats, indices=indices[:, 0], counts=counts))
    largest, total = stats.unbind(-1)
    return out, largest.contiguous(), _mark_empty(total.log().add_(largest))


def _arguments(
    q: Tensor, cache: Tensor, out: Tensor, scale: float, sinks: Tensor | None, **others: Any
) -> Arguments:
    return dict(q=q, cache=cache, out=out, scale=scale, sinks=sinks, softmax_omits_sinks=True, **others)


def _shape(name: str, tensor: Tensor, *axes: str) -> torch.Size:
    shape = require_tensor(name, tensor).shape
    if len(shape) != len(axes) or any(
        axis == "1" and size != 1 for axis, size in zip(axes, shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}], got {list(shape)}")
    return shape


def _new_output(q: Tensor, name: str, dim_v: int) -> Tensor:
    if not isinstance(dim_v, int) or not 0 < dim_v <= q.shape[-1]:
        raise ValueError(f"{name} must be from 1 to q's width, {q.shape[-1]}, got {dim_v!r}")
    return q.new_empty(*q.shape[:-1], dim_v)


def _cache(name: str, cache: Tensor, is_packed: bool) -> Tensor:
    """Packed rows may come as bytes of any dtype."""
    row = _shape(name, cache, "pages", "page_size", "kv_heads", "width")[-1]
    has_bytes = cache.dtype in (PACKED, FP8, torch.int8)
    if not is_packed:
        if has_bytes:
            raise ValueError(f"{name} has dtype {cache.dtype}, which needs is_fp8_kvcache")
        return cache
    if not has_bytes or row != PACKED_BYTES:
        raise ValueError(
            f"with is_fp8_kvcache, {name} must have rows of 656 bytes, got {row} of {cache.dtype}"
        )
    return cache.view(PACKED)


def _schedule(metadata: FlashMLASchedMeta, cache_seqlens: Tensor, batch: int) -> Tensor:
    """Other lengths than the first call's cost time, but give the right result."""
    checked_indices("cache_seqlens", cache_seqlens, batch)
    kept = metadata.tile_scheduler_metadata
    if kept is None:
        kept = mla.schedule(cache_seqlens)
        metadata.tile_scheduler_metadata = None if kept.is_meta else kept
    elif len(kept) != batch + 1:
        raise ValueError(f"tile_scheduler_metadata was made for a batch of {len(kept) - 1}, got {batch}")
    return kept


def _by_token(name: str, counts: Tensor | None, q: Tensor) -> Tensor | None:
    counts = checked_indices(name, counts, len(q))
    return None if counts is None else counts[:, None].expand(q.shape[:2])


def _mark_empty(lse: Tensor) -> Tensor:
    return lse.nan_to_num_(math.nan, math.inf, math.inf)
