"""FlashMLA's functions for decode and sparse prefill."""

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from attngen import mla
from attngen._core.arguments import Arguments
from attngen._core.checks import refuse_given, require_tensor
from attngen._core.eager import with_views_taken
from attngen._core.formats import FP8
from attngen._families.mla.operation import MLA, run_each_kv_head
from attngen._families.mla.reference.rows import PACKED, packed_sizes
from attngen._families.mla.reference.v4_rows import ScalesAfter, with_layout_unpacked
from attngen.compat._flash.latent import unsplit_schedule
from attngen.compat._flash.tensors import indices as checked_indices

_PART_WIDTH = 8  # of a row of FlashMLA's tile_scheduler_metadata
_ROWS_OF_TWO_LAYOUTS = (528, 288)
_FIGURES = ("lse", "max_scores")
_RESULTS = ("out", *_FIGURES)


@dataclass
class FlashMLASchedMeta:
    """Holds a step's schedule, which the first dense call makes for the layers after it.

    With `num_splits`, that is the schedule, and the other tensor is not read.
    """

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """An empty schedule, and None for `num_splits`. The arguments of older releases are not needed."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(cache_seqlens: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """The schedule as two tensors, which may be copied into a graph's buffers. It needs the lengths alone.

    Returns:
        `tile_scheduler_metadata`, one row of zeros, and `num_splits`, int32 `[batch + 1]`.
    """
    schedule = mla.schedule(cache_seqlens)
    return schedule.new_zeros(1, _PART_WIDTH), schedule


get_mla_metadata_dense_fp8 = get_mla_decoding_metadata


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
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    kv_format: str | None = None,
    use_legacy: bool | None = None,
    scales_after: ScalesAfter | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from `[batch, tokens, heads, width]` over a cache `[pages, page_size, kv_heads, width]`.

    With `indices`, `[batch, tokens, topk]`, each token attends the slots that it lists, and `topk_length`
    counts those of each sequence. `is_fp8_kvcache` says that a row of the cache is 656 packed bytes, or 584,
    528 or 288 for a width of 512; or else `width` FP8 values, which `descale_k` multiplies. An FP8 `q` has
    `descale_q`, and gives bfloat16. FlashMLA's releases lay rows of 528 and 288 bytes out in two ways, so
    those need `scales_after`, as in `mla.append`; or `use_legacy`, whose kernels have them after the page.

    Returns:
        The output `[batch, tokens, heads, head_dim_v]`, and the float32 LSE `[batch, heads, tokens]`.
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        kind = type(tile_scheduler_metadata).__name__
        raise TypeError(f"tile_scheduler_metadata must come from get_mla_metadata, got {kind}")
    if num_splits is not None:
        raise ValueError("num_splits must be None, as get_mla_metadata gives it")
    if kv_format not in (None, "V32"):
        raise NotImplementedError(f"attngen has no kernel for a kv_format of {kv_format!r}, only for 'V32'")
    batch, tokens, heads, width = shape = _shape("q", q, 4, "batch, tokens, heads, width")
    if q.dtype == FP8:  # the kernels widen the cache instead
        q = (q.bfloat16() if descale_q is None else q.float() * _one_value("descale_q", descale_q)).bfloat16()
    new = _RESULTS if out is None else _FIGURES
    out = _output(q, shape, "head_dim_v", head_dim_v, out)
    lse = q.new_empty(batch, heads, tokens, dtype=torch.float32)
    cache = _cache("k_cache", k_cache, is_fp8_kvcache, width)
    scale = width**-0.5 if softmax_scale is None else softmax_scale
    call = _arguments(q, cache, out, scale, attn_sink)
    call["lse.mT"] = lse
    if descale_k is not None and cache.dtype == FP8:
        call["cache_scale"] = _one_value("descale_k", descale_k)
    if scales_after is None and use_legacy is not None and cache.shape[-1] in _ROWS_OF_TWO_LAYOUTS:
        scales_after = "page" if use_legacy else "row"
    if scales_after is not None:
        call |= with_layout_unpacked({"scales_after": scales_after})

    if indices is None:
        if not extra_k_cache is extra_indices_in_kvcache is topk_length is extra_topk_length is None:
            refuse_given(
                "needs indices",
                extra_k_cache=extra_k_cache,
                extra_indices_in_kvcache=extra_indices_in_kvcache,
                topk_length=topk_length,
                extra_topk_length=extra_topk_length,
            )
        if block_table is None or cache_seqlens is None:
            raise ValueError("a call without indices needs block_table and cache_seqlens")
        if (kv_heads := cache.shape[2]) == 0 or heads % kv_heads:
            raise ValueError(f"k_cache's heads must divide q's {heads}, got {kv_heads}")
        call["page_table"], call["kv_lens"], call["causal"] = block_table, cache_seqlens, causal
        call["schedule"] = _schedule(tile_scheduler_metadata, cache_seqlens, batch, enable_batch_invariant)
        if kv_heads > 1:
            run_each_kv_head(with_views_taken(call))
            return out, lse
    else:
        if causal:
            raise ValueError("causal excludes indices, which alone say what a token sees")
        if enable_batch_invariant:
            call["batch_invariant"] = True
        call["indices"] = indices
        if topk_length is not None:
            call["counts"] = _by_token("topk_length", topk_length, q)
        if extra_k_cache is not None:
            call["extra_cache"] = _cache("extra_k_cache", extra_k_cache, is_fp8_kvcache, width)
        if extra_indices_in_kvcache is not None:
            call["extra_indices"] = extra_indices_in_kvcache
        if extra_topk_length is not None:
            call["extra_counts"] = _by_token("extra_topk_length", extra_topk_length, q)
    MLA.run(call, None, None, new)
    return out, lse


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's dense call over FP8 rows, with the tensors of `get_mla_metadata_dense_fp8`."""
    metadata = FlashMLASchedMeta(tile_scheduler_metadata, require_tensor("num_splits", num_splits))
    call = q, k_cache, block_table, cache_seqlens, head_dim_v, metadata, None, softmax_scale, causal
    return flash_mla_with_kvcache(*call, is_fp8_kvcache=True, descale_q=descale_q, descale_k=descale_k)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    return_log2_lse: bool | None = None,
    use_legacy: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends from `[tokens, heads, width]` over the rows of `kv`, `[rows, 1, width]`, that each token lists.

    `indices` is `[tokens, 1, topk]`, and `topk_length` counts those of each token.
    `use_legacy` has no effect.

    Returns:
        The output `[tokens, heads, d_v]`, and the largest score and the LSE, float32 `[tokens, heads]` each.
        With `return_log2_lse`, both are divided by ln 2.
    """
    tokens, heads, _ = shape = _shape("q", q, 3, "tokens, heads, width")
    _require_one_head("kv", kv, "rows, 1, width")
    _require_one_head("indices", indices, "tokens, 1, topk")
    new = _RESULTS if out is None else _FIGURES
    out, lse = _output(q, shape, "d_v", d_v, out), q.new_empty(tokens, heads, dtype=torch.float32)
    call, largest = _arguments(q, kv, out, sm_scale, attn_sink), torch.empty_like(lse)
    call["indices.squeeze(-2)"], call["lse"], call["max_scores"] = indices, lse, largest
    if topk_length is not None:
        call["counts"] = checked_indices("topk_length", topk_length, tokens)
    MLA.run(call, None, None, new)
    if return_log2_lse:
        return out, largest.div_(math.log(2)), lse.div_(math.log(2))
    return out, largest, lse


def flash_mla_sparse_fwd_small_heads(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    active_heads: int,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """SGLang's `flash_mla_sparse_fwd` for the first `active_heads` alone, as the others are padding."""
    heads = _shape("q", q, 3, "tokens, heads, width")[1]
    if not isinstance(active_heads, int) or not 0 < active_heads <= heads:
        raise ValueError(f"active_heads must be from 1 to q's {heads} heads, got {active_heads!r}")
    sinks = None if attn_sink is None else require_tensor("attn_sink", attn_sink)[:active_heads]
    return flash_mla_sparse_fwd(q[:, :active_heads], kv, indices, sm_scale, 512, sinks, topk_length)


