"""Attention with absorbed queries, straight over the latent cache. The library checks the arguments.

These calls run in every layer of a step, so they spare the microsecond that `implemented_by` would cost.
"""

from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._families.attention.options import Backend, Softmax
from attngen._families.attention.outputs import Result, checked_softmax_out, new_softmax
from attngen._families.mla.operation import MLA, SCHEDULE
from attngen._families.mla.ranges import Ranges, keys_of
from attngen._families.mla.reference.attend import output_for, schedule_for, v4_arguments
from attngen._families.mla.reference.v4_rows import ScalesAfter, with_layout_unpacked

_ALL_RESULTS, _SOFTMAX_RESULTS = ("out", "lse", "stats"), ("lse", "stats")


def decode(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    scale: float,
    causal: bool,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    schedule: Tensor | None = None,
    shared_prefixes: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    scales_after: ScalesAfter | None = None,
    return_softmax: Softmax | None = None,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attends each sequence's cached rows. A whole row is the key, and its latent is the value.

    Args:
        q: float16 or bfloat16 `[batch, tokens, heads, width]`, or `[tokens, heads, width]` with
            `cu_seqlens_q`. Each head is its q_nope times the keys' up-projection, and then its rotated q_pe.
        cache: `[pages, page_size, 1, width]` in q's dtype or float8_e4m3fn; or packed, as uint8 with a last
            axis of 656, or of 584, 528 or 288 for a width of 512.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        scale: The model's softmax scale. It follows from the head size before absorbing, not from `width`.
        causal: Hides from query i of Lq the keys after number kv_lens - Lq + i.
        rope_dim: How many last channels of a row are k_pe, and so no part of the value.
        cache_scale: One float32, for an FP8 cache. The real rows are the stored ones times this.
        softcap: Turns a scaled score s into softcap * tanh(s / softcap).
        sinks: float32 `[heads]`. A logit that joins each row's softmax, with no value.
        schedule: The result of `schedule(kv_lens)`. Without it, the call makes its own.
        shared_prefixes: The result of `find_shared_prefixes`. Requests with few heads and tokens then read
            their common prefix together. One that is stale, or holds anything else, only costs time.
        cu_seqlens_q: `[batch + 1]` offsets of ragged queries. Rows outside them are 0, unless `out` is given.
        max_seqlen_q: With `cu_seqlens_q`, an upper bound on its lengths. A longer request gets NaN, and is
            reported.
        scales_after: As in `append`.
        return_softmax: "lse" or "stats", as in `attention`.
        out: Where to write the result.
        softmax_out: As in `attention`.
        workspace: As in `attention`.
        backend: Forces "hopper" or "portable" kernels.

    Returns:
        `out`, `[..., heads, width - rope_dim]`, or `(out, softmax)` with `return_softmax`.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """
    given = {
        "q": q,
        "cache": cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "scale": scale,
        "causal": causal,
    }
    if schedule is not None:
        given["schedule"] = schedule
    if shared_prefixes is not None:
        given["shared_prefixes"] = shared_prefixes
    if cu_seqlens_q is not None or max_seqlen_q is not None:
        given["cu_seqlens_q"], given["max_seqlen_q"] = cu_seqlens_q, max_seqlen_q
        given["clears_out"], given["clears_softmax"] = out is None, True
    if scales_after is not None:
        given |= with_layout_unpacked({"scales_after": scales_after})
    return _attend(
        given, rope_dim, cache_scale, softcap, sinks, return_softmax, out, softmax_out, workspace, backend
    )


def schedule(kv_lens: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Plans on the device how `decode` shares the keys among the multiprocessors.

    It depends on the lengths alone, so one schedule serves every layer of a step. One that was made for other
    lengths, or that holds anything else, costs time but gives the right result.

    Args:
        kv_lens: As in `decode`.
        out: Where to write the schedule.

    Returns:
        int32 `[batch + 1]`, for `decode`'s `schedule`.
    """
    result = schedule_for(kv_lens, out)
    SCHEDULE.run({"kv_lens": kv_lens, "schedule": result}, new=("schedule",) if out is None else ())
    return result


def sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor | Ranges,
    *,
    scale: float,
    counts: Tensor | None = None,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | Ranges | None = None,
    extra_counts: Tensor | None = None,
    sequences: Tensor | None = None,
    inverse_rope: tuple[Tensor, Tensor] | None = None,
    positions: Tensor | None = None,
    scales_after: ScalesAfter | None = None,
    holes_are_nan: bool = False,
    batch_invariant: bool = False,
    return_softmax: Softmax | None = None,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attends, for each query token, the rows of the cache that it lists. It serves prompts and decode steps.

    Args:
        q: `[batch, tokens, heads, width]` or `[tokens, heads, width]`, absorbed as in `decode`.
        cache: As in `decode`, or flat: `[slots, 1, width]`.
        indices: int32 `[..., topk]`, each a slot: page * page_size + offset. One that is outside the cache,
            such as -1, is skipped. One that is listed twice counts twice. Or `Ranges`.
        scale: As in `decode`.
        counts: int32 `[...]`. How many leading indices of each token count; the others are not followed.
            A count of 0 or less is padding.
        rope_dim: As in `decode`.
        cache_scale: As in `decode`, for both pools.
        softcap: As in `decode`.
        sinks: As in `decode`.
        extra_cache: A second pool in the format of `cache`, such as one of compressed tokens. Its rows join
            the same softmax. Rows of 528 and 288 bytes may share a call.
        extra_indices: As `indices`, for the second pool.
        extra_counts: As `counts`, for the second pool.
        sequences: int32 `[...]`. Each token's row in the page tables of `Ranges`; by default its batch index.
        inverse_rope: float32 tables `(cos, sin)` of up to 32 frequencies. The output's last channels are
            turned back from `positions`, in neighbouring pairs. It needs a `rope_dim` of 0.
        positions: int32 or int64 `[...]`, each token's row of those tables.
        scales_after: As in `append`, for both pools.
        holes_are_nan: A token is NaN if an index within its counts is outside the cache. That passes on the
            -1 of a request that the indexer found bad, and is not reported again.
        batch_invariant: Makes a token's bits independent of the rest of the batch. Its list is then never
            split, which slows batches that are too small to fill the card.
        return_softmax: "lse" or "stats", as in `attention`.
        out: Where to write the result.
        softmax_out: As in `attention`.
        workspace: As in `attention`.
        backend: Forces "hopper" or "portable" kernels.

    Returns:
        `out`, `[..., heads, width - rope_dim]`, or `(out, softmax)` with `return_softmax`.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """
    given = {"q": q, "cache": cache, "scale": scale, **keys_of(indices)}
    if counts is not None:
        given["counts"] = counts
    if extra_cache is not None or extra_indices is not None or extra_counts is not None:
        given |= {"extra_cache": extra_cache, "extra_counts": extra_counts}
        given |= {} if extra_indices is None else keys_of(extra_indices, "extra_")
    if not (sequences is None and inverse_rope is None and positions is None and scales_after is None):
        given |= v4_arguments(sequences, inverse_rope, positions, scales_after)
    if holes_are_nan is not False:
        given["holes_are_nan"] = holes_are_nan
    if batch_invariant is not False:
        given["batch_invariant"] = batch_invariant
    return _attend(
        given, rope_dim, cache_scale, softcap, sinks, return_softmax, out, softmax_out, workspace, backend
    )


def _attend(
    given: Arguments,
    rope_dim: int,
    cache_scale: Tensor | None,
    softcap: float | None,
    sinks: Tensor | None,
    softmax: Softmax | None,
    out: Tensor | None,
    softmax_out: Tensor | None,
    workspace: Tensor | None,
    backend: Backend | None,
) -> Result:
    given["out"] = result = output_for(given["q"], rope_dim, out)
    if cache_scale is not None:
        given["cache_scale"] = cache_scale
    if softcap is not None:
        given["softcap"] = softcap
    if sinks is not None:
        given["sinks"] = sinks
    if softmax_out is not None:
        given[softmax or ""] = checked_softmax_out(softmax_out, result.shape[:-1], softmax)
        MLA.run(given, workspace, backend, ("out",) if out is None else ())
        return result, softmax_out
    if softmax:
        given[softmax] = new_softmax(result, softmax)[0]
    MLA.run(given, workspace, backend, _ALL_RESULTS if out is None else _SOFTMAX_RESULTS)
    return (result, given[softmax]) if softmax else result
