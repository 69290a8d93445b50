"""The one attention call behind every drop-in."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.formats import FP8
from attngen._families.attention.api import attention
from attngen._families.attention.paged import paged_attention
from attngen.compat._latent import attend_latent, check_latent
from attngen.compat._lse import flash_lse
from attngen.compat._options import Options, check_dtype
from attngen.compat._sequences import Tokens, length_bound, per_sequence
from attngen.compat._tensors import check_head_size, check_heads, dense_rows, indices, padded, table, unpadded

Result = tuple[Tensor, Tensor | None]  # the output, and the LSE if it was asked for

_16_BIT = (torch.bfloat16, torch.float16)


def attend_batch(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    check_inputs(q, k, v, options)
    return attend(Tokens(q), Tokens(dense_rows(k)), dense_rows(v), options)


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
        return attend(queries, keys, dense_rows(v), options)
    if used is None:
        if offsets is None:
            raise ValueError("block_table needs seqused_k or cu_seqlens_k, got neither")
        used = offsets.diff()
    keys = Tokens(k, None, used, length_bound(max_seqlen_k) or pages.shape[1] * k.shape[1])
    return attend(queries, keys, v, options, pages, batch_invariant=options.unsplit)


def check_inputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    ragged_q: bool = False,
    ragged_k: bool = False,
    suffix: str = "",
) -> None:
    if not _are_usual(q, k, v, ragged_q, ragged_k):
        inputs = ("q", q, ragged_q), ("k" + suffix, k, ragged_k), ("v" + suffix, v, ragged_k)
        for name, heads, ragged in inputs:
            check_heads(name, heads, ragged)
        for name, heads, _ in inputs:
            check_dtype(name, heads.dtype, options.version)
        check_head_size("k" + suffix, k, q.shape[-1])
    if options.out is not None:
        check_heads("out", options.out, ragged_q)
        check_head_size("out", options.out, v.shape[-1])
    if options.qv is not None:
        check_latent(q, k, v, options)


def _are_usual(q: Tensor, k: Tensor, v: Tensor, ragged_q: bool, ragged_k: bool) -> bool:
    """16-bit tensors of the right ranks and one head size. That is seen far sooner than what is wrong."""
    return (
        type(q) is type(k) is type(v) is Tensor
        and q.dtype == k.dtype == v.dtype in _16_BIT
        and q.ndim + ragged_q == k.ndim + ragged_k == v.ndim + ragged_k == 4
        and k.shape[-1] == q.shape[-1]
    )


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
    pages: Tensor | None = None,
    kv_starts: Tensor | None = None,
    batch_invariant: bool = False,
) -> Result:
    """With `pages`, the keys and `v` are a paged cache."""
    q, k = padded(dense_rows(queries.heads)), padded(keys.heads)
    result = launch(q, k, padded(v), queries, keys, options, pages, kv_starts, batch_invariant)
    return finish(result, queries, keys, options, v.shape[-1])


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tokens,
    keys: Tokens,
    options: Options,
    pages: Tensor | None,
    kv_starts: Tensor | None,
    batch_invariant: bool,
) -> Result:
    """Attends padded tensors. It reads none of them itself, so it may be one of several launches."""
    if options.qv is not None:
        return attend_latent(q, k, v, queries, keys, options, pages, kv_starts, batch_invariant)
    scale = options.scale
    if scale is None and q.shape[-1] != queries.heads.shape[-1]:
        scale = queries.heads.shape[-1] ** -0.5
    shared: dict[str, Any] = {"causal": options.causal}
    for name, value in (
        ("scale", scale),
        ("window", options.window),
        ("chunk_size", options.chunk_size),
        ("softcap", options.softcap),
        ("alibi_slopes", options.alibi_slopes),
        ("sinks", options.sinks),
        ("cu_seqlens_q", queries.offsets),
        ("max_seqlen_q", queries.longest),
        ("q_lens", queries.used),
        ("kv_starts", kv_starts),
        ("return_softmax", "lse" if options.return_lse else None),
        ("batch_invariant", batch_invariant or None),
        ("out", None if options.out is None else padded(options.out)),
    ):
        if value is not None:  # passing even None on costs time
            shared[name] = value
    if options.descales is not None and k.dtype == FP8 and k.numel():
        shared.update(options.descales.of_fp8(q, k, queries.batch))
        if pages is None and q.dtype != FP8:  # only a paged cache may be FP8 for 16-bit queries
            pages = keys.own_pages()
            if keys.offsets is not None:
                k, v, shared["kv_starts"] = k.unsqueeze(0), v.unsqueeze(0), keys.offsets[:-1]
    if pages is None:
        if keys.offsets is not None or keys.used is not None:
            shared.update(cu_seqlens_k=keys.offsets, kv_lens=keys.used)
        result = attention(q, k, v, **shared)
    else:
        result = paged_attention(q, k, v, pages, per_sequence(keys.lengths(), queries), **shared)
    return (result, None) if isinstance(result, Tensor) else result


def finish(result: Result, queries: Tokens, keys: Tokens, options: Options, dim_v: int) -> Result:
    """Turns what `launch` gave into what FlashAttention does. `dim_v` is v's head size before any padding."""
    out, lse = result
    return unpadded(out, dim_v, options.out), None if lse is None else flash_lse(lse, queries, keys, options)
