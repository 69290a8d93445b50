"""DeepGEMM's functions for the sparse-attention indexer, with their signatures. See docs/indexer.md."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.checks import require_tensor
from attngen._families.indexer.logits import score
from attngen._families.indexer.reference.formats import expect_page_size, unpack_pair
from attngen._families.indexer.reference.logits import Queries, packed_call, paged_call
from attngen.compat._skip_head_mid import fp8_gemm_nt_skip_head_mid
from attngen.compat._sparse_logits import (
    fp8_fp4_paged_sparse_mqa_logits,
    fp8_fp4_sparse_mqa_logits,
    get_paged_sparse_mqa_logits_metadata,
    get_sparse_mqa_logits_metadata,
)

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_fp4_paged_sparse_mqa_logits",
    "fp8_fp4_sparse_mqa_logits",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata_legacy",
    "get_paged_mqa_logits_metadata",
    "get_paged_sparse_mqa_logits_metadata",
    "get_sparse_mqa_logits_metadata",
]

_PADDING = 256  # columns
_ROW_ALIGNMENT = 1024  # bytes

_Logits = Callable[..., Tensor]


def _or_without_clean_logits(position: int, successor: str) -> Callable[[_Logits], _Logits]:
    """Later releases of DeepGEMM never clean, and take `successor` at the `position` of `clean_logits`."""

    def decorate(function: _Logits) -> _Logits:
        @functools.wraps(function)
        def either(*args: Any, **options: Any) -> Tensor:
            if len(args) <= position or isinstance(args[position], bool):
                return function(*args, **options)
            if successor in options or any(later is not None for later in args[position + 1 :]):
                raise TypeError(f"clean_logits must be a bool, got {type(args[position]).__name__}")
            return function(*args[:position], False, **{successor: args[position]}, **options)

        return either

    return decorate


@_or_without_clean_logits(5, "max_seqlen_k")
def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    *,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """`attngen.indexer.logits`. A positive `max_seqlen_k` compresses the result, and must hold each range.

    `schedule_meta` is a speed hint, and is not needed.
    """
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    return _packed_logits(q, kv, weights, ranges, clean_logits, max_seqlen_k, logits_dtype)


@_or_without_clean_logits(5, "max_seqlen_k")
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """`fp8_fp4_mqa_logits` for FP8 queries and float32 logits."""
    queries, ranges = require_tensor("q", q), (cu_seq_len_k_start, cu_seq_len_k_end)
    return _packed_logits(queries, kv, weights, ranges, clean_logits, max_seqlen_k, torch.float32)


def get_mqa_logits_metadata_legacy(
    cu_seq_len_k_start: Tensor, cu_seq_len_k_end: Tensor, num_kv_tokens: int, num_heads: int
) -> Tensor:
    """It is empty: packed keys are shared out by the kernel itself."""
    return require_tensor("cu_seq_len_k_start", cu_seq_len_k_start).new_empty(0)


def fp8_fp4_mqa_logits_legacy(
    q: Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: Tensor | None = None,
) -> Tensor:
    """SGLang's name for `fp8_fp4_mqa_logits` with `clean_logits`. FP8 queries may come without a pair."""
    ranges = cu_seq_len_k_start, cu_seq_len_k_end
    return _packed_logits(q, kv, weights, ranges, clean_logits, max_seqlen_k, logits_dtype)


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """`attngen.indexer.schedule`. It has DeepGEMM's shape, but neither library can use the other's."""
    expect_page_size("block_kv", block_kv)
    return indexer.schedule(_per_query(context_lens), indices=indices, blocks=num_sms)


@_or_without_clean_logits(7, "indices")
def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """`attngen.indexer.paged_logits`. `max_context_len` must hold each length."""
    values, _ = unpack_pair("q", q)
    out = _padded(values, values.shape[:2].numel(), "max_context_len", max_context_len, logits_dtype)
    lengths, schedule = _per_query(context_lens), require_tensor("schedule_meta", schedule_meta)
    call = paged_call(q, kv_cache, weights, block_table, lengths, clean_logits, out=out, whole_ranges=True)
    return score(call | {"indices": indices, "schedule": schedule}, out_is_new=True)


@_or_without_clean_logits(7, "indices")
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_fp4_paged_mqa_logits` for FP8 queries and float32 logits."""
    paging = context_lens, block_table, schedule_meta, max_context_len
    queries = require_tensor("q", q), None
    return fp8_fp4_paged_mqa_logits(
        queries, kv_cache, weights, *paging, clean_logits=clean_logits, indices=indices
    )


def _packed_logits(
    q: Queries,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    ranges: tuple[Tensor, Tensor],
    clean_logits: bool,
    max_seqlen_k: int,
    logits_dtype: torch.dtype,
) -> Tensor:
    (values, _), (keys, _) = unpack_pair("q", q), unpack_pair("kv", kv)
    rows, key_count = values.shape[:1].numel(), keys.shape[:1].numel()
    if max_seqlen_k:
        out = _padded(values, rows, "max_seqlen_k", max_seqlen_k, logits_dtype)
    else:
        out = _padded(values, rows, "kv", key_count, logits_dtype, spare=_PADDING)
    width = max_seqlen_k or None
    return score(
        packed_call(q, kv, weights, *ranges, clean_logits, width, out=out, whole_ranges=bool(width)),
        out_is_new=True,
    )


def _per_query(context_lens: Tensor) -> Tensor:
    if require_tensor("context_lens", context_lens).ndim != 2:
        raise ValueError(f"context_lens must have shape [batch, next_n], got {list(context_lens.shape)}")
    return context_lens


def _padded(like: Tensor, rows: int, name: str, columns: int, dtype: torch.dtype, spare: int = 0) -> Tensor:
    """Logits with DeepGEMM's row stride, on which its callers' own top-k kernels rely."""
    if columns < 0:
        raise ValueError(f"{name} must be at least 0, got {columns}")
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"logits_dtype must be float32 or bfloat16, got {dtype}")
    multiple = _ROW_ALIGNMENT // dtype.itemsize
    stride = (columns + spare + multiple - 1) // multiple * multiple
    whole = like.new_empty(rows, stride, dtype=dtype)
    return whole if stride == columns else whole.narrow(1, 0, columns)
