"""Pools groups of tokens into the rows of a compressed cache."""

from typing import Any

from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.mla.reference.v4_rows import ScalesAfter
from attngen._families.pooling.reference import compress_kv as reference
from attngen_families.pooling.compress_kv import CompressKv

_COMPRESS = Operator(CompressKv, on_cpu=reference.compress)


def _compress_kv(
    values: Tensor,
    gates: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    ratio: int,
    scales_after: ScalesAfter | None = None,
    **options: Any,
) -> None:
    given = {"values": values, "gates": gates, "cache": cache, "page_table": page_table, "kv_lens": kv_lens}
    _COMPRESS.run(reference.as_declared(given | {"ratio": ratio, "scales_after": scales_after} | options))


@implemented_by(_compress_kv)
def compress_kv(
    values: Tensor,
    gates: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    ratio: int,
    overlap: bool = False,
    gate_bias: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    state: Tensor | None = None,
    state_page_table: Tensor | None = None,
    rewind: int = 0,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    rope_start: int = 0,
    scales_after: ScalesAfter | None = None,
    power_of_two: bool = False,
    out: Tensor | None = None,
) -> None:
    """Pools each `ratio` tokens of a sequence into one row, which it normalises, rotates and caches.

    The call that brings a group's last token writes its row, so a sequence has `kv_lens // ratio` rows.

    Args:
        values: float16, bfloat16 or float32 `[batch, tokens, width]`, or `[tokens, width]` with
            `cu_seqlens_q`.
        gates: Like `values`. Their softmax over a group's tokens weighs each channel. None gives the mean.
        cache: `[pages, page_size, 1, dim]` in float16 or bfloat16. Or uint8: a packed cache of `mla.append`
            if `dim` is 512, and else one of `indexer.append`. `dim` is `width`, or half of it with `overlap`.
        page_table: int32 `[batch, pages]`, for the pooled rows.
        kv_lens: int32 `[batch]`. Each sequence's length in tokens, the new ones included.
        ratio: Tokens in a group, from 1 to 4,096.
        overlap: A row pools the first `dim` channels of the group before it, and the last `dim` of its own.
        gate_bias: float32 `[ratio, width]`, added to the gates by a token's place in its group.
        cu_seqlens_q: int32 `[batch + 1]` offsets of ragged tokens. Rows outside them are padding.
        state: float32 `[pages, page_size, 1, width]`, and twice as wide with gates. It keeps the tokens that
            later calls need, and may start as anything. Only a `ratio` of 1 without `overlap` does without.
        state_page_table: int32 `[batch, pages]`. A row must span `ratio - 1 + rewind` slots, and `ratio`
            more with `overlap`.
        rewind: The most drafts that may be rejected. A later call may start this many tokens before the
            greatest length that its sequence has had.
        norm_eps: Gives each row an RMS norm, with this epsilon.
        norm_weight: float32 `[dim]`, for that norm.
        rope: float32 tables `(cos, sin)`. A row is rotated to the position of its group's first token.
        rope_interleaved: Pairs neighbouring channels, rather than two halves.
        rope_start: The first channel that rotates.
        scales_after: As in `mla.append`.
        power_of_two: As in `indexer.append`.
        out: `[..., dim]`, in the dtype of `values`. The last token of each group gets its row, before RoPE.
            The other tokens' stay as they are.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
