"""The one attention call behind every drop-in."""

from typing import Any

import torch
from torch import Tensor

from attngen._attention import attention
from attngen._checks import require_tensor
from attngen._paged_attention import paged_attention
from attngen.compat._latent import attend_latent, check_latent
from attngen.compat._lse import flash_lse
from attngen.compat._options import Descales, Options, check_dtype
from attngen.compat._sequences import Tokens, length_bound, per_sequence
from attngen.compat._tensors import check_head_size, check_heads, dense_rows, indices, padded, table, unpadded

Result = tuple[Tensor, Tensor | None]  # the output, and the LSE if it was asked for


def attend_batch(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    check_inputs(q, k, v, options)
    return attend(Tokens(q), Tokens(dense_rows(k)), dense_rows(v), options, v.shape[-1])


def attend_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    options: Options,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Result:
    pages = table("block_table", block_table)
    check_inputs(q, k, v, options, cu_seqlens_q is not None, cu_seqlens_k is not None and pages is None)
    queries = read_queries(q, cu_seqlens_q, max_seqlen_q, seqused_q)
    offsets = indices("cu_seqlens_k", cu_seqlens_k, queries.batch + 1)
    used = indices("seqused_k", seqused_k, queries.batch)
    if pages is None:
        keys = Tokens(dense_rows(k), offsets, used, length_bound(max_seqlen_k))
        return attend(queries, keys, dense_rows(v), options, v.shape[-1])
    if used is None:
        if offsets is None:
            raise ValueError("block_table needs seqused_k or cu_seqlens_k, got neither")
        used = offsets.diff()
    keys = Tokens(k, None, used, length_bound(max_seqlen_k) or pages.shape[1] * k.shape[1])
    return attend(queries, keys, v, options, v.shape[-1], pages, batch_invariant=options.unsplit)


def check_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    ragged_q: bool = False,
    ragged_k: bool = False,
    suffix: str = "",
) -> None:
    check_heads("q", q, ragged_q)
    check_heads("k" + suffix, k, ragged_k)
    check_heads("v" + suffix, v, ragged_k)
    for name, heads in (("q", q), ("k" + suffix, k), ("v" + suffix, v)):
        check_dtype(name, heads.dtype, options.version)
    check_head_size("k" + suffix, k, q.shape[-1])
    if options.out is not None:
        check_heads("out", options.out, ragged_q)
        check_head_size("out", options.out, v.shape[-1])
    if options.qv is not None:
        check_latent(q, k, v, options)


def read_queries(
    q: Tensor, cu_seqlens_q: Tensor | None, max_seqlen_q: int | None, seqused_q: Tensor | None = None
) -> Tokens:
    queries = Tokens(q, indices("cu_seqlens_q", cu_seqlens_q))
    if seqused_q is not None:  # max_seqlen_q may then bound only the tokens in use
        return Tokens(q, queries.offsets, indices("seqused_q", seqused_q, queries.batch))
    return queries if cu_seqlens_q is None else Tokens(q, queries.offsets, None, length_bound(max_seqlen_q))


def attend(
    queries: Tokens,
    keys: Tokens,
    v: Tensor,
    options: Options,
    dim_v: int,
    pages: Tensor | None = None,
    kv_starts: Tensor | None = None,
    batch_invariant: bool = False,
) -> Result:
    """With `pages`, the keys and `v` are a paged cache. `dim_v` is v's head size before any padding."""
    if options.qv is not None:
        return attend_latent(queries, keys, v, options, pages, kv_starts)
    q, k, v = padded(dense_rows(queries.heads)), padded(keys.heads), padded(v)
    scale = options.scale
    if scale is None and q.shape[-1] != queries.heads.shape[-1]:
        scale = queries.heads.shape[-1] ** -0.5
    shared: dict[str, Any] = {
        "causal": options.causal,
        "scale": scale,
        "window": options.window,
        "chunk_size": options.chunk_size,
        "softcap": options.softcap,
        "alibi_slopes": options.alibi_slopes,
        "sinks": options.sinks,
        "cu_seqlens_q": queries.offsets,
        "max_seqlen_q": queries.longest,
        "q_lens": queries.used,
        "kv_starts": kv_starts,
        "return_softmax": "lse" if options.return_lse else None,
        "batch_invariant": batch_invariant,
        "out": None if options.out is None else padded(options.out),
    }
    if options.descales is not None and k.numel():
        is_fp8 = q.dtype == torch.float8_e4m3fn
        shared.update(_scales(options.descales, queries.batch, k.shape[-2], is_fp8))
        if pages is None and not is_fp8:  # with 16-bit queries, only paged calls take scales
            pages = keys.own_pages()
            if keys.offsets is not None:
                k, v, shared["kv_starts"] = k.unsqueeze(0), v.unsqueeze(0), keys.offsets[:-1]
    if pages is None:
        result = attention(q, k, v, cu_seqlens_k=keys.offsets, kv_lens=keys.used, **shared)
    else:
        result = paged_attention(q, k, v, pages, per_sequence(keys.lengths(), queries), **shared)
    if isinstance(result, Tensor):
        return unpadded(result, dim_v, options.out), None
    return unpadded(result[0], dim_v, options.out), flash_lse(result[1], queries, keys, options)


def _scales(descales: Descales, batch: int, kv_heads: int, is_fp8: bool) -> dict[str, Tensor | None]:
    """A 16-bit q takes no scale, but its descale multiplies the scores just as k's does."""
    q, k, v = descales
    for name, scales in (("q_descale", q), ("k_descale", k), ("v_descale", v)):
        if scales is None:
            continue
        if require_tensor(name, scales).dtype != torch.float32 or scales.shape != (batch, kv_heads):
            raise ValueError(
                f"{name} must be float32 [{batch}, {kv_heads}], got {scales.dtype} {list(scales.shape)}"
            )
    if is_fp8:
        return {"q_scale": q, "k_scale": k, "v_scale": v}
    return {"k_scale": k if q is None else q if k is None else q * k, "v_scale": v}
