"""Writes new tokens into a latent cache, and reads cached ones back."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.cache.reference.rotation import with_rope_unpacked
from attngen._families.mla.reference import cache as reference
from attngen._families.mla.reference.v4_rows import ScalesAfter, with_layout_unpacked
from attngen_families.mla.mla_cache import MlaAppend, MlaLoad

_APPEND = Operator(MlaAppend, on_cpu=reference.write)
LOAD = Operator(MlaLoad, on_cpu=reference.read)


def _append(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    scales_after: ScalesAfter | None = None,
    **options: Any,
) -> Tensor | None:
    given = {
        "latent": latent,
        "k_pe": k_pe,
        "cache": cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "scales_after": scales_after,
        **options,
    }
    _APPEND.run(with_layout_unpacked(with_rope_unpacked(given)))
    return given.get("q_pe") if (q_pe_out := given.get("q_pe_out")) is None else q_pe_out


@implemented_by(_append)
def append(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    cache_scale: Tensor | None = None,
    q_pe: Tensor | None = None,
    q_pe_out: Tensor | None = None,
    k_pe_out: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    positions: Tensor | None = None,
    scales_after: ScalesAfter | None = None,
) -> Tensor | None:
    """Writes new tokens into a latent cache, in its format, and rotates k_pe and q_pe on the way.

    Tokens find their slots and positions as in `append_kv`. One that is not written is still rotated.

    Args:
        latent: float16 or bfloat16 `[batch, tokens, latent_dim]`, or `[tokens, latent_dim]` with
            `cu_seqlens_q` or `slot_mapping`.
        k_pe: `[..., rope_dim]`, or None if the model has none.
        cache: `[pages, page_size, 1, latent_dim + rope_dim]` in latent's dtype or float8_e4m3fn; or, for
            512 + 64, packed as uint8 with a last axis of 656; or for 512 + 0 and 448 + 64, of 584, 528
            or 288.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        slot_mapping: In place of those two, int32 or int64 page * page_size + offset for each token, or -1 to
            skip it.
        cu_seqlens_q: int32 `[batch + 1]` offsets of ragged tokens. Rows outside them are padding.
        q_lens: int32 `[batch]`. How many leading tokens of each sequence are real; the others are padding.
        cache_scale: One float32, for an FP8 cache, which stores the rows divided by it.
        q_pe: Queries to rotate, `[..., heads, rope_dim]`, such as the view `q[..., -rope_dim:]`. They change
            in place, unless there is a `q_pe_out`.
        q_pe_out: Where to write the rotated queries.
        k_pe_out: Where to write the rotated k_pe, for `prefill`. It may be `k_pe`.
        rope: Tables `(cos, sin)`, as in `append_kv`.
        rope_interleaved: Pairs neighbouring channels, as DeepSeek's models do, rather than the two halves.
        positions: An int32 or int64 position for each token, in place of its number.
        scales_after: Where rows of 528 or 288 bytes have their scales: after each "row", or after the "page".

    Returns:
        The rotated queries, or None without `q_pe`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """


def load(
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    count: int,
    start: int = 0,
    dtype: torch.dtype | None = None,
    cache_scale: Tensor | None = None,
    out: Tensor | None = None,
    scales_after: ScalesAfter | None = None,
) -> tuple[Tensor, Tensor]:
    """Reads and dequantises a range of the batch's cached tokens, with the sequences laid end to end.

    Args:
        cache: As in `append`.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. How many leading tokens of each sequence take part.
        count: The number of rows to give. Those past the last sequence's end are 0.
        start: The first token to give.
        dtype: float16 or bfloat16. By default that of `out` or of a 16-bit cache, or else bfloat16.
        cache_scale: As in `append`.
        out: Where to write the rows.
        scales_after: As in `append`.

    Returns:
        The rows `[count, width]`, and the sequences' int32 offsets `[batch + 1]` among them.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    rows, cu_seqlens = reference.new_results(cache, kv_lens, start, count, dtype, out)
    given = {
        "cache": cache,
        "page_table": page_table,
        "kv_lens": kv_lens,
        "start": start,
        "out": rows,
        "cu_seqlens": cu_seqlens,
    }
    if cache_scale is not None:
        given["cache_scale"] = cache_scale
    if scales_after is not None:
        given |= with_layout_unpacked({"scales_after": scales_after})
    LOAD.run(given, new=("cu_seqlens", "out") if out is None else ("cu_seqlens",))
    return rows, cu_seqlens
