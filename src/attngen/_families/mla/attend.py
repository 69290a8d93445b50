"""Attention with absorbed queries, straight over the latent cache. The library checks the arguments."""

from torch import Tensor

from attngen._core.checks import INDEX, expect, require_tensor
from attngen._families.attention.options import Backend, Softmax
from attngen._families.attention.outputs import Result, new_softmax
from attngen._families.mla.operation import MLA, SCHEDULE
from attngen._families.mla.reference.attend import latent_width

_NO_SOFTMAX = (None, None, None)
_NO_LISTS = (None,) * 5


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
    sinks: Tensor | None = None,
    schedule: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    return_softmax: Softmax | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attends each sequence's cached rows. A whole row is the key, and its latent is the value.

    Args:
        q: float16 or bfloat16 `[batch, tokens, heads, width]`, or `[tokens, heads, width]` with
            `cu_seqlens_q`. Each head is its q_nope times the keys' up-projection, and then its rotated q_pe.
        cache: `[pages, page_size, 1, width]` in q's dtype or float8_e4m3fn; or packed, as uint8 with a last
            axis of 656.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        scale: The model's softmax scale. It follows from the head size before absorbing, not from `width`.
        causal: Hides from query i of Lq the keys after number kv_lens - Lq + i.
        rope_dim: How many last channels of a row are k_pe, and so no part of the value.
        cache_scale: One float32, for an FP8 cache. The real rows are the stored ones times this.
        sinks: float32 `[heads]`. A logit that joins each row's softmax, with no value.
        schedule: The result of `schedule(kv_lens)`. Without it, the call makes its own.
        cu_seqlens_q: `[batch + 1]` offsets of ragged queries. Rows outside them are 0, unless `out` is given.
        max_seqlen_q: With `cu_seqlens_q`, an upper bound on its lengths. A longer request gets NaN, and is
            reported.
        return_softmax: "lse" or "stats", as in `attention`.
        out: Where to write the result.
        workspace: As in `attention`.
        backend: Forces "hopper" or "portable" kernels.

    Returns:
        `out`, `[..., heads, width - rope_dim]`, or `(out, softmax)` with `return_softmax`.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """
    allocates = out is None
    out = _output(q, rope_dim, out)
    softmax, lse, stats = new_softmax(out, return_softmax) if return_softmax else _NO_SOFTMAX
    # fmt: off
    values: tuple[object, ...] = (
        q, None, cache, None, out, lse, stats, scale, cache_scale, sinks, False, page_table, kv_lens, causal,
        schedule, cu_seqlens_q, max_seqlen_q,
    )
    # fmt: on
    if cu_seqlens_q is not None:
        values += (*_NO_LISTS, allocates, True)
    MLA.run(values, workspace, backend)
    return out if softmax is None else (out, softmax)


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
    size = require_tensor("kv_lens", kv_lens).numel() + 1
    expect("out", out, INDEX, (size,))
    out = kv_lens.new_empty(size) if out is None else out
    SCHEDULE.run((kv_lens, out))
    return out


def sparse(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    *,
    scale: float,
    counts: Tensor | None = None,
    rope_dim: int = 64,
    cache_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    extra_cache: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_counts: Tensor | None = None,
    return_softmax: Softmax | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Attends, for each query token, the rows of the cache that it lists. It serves prompts and decode steps.

    Args:
        q: `[batch, tokens, heads, width]` or `[tokens, heads, width]`, absorbed as in `decode`.
        cache: As in `decode`, or flat: `[slots, 1, width]`.
        indices: int32 `[..., topk]`, each a slot: page * page_size + offset. One that is outside the cache,
            such as -1, is skipped. One that is listed twice counts twice.
        scale: As in `decode`.
        counts: int32 `[...]`. How many leading indices of each token count; the others are not followed.
            A count of 0 or less is padding.
        rope_dim: As in `decode`.
        cache_scale: As in `decode`, for both pools.
        sinks: As in `decode`.
        extra_cache: A second pool in the format of `cache`, such as one of compressed tokens. Its rows join
            the same softmax.
        extra_indices: As `indices`, for the second pool.
        extra_counts: As `counts`, for the second pool.
        return_softmax: "lse" or "stats", as in `attention`.
        out: Where to write the result.
        workspace: As in `attention`.
        backend: Forces "hopper" or "portable" kernels.

    Returns:
        `out`, `[..., heads, width - rope_dim]`, or `(out, softmax)` with `return_softmax`.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """
    out = _output(q, rope_dim, out)
    softmax, lse, stats = new_softmax(out, return_softmax) if return_softmax else _NO_SOFTMAX
    # fmt: off
    values = (
        q, None, cache, None, out, lse, stats, scale, cache_scale, sinks, False, None, None, False, None,
        None, None, require_tensor("indices", indices), counts, extra_cache, extra_indices, extra_counts,
    )
    # fmt: on
    MLA.run(values, workspace, backend)
    return out if softmax is None else (out, softmax)


def _output(q: Tensor, rope_dim: int, out: Tensor | None) -> Tensor:
    latent_dim = latent_width(require_tensor("q", q), rope_dim)
    if out is None:
        return q.new_empty(*q.shape[:-1], latent_dim)
    if require_tensor("out", out).shape[-1:] != (latent_dim,):  # the library reads the widths off `out`
        raise ValueError(f"out must have shape {[*q.shape[:-1], latent_dim]}, got {list(out.shape)}")
    return out
