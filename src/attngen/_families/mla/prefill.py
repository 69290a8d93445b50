"""Prefill: ordinary attention over projected latents, with a cached prefix taken a chunk at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import REAL, expect
from attngen._core.formats import FP8
from attngen._core.several_launches import reports_deferred
from attngen._families.attention.api import attention
from attngen._families.attention.merge import merge
from attngen._families.attention.options import Backend, Softmax
from attngen._families.attention.outputs import Result
from attngen._families.cache.append_kv import append_kv
from attngen._families.mla.cache import load
from attngen._families.mla.prefix import measure_prefixes
from attngen._families.mla.reference.prefill import PrefillProblem, UpProjection
from attngen._families.mla.reference.prefix import Rounds


def prefill(
    q: Tensor,
    latent: Tensor,
    k_pe: Tensor | None,
    up_projection: UpProjection,
    *,
    scale: float,
    softcap: float | None = None,
    gapped: bool = False,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    cache: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    budget: int | None = None,
    max_prefix_tokens: int | None = None,
    cache_scale: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_softmax: Softmax | None = None,
    out: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attends causally over new tokens and, with `cache`, over each sequence's cached prefix.

    Each head's key is its part of the projected latent and then k_pe. The prefixes are laid end to end and
    taken `budget` tokens at a time, so the memory in use does not depend on their length.

    Args:
        q: float16, bfloat16 or float8_e4m3fn `[batch, tokens, heads, dim]`, or `[tokens, heads, dim]` with
            `cu_seqlens_q`. Each head is its q_nope and then its rotated q_pe.
        latent: The new tokens' `[..., latent_dim]`, in 16 bits.
        k_pe: Their rotated `[..., rope_dim]`, as `append` writes it to `k_pe_out`; or None.
        up_projection: The weight `[heads * (dim - rope_dim + dim_v), latent_dim]`, with each head's key
            before its value; or a function that applies it to latents `[n, latent_dim]`.
        scale: The model's softmax scale.
        softcap: Turns a scaled score s into softcap * tanh(s / softcap).
        gapped: The projection leaves `rope_dim` channels between each head's key and value. k_pe is written
            there, which saves a copy of the keys.
        cu_seqlens_q: `[batch + 1]` offsets of ragged tokens. Rows outside them are 0, unless `out` is given.
        max_seqlen_q: An upper bound on the lengths in `cu_seqlens_q`.
        cache: As in `append`. The new tokens need not be in it yet.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        budget: How many cached tokens are projected at once, for the whole batch. At least 1.
        max_prefix_tokens: An upper bound on the sum of the prefixes' lengths, which sets the number of
            rounds. By default all that the page table spans, which wastes the rounds that find no token.
            A sequence whose prefix the rounds do not reach gets NaN, and is reported.
        cache_scale: As in `append`.
        q_scale: For FP8 queries, as in `attention`.
        k_scale: For FP8 queries, one float32 or `[heads]`. The keys are divided by it and rounded to FP8.
        v_scale: Likewise.
        return_softmax: "lse" or "stats", as in `attention`.
        out: Where to write the result.
        backend: Forces "hopper" or "portable" attention kernels.

    Returns:
        `out`, `[..., heads, dim_v]` in q's dtype, or in bfloat16 for FP8; or `(out, softmax)` with
        `return_softmax`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    # fmt: off
    problem = PrefillProblem(
        q, latent, k_pe, up_projection, scale, softcap, gapped, cu_seqlens_q, max_seqlen_q, cache, page_table,
        kv_lens, budget, max_prefix_tokens, cache_scale, q_scale, k_scale, v_scale, return_softmax, out,
    )
    # fmt: on
    problem.check()
    with reports_deferred(q):
        return _prefill(problem, return_softmax, backend)


def _prefill(problem: PrefillProblem, return_softmax: Softmax | None, backend: Backend | None) -> Result:
    q, latent, k_pe, out = problem.q, problem.latent, problem.k_pe, problem.out
    cu_seqlens_q, kv_lens = problem.cu_seqlens_q, problem.kv_lens
    k, v = _keys_and_values(problem, latent, k_pe)
    options: dict[str, Any] = problem.attention_options | {"backend": backend}
    own: dict[str, Any] = options | {"causal": True, "cu_seqlens_k": cu_seqlens_q}
    if (rounds := problem.rounds()) is not None:
        assert kv_lens is not None
        prefix_lens = measure_prefixes(kv_lens, cu_seqlens_q, latent, k, rounds)
    if rounds is None or not rounds.starts:
        return attention(q, k, v, return_softmax=return_softmax, out=out, **own)

    # Only the last launch writes `out`, so whichever refuses the call, nothing has been written.
    expect("out", out, REAL if q.dtype == FP8 else (q.dtype,), (*q.shape[:-1], v.shape[-1]))
    out_dtype = None if out is None else out.dtype
    new, stats = attention(q, k, v, return_softmax="stats", out_dtype=out_dtype, **own)
    del k, v
    out = new if out is None else out
    _add_prefixes(problem, rounds, prefix_lens, new, stats, out, options | {"out_dtype": out_dtype})
    if return_softmax is None:
        return out
    return out, stats if return_softmax == "stats" else stats[..., 0] + stats[..., 1].log()


def _add_prefixes(
    problem: PrefillProblem,
    rounds: Rounds,
    prefix_lens: Tensor,
    new: Tensor,
    stats: Tensor,
    out: Tensor,
    options: dict[str, Any],
) -> None:
    """Merges `new` and every chunk into `out` and `stats`. A chunk may have no key for a sequence."""
    cache, page_table, starts = problem.cache, problem.page_table, rounds.starts
    assert cache is not None and page_table is not None
    latent_dim = problem.latent.shape[-1]
    rows = problem.latent.new_empty(rounds.tokens, latent_dim + problem.rope_dim)
    chunk = rows[:, :latent_dim], rows[:, latent_dim:] if problem.rope_dim else None
    # Between rounds the result is float32, so that its error does not grow with their number.
    wide = torch.empty_like(new, dtype=stats.dtype) if len(starts) > 1 else new
    for start in starts:
        _, offsets = load(
            cache,
            page_table,
            prefix_lens,
            start=start,
            count=rounds.tokens,
            cache_scale=problem.cache_scale,
            out=rows,
        )
        part, part_stats = attention(
            problem.q,
            *_keys_and_values(problem, *chunk),
            cu_seqlens_k=offsets,
            return_softmax="stats",
            **options,
        )
        earlier, later = new if start == starts[0] else wide, out if start == starts[-1] else wide
        merge([earlier, part], [stats, part_stats], out=later, softmax_out=stats)
        del part


def _keys_and_values(problem: PrefillProblem, latent: Tensor, k_pe: Tensor | None) -> tuple[Tensor, Tensor]:
    k, v = _flat_keys_and_values(
        problem, latent.flatten(0, -2), None if k_pe is None else k_pe.flatten(0, -2)
    )
    if latent.ndim == 3:
        k, v = (x.view(*latent.shape[:2], *x.shape[1:]) for x in (k, v))
    return k, v


def _flat_keys_and_values(
    problem: PrefillProblem, latent: Tensor, k_pe: Tensor | None
) -> tuple[Tensor, Tensor]:
    """In q's dtype. What the projection left in the right place and format stays there."""
    q, (projected_k, projected_v), copies = problem.q, problem.projected(latent), []
    k, v, own_dim = projected_k, projected_v, q.shape[-1] - problem.rope_dim
    if k.dtype != q.dtype or k.shape[-1] != q.shape[-1]:
        k = q.new_empty(len(latent), *q.shape[-2:])
        copies.append(_Copy(projected_k[..., :own_dim], k[..., :own_dim], problem.k_scale))
    if k_pe is not None:
        copies.append(_Copy(k_pe[:, None].expand(-1, q.shape[-2], -1), k[..., own_dim:], problem.k_scale))
    if v.dtype != q.dtype:
        v = q.new_empty(v.shape)
        copies.append(_Copy(projected_v, v, problem.v_scale))
    if copies:
        _copy(copies)
    return k, v


class _Copy(NamedTuple):
    source: Tensor
    target: Tensor
    scale: Tensor | None

    def halves(self) -> list["_Copy"]:
        middle = self.source.shape[-1] // 2
        sides = slice(middle), slice(middle, None)
        return [_Copy(self.source[..., side], self.target[..., side], self.scale) for side in sides]


def _copy(copies: list[_Copy]) -> None:
    """Appends to caches of one token a page, two at a time. Unlike torch's strided copies, that runs at the
    speed of memory, and it scales and rounds to FP8 on the way."""
    if len(copies) % 2:
        copies = copies[:-1] + copies[-1].halves()
    slots = torch.arange(len(copies[0].source), dtype=torch.int32, device=copies[0].source.device)
    for a, b in zip(copies[::2], copies[1::2], strict=True):
        caches = a.target[:, None], b.target[:, None]
        append_kv(a.source, b.source, *caches, slot_mapping=slots, k_scale=a.scale, v_scale=b.scale)
