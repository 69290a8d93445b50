"""Prefill: ordinary attention over projected latents, with a cached prefix taken a chunk at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import REAL, expect
from attngen._core.formats import FP8
from attngen._core.several_launches import reports_deferred
from attngen._families.attention.api import attention
from attngen._families.attention.options import Backend, Softmax
from attngen._families.attention.outputs import Result
from attngen._families.cache.append_kv import append_kv
from attngen._families.mla.cache import LOAD
from attngen._families.mla.prefix import ACCUMULATE, measure_prefixes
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
    softmax_out: Tensor | None = None,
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
        softmax_out: As in `attention`.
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
        softmax_out,
    )
    # fmt: on
    problem.check()
    with reports_deferred(q):
        return _prefill(problem, return_softmax, backend)


def _prefill(problem: PrefillProblem, return_softmax: Softmax | None, backend: Backend | None) -> Result:
    q, latent, k_pe, out = problem.q, problem.latent, problem.k_pe, problem.out
    cu_seqlens_q, kv_lens, softmax_out = problem.cu_seqlens_q, problem.kv_lens, problem.softmax_out
    rounds = problem.rounds()
    slots = _numbers(max(latent.shape[:-1].numel(), 0 if rounds is None else rounds.tokens), q)
    k, v = _keys_and_values(problem, latent, k_pe, slots)
    options: dict[str, Any] = problem.attention_options | {"backend": backend}
    own: dict[str, Any] = options | {"causal": True, "cu_seqlens_k": cu_seqlens_q}
    if rounds is not None:
        assert kv_lens is not None
        prefix_lens = measure_prefixes(kv_lens, cu_seqlens_q, latent, k, rounds)
    if rounds is None or not rounds.starts or not q.numel():
        return attention(q, k, v, return_softmax=return_softmax, out=out, softmax_out=softmax_out, **own)

    # Only the last launch writes `out`, so whichever refuses the call, nothing has been written.
    expect("out", out, REAL if q.dtype == FP8 else (q.dtype,), (*q.shape[:-1], v.shape[-1]))
    result, stats = attention(
        q, k, v, return_softmax="stats", out_dtype=None if out is None else out.dtype, **own
    )
    del k, v
    if cu_seqlens_q is None:
        options |= {"cu_seqlens_q": _numbers(len(q) + 1, q, step=q.shape[1]), "max_seqlen_q": q.shape[1]}
    _add_prefixes(problem, rounds, prefix_lens, slots, result, stats, out, options)
    result = result if out is None else out
    if return_softmax is None:
        return result
    softmax = stats if return_softmax == "stats" else stats[..., 0] + stats[..., 1].log()
    return result, softmax if softmax_out is None else softmax_out.copy_(softmax)


def _add_prefixes(
    problem: PrefillProblem,
    rounds: Rounds,
    prefix_lens: Tensor,
    slots: Tensor,
    running: Tensor,
    stats: Tensor,
    out: Tensor | None,
    options: dict[str, Any],
) -> None:
    """Joins every round into `stats` and `running`, or at last into `out`.

    A round has keys for few of the sequences, and spends nothing on the others' queries.
    """
    q, running, latent_dim = problem.q.flatten(0, -3), running.flatten(0, -3), problem.latent.shape[-1]
    rows = problem.latent.new_empty(rounds.tokens, latent_dim + problem.rope_dim)
    cu_seqlens_k, narrowed_q = (prefix_lens.new_empty(len(prefix_lens) + 1) for _ in range(2))
    ragged: dict[str, Any] = options | {"cu_seqlens_q": narrowed_q, "cu_seqlens_k": cu_seqlens_k}
    loading: Arguments = {
        "cache": problem.cache,
        "page_table": problem.page_table,
        "cache_scale": problem.cache_scale,
    }
    loading |= {"kv_lens": prefix_lens, "cu_seqlens_q": options["cu_seqlens_q"]}
    loading |= {"out": rows, "cu_seqlens": cu_seqlens_k, "narrowed_q": narrowed_q}
    joining: Arguments = {"latent": rows, "prefix_lens": prefix_lens, "cu_seqlens_q": options["cu_seqlens_q"]}
    joining |= {"count": rounds.tokens, "running": running, "stats": stats.flatten(0, -3)}
    if len(rounds.starts) > 1:  # in float32, so that the error does not grow with their number
        joining["wide"] = torch.empty_like(running, dtype=stats.dtype)
    for start in rounds.starts:
        LOAD.run(loading | {"start": start})
        k_pe = rows[:, latent_dim:] if problem.rope_dim else None
        k, v = _keys_and_values(problem, rows[:, :latent_dim], k_pe, slots)
        part, part_stats = attention(q, k, v, return_softmax="stats", out=torch.empty_like(running), **ragged)
        if out is not None and start == rounds.starts[-1]:
            joining["out"] = out
        ACCUMULATE.run({"part": part, "part_stats": part_stats, "start": start} | joining)
        del k, v, part


def _numbers(count: int, like: Tensor, step: int = 1) -> Tensor:
    return torch.arange(0, count * step, step, dtype=torch.int32, device=like.device)


def _keys_and_values(
    problem: PrefillProblem, latent: Tensor, k_pe: Tensor | None, slots: Tensor
) -> tuple[Tensor, Tensor]:
    k, v = _flat_keys_and_values(
        problem, latent.flatten(0, -2), None if k_pe is None else k_pe.flatten(0, -2), slots
    )
    if latent.ndim == 3:
        k, v = (x.view(*latent.shape[:2], *x.shape[1:]) for x in (k, v))
    return k, v


def _flat_keys_and_values(
    problem: PrefillProblem, latent: Tensor, k_pe: Tensor | None, slots: Tensor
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
        _copy(copies, slots[: len(latent)])
    return k, v


class _Copy(NamedTuple):
    source: Tensor
    target: Tensor
    scale: Tensor | None

    def halves(self) -> list["_Copy"]:
        middle = self.source.shape[-1] // 2
        sides = slice(middle), slice(middle, None)
        return [_Copy(self.source[..., side], self.target[..., side], self.scale) for side in sides]


def _copy(copies: list[_Copy], slots: Tensor) -> None:
    """Appends to caches of one token a page, two at a time. Unlike torch's strided copies, that runs at the
    speed of memory, and it scales and rounds to FP8 on the way."""
    if len(copies) % 2:
        copies = copies[:-1] + copies[-1].halves()
    for a, b in zip(copies[::2], copies[1::2], strict=True):
        caches = a.target[:, None], b.target[:, None]
        append_kv(a.source, b.source, *caches, slot_mapping=slots, k_scale=a.scale, v_scale=b.scale)
