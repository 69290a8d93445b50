"""Prefill: ordinary attention over projected latents, with a cached prefix taken a chunk at a time."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import REAL, expect
from attngen._core.formats import FP8
from attngen._core.room import Room
from attngen._core.several_launches import reports_deferred
from attngen._families.attention.api import attention
from attngen._families.attention.options import Backend, Softmax
from attngen._families.attention.outputs import Result
from attngen._families.mla.cache import LOAD
from attngen._families.mla.head_groups import for_heads, in_head_groups
from attngen._families.mla.prefix import ACCUMULATE, measure_prefixes
from attngen._families.mla.projected_keys import keys_and_values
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
    workspace: Tensor | None = None,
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
        budget: How many cached tokens are projected at once, for the whole batch and all heads. At least 1.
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
        workspace: uint8 `[bytes]` for all that the call would allocate but its results and the projection's.
            `attngen.workspace_size` gives its size.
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
    room = Room(None) if workspace is None else Room(workspace, **problem._asdict())
    with reports_deferred(q):
        return _prefill(problem, return_softmax, backend, room)


def _prefill(
    problem: PrefillProblem, return_softmax: Softmax | None, backend: Backend | None, room: Room
) -> Result:
    q, latent, k_pe, out = problem.q, problem.latent, problem.k_pe, problem.out
    cu_seqlens_q, kv_lens, softmax_out = problem.cu_seqlens_q, problem.kv_lens, problem.softmax_out
    rounds = problem.rounds()
    taken, head_groups = (None, 1) if rounds is None else in_head_groups(problem, rounds)
    slots = _numbers(max(latent.shape[:-1].numel(), 0 if taken is None else taken.tokens), q, room)
    projected = problem.projected(latent.flatten(0, -2))
    shape = (*q.shape[:-1], projected[1].shape[-1])
    held: dict[str, Any] = {}
    has_prefixes = rounds is not None and len(rounds.starts) > 0 and q.numel() > 0
    if (
        has_prefixes
    ):  # only the last launch writes `out`, so whichever refuses the call, nothing has been written
        expect("out", out, REAL if q.dtype == FP8 else (q.dtype,), shape)
        returns_stats = return_softmax == "stats" and softmax_out is None
        held["out"] = None if out is None else room.take(out.dtype, *shape)
        held["softmax_out"] = None if returns_stats else room.take(torch.float32, *shape[:-1], 2)
    prefix_lens = None if kv_lens is None else room.new(kv_lens, len(kv_lens))

    first_room = room.for_a_while()
    k, v = keys_and_values(
        problem, *projected, None if k_pe is None else k_pe.flatten(0, -2), slots, first_room
    )
    del projected
    if latent.ndim == 3:
        k, v = (x.view(*latent.shape[:2], *x.shape[1:]) for x in (k, v))
    options: dict[str, Any] = problem.attention_options | {"backend": backend}
    own: dict[str, Any] = options | {
        "causal": True,
        "cu_seqlens_k": cu_seqlens_q,
        "workspace": first_room.left,
    }
    if rounds is not None:
        assert kv_lens is not None and prefix_lens is not None
        measure_prefixes(kv_lens, cu_seqlens_q, latent, k, rounds, prefix_lens)
    if not has_prefixes:
        return attention(q, k, v, return_softmax=return_softmax, out=out, softmax_out=softmax_out, **own)

    assert taken is not None and prefix_lens is not None
    result, stats = attention(
        q, k, v, return_softmax="stats", out_dtype=None if out is None else out.dtype, **held, **own
    )
    del k, v
    if cu_seqlens_q is None:
        options |= {
            "cu_seqlens_q": _numbers(len(q) + 1, q, room, step=q.shape[1]),
            "max_seqlen_q": q.shape[1],
        }
    _add_prefixes(problem, taken, head_groups, prefix_lens, slots, result, stats, options, room)
    result = result if out is None else out
    if return_softmax is None:
        return result
    softmax = stats if return_softmax == "stats" else stats[..., 1].log_().add_(stats[..., 0])
    if softmax_out is not None:
        return result, softmax_out.copy_(softmax)
    return result, softmax if return_softmax == "stats" else softmax.clone(
        memory_format=torch.contiguous_format
    )


def _add_prefixes(
    problem: PrefillProblem,
    rounds: Rounds,
    head_groups: int,
    prefix_lens: Tensor,
    slots: Tensor,
    running: Tensor,
    stats: Tensor,
    options: dict[str, Any],
    room: Room,
) -> None:
    """Joins every round into `stats` and `running`, or at last into the problem's `out`.

    A round has keys for few of the sequences, and spends nothing on the others' queries.
    """
    q, running, latent_dim = problem.q.flatten(0, -3), running.flatten(0, -3), problem.latent.shape[-1]
    rows = room.new(problem.latent, rounds.tokens, latent_dim + problem.rope_dim)
    cu_seqlens_k, narrowed_q = (room.new(prefix_lens, len(prefix_lens) + 1) for _ in range(2))
    ragged: dict[str, Any] = options | {"cu_seqlens_q": narrowed_q, "cu_seqlens_k": cu_seqlens_k}
    loading: Arguments = {
        "cache": problem.cache,
        "page_table": problem.page_table,
        "cache_scale": problem.cache_scale,
    }
    loading |= {"kv_lens": prefix_lens, "cu_seqlens_q": options["cu_seqlens_q"]}
    loading |= {"cu_seqlens": cu_seqlens_k, "narrowed_q": narrowed_q}
    joining: Arguments = {"latent": rows, "prefix_lens": prefix_lens, "cu_seqlens_q": options["cu_seqlens_q"]}
    joining |= {"count": rounds.tokens, "running": running, "stats": stats.flatten(0, -3)}
    if len(rounds.starts) > 1:  # in float32, so that the error does not grow with their number
        joining["wide"] = room.new(running, *running.shape, dtype=stats.dtype)
    each = q.shape[1] // head_groups
    part, part_stats = room.new(running, *running.shape), room.new(stats, *running.shape[:-1], 2)
    for start in rounds.starts:
        loaded = rows if head_groups == 1 else rows[: rounds.bound - start]
        LOAD.run(loading | {"start": start, "out": loaded})
        k_pe = loaded[:, latent_dim:] if problem.rope_dim else None
        for first in range(0, q.shape[1], each):
            heads, own_room = slice(first, first + each), room.for_a_while()
            some = problem if head_groups == 1 else for_heads(problem, heads)
            k, v = keys_and_values(some, *some.projected(loaded[:, :latent_dim]), k_pe, slots, own_room)
            results: dict[str, Any] = {"out": part[:, heads], "softmax_out": part_stats[:, heads]}
            attention(q[:, heads], k, v, return_softmax="stats", workspace=own_room.left, **results, **ragged)
            del k, v
        if problem.out is not None and start == rounds.starts[-1]:
            joining["out"] = problem.out
        ACCUMULATE.run({"part": part, "part_stats": part_stats, "start": start} | joining)


def _numbers(count: int, like: Tensor, room: Room, step: int = 1) -> Tensor:
    return torch.arange(
        0, count * step, step, dtype=torch.int32, device=like.device, out=room.take(torch.int32, count)
    )
