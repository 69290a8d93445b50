"""The functions of FlashAttention-2's `flash_attn` package, on attngen's kernels.

The LSE is float32 `[batch, heads, tokens]`, or `[heads, tokens]` for ragged queries, and +inf for a row that
sees no key. `extras` are the keywords that vLLM and SGLang add, which docs/flash-attention.md lists.
"""

from typing import Any

from torch import Tensor

from attngen.compat._flash.attend import attend_batch, attend_varlen
from attngen.compat._flash.kvcache import Cache, NewTokens, attend_cache
from attngen.compat._flash.options import NO_WINDOW, Options, read_options
from attngen.compat._flash.tensors import Result, unstack

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """Attends over `[batch, tokens, heads, dim]` tensors.

    Returns:
        The output. With `return_attn_probs`, `(out, lse, S_dmask)`; the last is empty.
    """
    options = _read_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, extras
    )
    return _returned(attend_batch(q, k, v, options), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func` on `[batch, tokens, 3, heads, dim]`."""
    q, k, v = unstack("qkv", qkv, 3)
    options = _read_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, extras
    )
    return _returned(attend_batch(q, k, v, options), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_func` with keys and values as `[batch, tokens, 2, kv_heads, dim]`."""
    k, v = unstack("kv", kv, 2)
    options = _read_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, extras
    )
    return _returned(attend_batch(q, k, v, options), return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    **extras: Any,
) -> Any:
    """`flash_attn_func` on ragged `[tokens, heads, dim]` tensors.

    With `block_table`, `k` and `v` are `[pages, page_size, kv_heads, dim]`, and the keys' lengths come from
    `seqused_k`, or else from `cu_seqlens_k`.
    """
    options = _read_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, extras
    )
    result = attend_varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options, None, seqused_k, block_table
    )
    return _returned(result, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_varlen_func` on `[tokens, 3, heads, dim]`."""
    q, k, v = unstack("qkv", qkv, 3, ragged=True)
    options = _read_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, extras
    )
    result = attend_varlen(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, options)
    return _returned(result, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **extras: Any,
) -> Any:
    """`flash_attn_varlen_func` with keys and values as `[tokens, 2, kv_heads, dim]`."""
    k, v = unstack("kv", kv, 2, ragged=True)
    options = _read_options(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, extras
    )
    result = attend_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, options)
    return _returned(result, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    **extras: Any,
) -> Any:
    """Writes `k` and `v` into the caches from slot `cache_seqlens` on, then attends over the caches.

    The caches are `[rows, slots, kv_heads, dim]`, or pages with `block_table`. A sequence uses row
    `cache_batch_idx` from slot `cache_leftpad`. The rotary tables rotate new key i at `cache_seqlens` + i,
    and the queries likewise under a causal mask or a window; otherwise all at `cache_seqlens`.

    Returns:
        The output, or `(out, lse)` with `return_softmax_lse`.
    """
    options = read_options(
        2,
        softmax_scale,
        causal,
        window_size,
        softcap,
        return_softmax_lse,
        extras,
        alibi_slopes=alibi_slopes,
        num_splits=num_splits,
    )
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    return _returned(attend_cache(q, cache, new, options), with_dropout_mask=False)


def _read_options(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_lse: bool,
    extras: dict[str, Any],
) -> Options:
    """Those of every function without a cache, in their order there."""
    if dropout_p and return_lse:
        raise NotImplementedError("attngen never forms S_dmask, so dropout_p excludes return_attn_probs")
    return read_options(
        2,
        scale,
        causal,
        window_size,
        softcap,
        return_lse,
        extras,
        dropout_p=dropout_p,
        alibi_slopes=alibi_slopes,
    )


def _returned(result: Result, with_dropout_mask: bool) -> Any:
    out, lse = result
    if lse is None:
        return out
    return (out, lse, out.new_empty(0)) if with_dropout_mask else result
