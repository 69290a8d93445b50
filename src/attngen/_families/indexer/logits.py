"""The scores by which the indexer ranks keys."""

from typing import Literal

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.operation import Operator
from attngen._families.indexer.reference import schedule as reference_schedule
from attngen._families.indexer.reference.formats import Pair
from attngen._families.indexer.reference.logits import Queries, evaluate, packed_call, paged_call
from attngen_families.indexer.indexer import IndexerLogits, IndexerSchedule

Backend = Literal["hopper", "portable"]

_LOGITS = Operator(IndexerLogits, on_cpu=evaluate)
_SCHEDULE = Operator(IndexerSchedule, on_cpu=reference_schedule.schedule)


def logits(
    q: Queries,
    k: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    *,
    clean: bool = True,
    max_keys: int | None = None,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    maxima_out: Tensor | None = None,
    first_blocks: int = 0,
    last_blocks: int = 0,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Scores packed keys: the sum over heads h of `weights[i, h] * relu(q[i, h] @ k[j])`.

    Args:
        q: `(values, scales)` of `[queries, heads, dim]`, as `quantize` gives them, with at most 64 heads. FP8
            values may come alone, with their scales folded into `weights`.
        k: `(values, scales)` of `[keys, dim]`, in q's format. The scales are contiguous, and start at a
            multiple of 16 bytes.
        weights: float32 or bfloat16 `[queries, heads]`.
        starts: int32 `[queries]`. Each row's first key.
        ends: int32 `[queries]`. One past its last. Both are clamped to the keys that there are.
        clean: Write -inf outside each row's range. Otherwise a given `out` keeps what it has there.
        max_keys: Compresses the result to this many columns, the first of which is each row's own first key.
            Keys that do not fit are left out.
        blocks: int32 `[queries, n]`. Each row scores only these blocks of keys, counted from its first key,
            and in this order. Keys past its last, and those of a negative block, are always -inf.
        block_size: The keys in such a block, which is then a multiple of 8; or in one of `maxima_out`.
        maxima_out: float32 `[queries, ceil(columns / block_size)]`. It gets the result's `logit_maxima`, in
            far less time than a call of that. Not with `blocks`.
        first_blocks: As in `logit_maxima`.
        last_blocks: As in `logit_maxima`.
        out_dtype: float32, the default, or bfloat16.
        out: Where to write. Its rows may have any stride.
        backend: Insists on one back end.

    Returns:
        `[queries, keys]`, `[queries, max_keys]` or `[queries, n * block_size]`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    call = packed_call(q, k, weights, starts, ends, clean, max_keys, out_dtype, out, blocks, block_size)
    if maxima_out is not None or first_blocks or last_blocks:
        call |= {"maxima_out": maxima_out, "first_blocks": first_blocks, "last_blocks": last_blocks}
    return score(call, backend, out is None)


def paged_logits(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    clean: bool = True,
    max_keys: int | None = None,
    indices: Tensor | None = None,
    schedule: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Scores each sequence's cached keys for a few queries, as `logits` does packed ones.

    Args:
        q: As for `logits`, of `[batch, next_n, heads, dim]`.
        cache: From `new_cache`, in q's format.
        weights: float32 or bfloat16 `[batch, next_n, heads]` or `[batch * next_n, heads]`.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch, next_n]`: how many keys each query sees. Or `[batch]`: how many the last query
            sees, and each earlier one sees a key fewer.
        clean: Write -inf past each row's length. Otherwise a given `out` keeps what it has there.
        max_keys: The number of columns: by default that of `out`, or else all that the page table spans. Keys
            that do not fit are left out.
        indices: int32 `[batch]`, with a `next_n` of 1. Neighbouring rows with equal values are queries of one
            sequence. They must have the same pages, and share their loads of keys.
        schedule: From `schedule`. It affects only the speed. By default the call makes one.
        blocks: int32 `[batch * next_n, n]`, as for `logits`.
        block_size: Likewise.
        out_dtype: float32, the default, or bfloat16.
        out: Where to write. Its rows may have any stride.
        backend: Insists on one back end.

    Returns:
        `[batch * next_n, max_keys]`, or `[batch * next_n, n * block_size]`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    call = paged_call(
        q, cache, weights, page_table, kv_lens, clean, max_keys, out_dtype, out, blocks, block_size
    )
    call["indices"], call["schedule"] = indices, schedule
    return score(call, backend, out is None)


def schedule(
    kv_lens: Tensor,
    *,
    next_n: int | None = None,
    indices: Tensor | None = None,
    blocks: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Shares the keys of `paged_logits` evenly across the card. One schedule serves all layers of a step.

    A schedule of other lengths or queries gives the same logits, only with the work less even.

    Args:
        kv_lens: As for `paged_logits`.
        next_n: The queries of each sequence, which a `kv_lens` of `[batch]` does not tell.
        indices: As for `paged_logits`.
        blocks: How many multiprocessors to use. By default all.
        out: Where to write: int32 `[blocks + 1, 2]`.

    Returns:
        int32 `[blocks + 1, 2]`, whose contents are private.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    return _schedule(
        reference_schedule.schedule_call(kv_lens, next_n, indices, blocks, out), None, out is None
    )


def score(call: Arguments, backend: Backend | None = None, out_is_new: bool = False) -> Tensor:
    """Makes a schedule for a paged call that has none. That launch writes nothing of the caller's."""
    if "cache" in call and call.get("schedule") is None and call.get("blocks") is None:
        own = reference_schedule.schedule_call(call["kv_lens"], call["q"].shape[1], call.get("indices"))
        call["schedule"] = _schedule(own, backend, out_is_new=True)
    _LOGITS.run(call, None, backend, ("out",) if out_is_new else ())
    out: Tensor = call["out"]
    return out


def _schedule(call: Arguments, backend: Backend | None, out_is_new: bool) -> Tensor:
    _SCHEDULE.run(call, None, backend, ("out",) if out_is_new else ())
    out: Tensor = call["out"]
    return out