def _arguments(q: Tensor, cache: Tensor, out: Tensor, scale: float, sinks: Tensor | None) -> Arguments:
    call = {"q": q, "cache": cache, "out": out, "scale": scale, "flips_empty_lse": True}
    if sinks is not None:
        call["sinks"], call["softmax_omits_sinks"] = sinks, True
    return call


def _shape(name: str, tensor: Tensor, rank: int, axes: str) -> torch.Size:
    if not isinstance(tensor, Tensor) or len(shape := tensor.shape) != rank:
        _refuse_shape(name, tensor, axes)
    return shape


def _require_one_head(name: str, tensor: Tensor, axes: str) -> None:
    if not isinstance(tensor, Tensor) or len(shape := tensor.shape) != 3 or shape[1] != 1:
        _refuse_shape(name, tensor, axes)


def _refuse_shape(name: str, tensor: Tensor, axes: str) -> NoReturn:
    raise ValueError(f"{name} must have shape [{axes}], got {list(require_tensor(name, tensor).shape)}")


def _output(q: Tensor, q_shape: torch.Size, name: str, dim_v: int, out: Tensor | None) -> Tensor:
    *rows, width = q_shape
    if not isinstance(dim_v, int) or not 0 < dim_v <= width:
        raise ValueError(f"{name} must be from 1 to q's width, {width}, got {dim_v!r}")
    if out is None:
        return q.new_empty(*rows, dim_v)
    if require_tensor("out", out).shape != (*rows, dim_v):
        raise ValueError(f"out must have shape {[*rows, dim_v]}, got {list(out.shape)}")
    return out


