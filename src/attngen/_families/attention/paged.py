"""Attention over a paged cache."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.signatures import implemented_by
from attngen._families.attention.mask import Mask
from attngen._families.attention.operation import attend
from attngen._families.attention.options import Backend, Factors, Softmax, Window
from attngen._families.attention.outputs import Result, checked_output
from attngen._families.attention.variant import BoundVariant


def _paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Result:
    if page_table is None:  # which the library would take for caches that are not paged
        require_tensor("page_table", page_table)
    owns_out = out is None
    if out is None or out_dtype is not None:
        out = checked_output(q, "v_cache", v_cache, out, out_dtype)
    arguments = {
        "q": q,
        "k": k_cache,
        "v": v_cache,
        "out": out,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "causal": causal,
    }
    return attend(arguments, owns_out, options)


@implemented_by(_paged_attention)
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
    key_ranges: Tensor | None = None,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    distance_bias: Tensor | None = None,
    query_distance_bias: Tensor | None = None,
    variant: BoundVariant | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    out_block_scales: Tensor | None = None,
    tree_mask: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    kept_tokens: int | None = None,
    ring_size: int | None = None,
    key_blocks: Tensor | None = None,
    query_key_blocks: Tensor | None = None,
    key_block_size: int | None = None,
    shared_prefixes: Tensor | None = None,
    fast_fp8: bool = False,
    skip_softmax: Factors | None = None,
    skip_counts: Tensor | None = None,
    return_softmax: Softmax | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """`attention` over a paged KV cache: prompts, chunks and generation steps, in one batch if need be.

    Args:
        q: As in `attention`, but not int8. An FP8 q needs caches of its own dtype.
        k_cache: `[pages, page_size, kv_heads, dim]`, in q's dtype, float8_e4m3fn, float8_e5m2 or int8; or
            NVFP4, as uint8 or float4_e2m1fn_x2 with half as many elements in the last axis.
        v_cache: As `k_cache`, with a head size of its own.
        page_table: `[batch, pages]`. Entries of pages that are not in use may hold anything.
        kv_lens: `[batch]`. Each sequence's number of keys, its new tokens included.
        causal: Hides keys after each query's position.
        k_scale: Positive float32: one value, `[kv_heads]` or `[batch, kv_heads]`. real = stored * scale.
        v_scale: Likewise.
        k_block_scales: For NVFP4: float8_e4m3fn or uint8 `[pages, page_size, kv_heads, dim / 16]`.
        v_block_scales: Likewise.
        out_dtype: As in `attention`. Here the result of a 16-bit q may be quantised too.
        tree_mask: int32 `[..., words]`, a row for each query token. Bit j lets a draft token see draft j.
            Rows without their own bit, and sequences of more than 32 * words queries, are plain causal.
        cache_indirection: `[requests, beams, slots]`: through which beam's pages each slot is read.
        kept_tokens: This many first tokens stay visible left of the window.
        ring_size: The slots of a bounded cache, in which tokens after the kept ones cycle.
        key_blocks: `[batch, kv_heads | 1, n]`. The distinct blocks of keys to attend, in any order. No other
            is read. Entries that are negative, or past the length, are skipped.
        query_key_blocks: In its place, `[..., kv_heads | 1, n]`: a list for each query token.
        key_block_size: The keys in a block of those lists: a multiple of 4.
        shared_prefixes: From `find_shared_prefixes`. It changes the speed, and results only by rounding.

    The other options, the result and the errors are those of `attention`.
    """
