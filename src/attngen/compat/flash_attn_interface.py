"""The forward functions of FlashAttention-3's `flash_attn_interface` module, on attngen's kernels.

The LSE is float32 `[batch, heads, tokens]`, or `[heads, tokens]` for ragged queries, and -inf for a row that
sees no key. `extras` are the keywords that vLLM and SGLang add, which docs/flash-attention.md lists.
float8_e4m3fn inputs give a bfloat16 output.
"""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._families.attention.merge import merge
from attngen.compat._flash.attend import attend_batch, attend_varlen
from attngen.compat._flash.kvcache import Cache, NewTokens, attend_cache
from attngen.compat._flash.latent import without_keys
from attngen.compat._flash.options import NO_WINDOW, check_dtype, either, read_options
from attngen.compat._flash.tensors import check_head_size, dense_rows, padded, unpadded, unstack

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """Attends over `[batch, tokens, heads, dim]` tensors. `v` may have a head size of its own.

    Returns:
        The output, or `(out, lse)` with `return_attn_probs`.
    """
    options = read_options(
        3,
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        extras,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        qv=qv,
        num_splits=num_splits,
    )
    out, lse = attend_batch(q, k, v, options)
    return out if lse is None else (out, lse)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func` on `[batch, tokens, 3, heads, dim]`.

    With `num_heads_q`, `qkv` may be `[batch, tokens, heads + 2 * kv_heads, dim]`.
    """
    is_stacked = require_tensor("qkv", qkv).ndim != 4
    q, k, v = unstack("qkv", qkv, 3) if is_stacked else _split_heads(qkv, num_heads_q)
    options = read_options(
        3,
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        extras,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
    )
    out, lse = attend_batch(q, k, v, options)
    return out if lse is None else (out, lse)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Any = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    only_qv: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func` on ragged `[tokens, heads, dim]` tensors. A side without offsets is batched.

    `seqused_q` and `seqused_k` count each sequence's tokens in use. With `block_table` or `page_table`,
    `k` and `v` are `[pages, page_size, kv_heads, dim]`. With `only_qv`, `q` and `k` are not read.
    """
    options = read_options(
        3,
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_attn_probs,
        extras,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        qv=qv,
        num_splits=num_splits,
    )
    if only_qv:
        q, k = without_keys(options, v)
    if page_table is not None:
        block_table = either("block_table", block_table, "page_table", page_table)
    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    out, lse = attend_varlen(q, k, v, *bounds, options, seqused_q, seqused_k, block_table)
    return out if lse is None else (out, lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    only_qv: bool = False,
    **extras: Any,
) -> Any:
    """Version 2's function of this name, for ragged queries and new tokens too.

    `cu_seqlens_k_new` delimits `k` and `v`, and means nothing without them. `rotary_seqlens` replaces
    `cache_seqlens` in the rotation. With `only_qv`, `q` and `k_cache` are not read.

    Returns:
        The output. With `return_softmax_lse`, `(out, lse)` and two empty tensors, for the accumulators.
    """
    options = read_options(
        3,
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse,
        extras,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        attention_chunk=attention_chunk,
        qv=qv,
        num_splits=num_splits,
    )
    if only_qv:
        if k is not None or v is not None:
            raise NotImplementedError("only_qv excludes new k and v. Write them with attngen.mla.append")
        q, k_cache = without_keys(options, v_cache)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    out, lse = attend_cache(q, cache, new, options, cu_seqlens_q, max_seqlen_q)
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Joins `[splits, batch, tokens, heads, dim]` outputs by their `[splits, batch, tokens, heads]` LSEs.

    Returns:
        The output, and its LSE as a `[batch, tokens, heads]` view of `[batch, heads, tokens]` memory.
    """
    shape = require_tensor("out_partial", out_partial).shape
    if len(shape) != 5:
        raise ValueError(
            f"out_partial must have shape [splits, batch, tokens, heads, dim], got {list(shape)}"
        )
    _, batch, tokens, heads, dim = shape
    parts = padded(dense_rows(out_partial))
    if out is None:
        result = parts.new_empty(parts.shape[1:], dtype=out_dtype)
    else:
        check_head_size("out", require_tensor("out", out), dim)
        if out_dtype not in (None, out.dtype):
            raise ValueError(f"out must have out_dtype, {out_dtype}, got {out.dtype}")
        result = padded(out)
    lse = parts.new_empty(batch, heads, tokens, dtype=torch.float32).transpose(1, 2)
    merge(parts, lse_partial, out=result, softmax_out=lse)
    return unpadded(result, dim, out), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    num_heads: int | None = None,
    num_heads_k: int | None = None,
) -> Tensor:
    """One int32 zero, to pass as `scheduler_metadata`: attngen's kernels share out their work themselves.

    `num_heads` and `num_heads_k` are SGLang's names for the two head counts.
    """
    check_dtype("qkv_dtype", qkv_dtype, 3)
    return require_tensor("cache_seqlens", cache_seqlens).new_zeros(1, dtype=torch.int32)


def _split_heads(qkv: Tensor, heads: int | None) -> tuple[Tensor, ...]:
    total = qkv.shape[2]
    if heads is None or not 0 < heads < total or (total - heads) % 2:
        raise ValueError(f"num_heads_q must leave k and v equal shares of qkv's {total} heads, got {heads}")
    return qkv.tensor_split((heads, (total + heads) // 2), dim=2)