def _one_value(name: str, scale: Tensor) -> Tensor:
    if require_tensor(name, scale).dtype != torch.float32 or scale.numel() != 1:
        raise ValueError(f"{name} must be one float32, got {scale.dtype} {list(scale.shape)}")
    return scale.reshape(1)


def _cache(name: str, cache: Tensor, is_fp8: bool, width: int) -> Tensor:
    """Rows of FP8, packed or not, may come as bytes of any dtype."""
    row = _shape(name, cache, 4, "pages, page_size, kv_heads, width")[-1]
    has_bytes = cache.dtype in (PACKED, FP8, torch.int8)
    if not is_fp8:
        if has_bytes:
            raise ValueError(f"{name} has dtype {cache.dtype}, which needs is_fp8_kvcache")
        return cache
    sizes = (*packed_sizes(width), width)
    if not has_bytes or row not in sizes:
        raise ValueError(
            f"with is_fp8_kvcache, {name} must have rows of {' or '.join(map(str, sizes))} bytes, "
            f"got {row} of {cache.dtype}"
        )
    dtype = FP8 if row == width else PACKED
    return cache if cache.dtype == dtype else cache.view(dtype)


def _schedule(metadata: FlashMLASchedMeta, cache_seqlens: Tensor, batch: int, unsplit: bool) -> Tensor:
    """Other lengths than the first call's cost time, but give the right result."""
    checked_indices("cache_seqlens", cache_seqlens, batch)
    if unsplit:
        return unsplit_schedule(cache_seqlens)
    if (given := checked_indices("num_splits", metadata.num_splits, batch + 1)) is not None:
        return given
    kept = metadata.tile_scheduler_metadata
    if kept is None:
        kept = mla.schedule(cache_seqlens)
        metadata.tile_scheduler_metadata = None if kept.is_meta else kept
    elif kept.shape[0] != batch + 1:
        raise ValueError(f"tile_scheduler_metadata was made for a batch of {len(kept) - 1}, got {batch}")
    return kept


def _by_token(name: str, counts: Tensor, q: Tensor) -> Tensor:
    batch, tokens, _, _ = q.shape
    checked_indices(name, counts, batch)
    return counts.unsqueeze(1).expand(batch, tokens)
