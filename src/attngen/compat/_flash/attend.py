"""The one attention call behind every drop-in."""

from dataclasses import replace

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.formats import FP8
from attngen._families.attention.operation import ATTENTION, DIFFERENTIABLE, gets_gradients
from attngen._families.attention.options import new_seed
from attngen._families.attention.outputs import checked_output, new_softmax
from attngen.compat._flash.direct import attend_directly, direct_sequences
from attngen.compat._flash.latent import attend_latent, check_latent
from attngen.compat._flash.lse import flash_lse
from attngen.compat._flash.options import FP8_KEYS, Descales, Options, check_dtype
from attngen.compat._flash.sequences import Tokens, length_bound, per_sequence
from attngen.compat._flash.tensors import (
    SIXTEEN_BITS,
    Result,
    check_head_size,
    check_heads,
    dense_rows,
    indices,
    needs_padding,
    padded,
    table,
    unpadded,
)
from attngen.compat._flash.visible import bidirectional_ranges, visible_keys


def attend_batch(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Result:
    if result := attend_directly(q, k, v, options, {}):
        return result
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
    if seqused_q is None and (block_table is None or cu_seqlens_k is None):
        given = direct_sequences(cu_seqlens_q, max_seqlen_q, seqused_k, block_table, options)
        if cu_seqlens_k is not None:
            given["cu_seqlens_k"] = cu_seqlens_k
        if result := attend_directly(q, k, v, options, given):
            return result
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
        check_heads("out", options.out, ragged_q, v.shape[-1])
    if options.qv is not None:
        check_latent(q, k, v, options)


def _are_usual(q: Tensor, k: Tensor, v: Tensor, ragged_q: bool, ragged_k: bool) -> bool:
    """16-bit tensors of the right ranks and one head size. That is seen far sooner than what is wrong."""
    return (
        type(q) is type(k) is type(v) is Tensor
        and q.dtype == k.dtype == v.dtype in SIXTEEN_BITS
        and q.ndim + ragged_q == k.ndim + ragged_k == v.ndim + ragged_k == 4
        and k.shape[-1] == q.shape[-1]
    )


def read_queries(
    q: Tensor, cu_seqlens_q: Tensor | None, max_seqlen_q: int | None, seqused_q: Tensor | None = None
) -> Tokens:
    if cu_seqlens_q is None and seqused_q is None:
        return Tokens(q)
    queries = Tokens(q, indices("cu_seqlens_q", cu_seqlens_q))
    if seqused_q is not None:  # max_seqlen_q may then bound only the tokens in use
        return Tokens(q, queries.offsets, indices("seqused_q", seqused_q, queries.batch))
    return Tokens(q, queries.offsets, None, length_bound(max_seqlen_q))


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
    q, k, dim_v = dense_rows(queries.heads), keys.heads, v.shape[-1]
    if is_padded := needs_padding(q.shape[-1], dim_v):
        q, k, v = padded(q), padded(k), padded(v)
    result = launch(q, k, v, queries, keys, options, pages, kv_starts, batch_invariant)
    return finish(result, queries, keys, options, dim_v) if is_padded or options.return_lse else result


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
    if options.shard is not None:
        return _launch_on_shard(q, k, v, queries, keys, options, pages, kv_starts, batch_invariant)
    given = _declared_options(q, queries, keys, options)
    if kv_starts is not None:
        given["kv_starts"] = kv_starts
    if batch_invariant:
        given["batch_invariant"] = True
    is_fp8 = k.dtype in FP8_KEYS
    if is_fp8 and options.descales is not None and k.numel():
        given |= options.descales.of_fp8(q, k, queries.batch)
    # Beside 16-bit queries, only a paged call may have FP8 keys or an FP8 result.
    if pages is None and (is_fp8 or options.output_scale is not None) and q.dtype != FP8 and k.numel():
        pages = keys.own_pages()
        if keys.offsets is not None:
            k, v, given["kv_starts"] = k.unsqueeze(0), v.unsqueeze(0), keys.offsets[:-1]
    if pages is not None:
        given["page_table"] = pages
        given["kv_lens"] = per_sequence(keys.lengths(), queries) if keys.used is None else keys.used
    elif keys.offsets is not None or keys.used is not None:
        given["cu_seqlens_k"], given["kv_lens"] = keys.offsets, keys.used

    owns_out, dtype = options.out is None, None if options.output_scale is None else FP8
    out = None if options.out is None else padded(options.out)
    if out is None or dtype is not None:
        out = checked_output(q, "v", v, out, dtype)
    lse = None
    if options.return_lse:
        lse = given["lse"] = new_softmax(out, "lse")[0]
    if queries.offsets is not None:  # rows of no sequence must not keep old data
        given["clears_unused_out"], given["clears_unused_softmax"] = owns_out, True
    given = {"q": q, "k": k, "v": v, "out": out, **given}
    if torch.is_grad_enabled() and owns_out and gets_gradients(given):
        out, lse = DIFFERENTIABLE(given, None, None)
        return out, lse if options.return_lse else None
    ATTENTION.run(given, new=("out", "lse") if owns_out else ("lse",))
    return out, lse


def _declared_options(q: Tensor, queries: Tokens, keys: Tokens, options: Options) -> Arguments:
    """Under the operation's names."""
    given: Arguments = {}
    options.declare(given)
    if options.scale is None and q is not queries.heads:  # it may be padded
        given["scale"] = queries.heads.shape[-1] ** -0.5
    if options.dropout:
        given["dropout"], given["dropout_seed"] = options.dropout, new_seed(q.device)
    if options.output_scale is not None:
        given["out_scale"] = options.output_scale
    if queries.offsets is not None:
        given["cu_seqlens_q"] = queries.offsets
    if queries.longest is not None:
        given["max_seqlen_q"] = queries.longest
    if queries.used is not None:
        given["q_lens"] = queries.used
    # As in FlashAttention-4, it does nothing in a call that has no mask.
    if options.dynamic_causal is not None and queries.batch and (options.causal or "window_left" in given):
        given["causal"], given["key_ranges"] = True, bidirectional_ranges(queries, keys, options)
    return given


def _launch_on_shard(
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
    """A causal mask over every n-th key is no kernel's, so each token is a sequence of its own length."""
    if queries.offsets is None or q.shape != queries.heads.shape:
        raise NotImplementedError("cp_world_size needs ragged queries, and head sizes in multiples of 8")
    unmasked = replace(options, shard=None, causal=False, right=None)
    if not queries.batch or not k.numel():
        return launch(q, k, v, queries, keys, unmasked, pages, kv_starts, batch_invariant)
    if pages is None:
        pages = keys.own_pages()
        if keys.offsets is not None:
            k, v, kv_starts = k.unsqueeze(0), v.unsqueeze(0), keys.offsets[:-1]
    _, seen = visible_keys(queries, keys, options)
    if options.descales is not None and k.dtype in FP8_KEYS:
        scales = options.descales.of_fp8(q, k, queries.batch)
        by_token = {name: queries.spread(scale) for name, scale in scales.items()}
        unmasked.descales = Descales(*(by_token.get(f"{name}_scale") for name in "qkv"))
    tokens = Tokens(q, torch.arange(len(q) + 1, dtype=torch.int32, device=q.device), None, 1)
    starts = None if kv_starts is None else queries.spread(kv_starts)
    return launch(
        q, k, v, tokens, Tokens(k, None, seen), unmasked, queries.spread(pages), starts, batch_invariant
    )


def finish(result: Result, queries: Tokens, keys: Tokens, options: Options, dim_v: int) -> Result:
    """Turns what `launch` gave into what FlashAttention does. `dim_v` is v's head size before any padding."""
    out, lse = result
    return unpadded(out, dim_v, options.out), None if lse is None else flash_lse(lse, queries, keys, options)
