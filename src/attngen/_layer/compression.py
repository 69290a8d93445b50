"""DeepSeek-V4's compressed rows: how they are made, and how a token chooses among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen import indexer
from attngen._families.cache.rotate import rotate
from attngen._families.indexer.reference.formats import Format, format_of
from attngen._families.pooling.compress_kv import compress_kv
from attngen._layer.tokens import Tokens

Tables = tuple[Tensor, Tensor]


class Compressor(NamedTuple):
    """Makes one row of each `ratio` tokens, which a layer with `shared_kv` attends besides its window.

    The attributes are options of `compress_kv`. `rewind` is the most drafts that a step may reject.
    """

    ratio: int
    overlap: bool = False
    gate_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    rewind: int = 0


class RowIndexer(NamedTuple):
    """Has each token attend only its `topk` best compressed rows.

    Attributes:
        heads: Of the index queries.
        head_dim: Of those, and of the index keys, which are compressed as the rows are.
        topk: How many rows a token chooses.
        gate_bias: In place of the compressor's, for the index keys.
        norm_weight: Likewise.
    """

    heads: int
    head_dim: int
    topk: int
    gate_bias: Tensor | None = None
    norm_weight: Tensor | None = None


class Paged(NamedTuple):
    cache: Tensor
    table: Tensor


def compress(
    compressor: Compressor,
    projected: Tensor,
    rows: Paged,
    state: Paged | None,
    kv_lens: Tensor,
    rope: Tables,
    **options: Any,
) -> None:
    """`projected` holds each token's values, and then its gates. A row's last channels rotate.

    A ratio of 1 has no gates and no state.
    """
    values, gates = (projected, None) if state is None else projected.chunk(2, -1)
    if state is not None:
        options |= {"state": state.cache, "state_page_table": state.table, "rewind": compressor.rewind}
    compress_kv(
        values,
        gates,
        *rows,
        kv_lens,
        ratio=compressor.ratio,
        overlap=compressor.overlap,
        gate_bias=compressor.gate_bias,
        norm_weight=compressor.norm_weight,
        rope=rope,
        rope_interleaved=True,
        rope_start=values.shape[-1] // (1 + compressor.overlap) - 2 * rope[0].shape[-1],
        **options,
    )


def rotate_last(heads: Tensor, rope: Tables, positions: Tensor) -> None:
    turning = heads[..., -2 * rope[0].shape[-1] :]
    rotate(turning, rope, positions, rope_interleaved=True, out=turning)


def index_queries(
    q: Tensor, rope: Tables, positions: Tensor, format: Format = "fp8"
) -> tuple[Tensor, Tensor]:
    """Rotates the last channels of `q` in place, and quantises it."""
    rotate_last(q, rope, positions)
    return indexer.quantize(q, format=format, power_of_two=True)


class PackedRows(NamedTuple):
    """The index keys of some prompts, laid end to end, and each token's range of them."""

    offsets: Tensor
    total: int
    longest: int
    sequences: Tensor
    starts: Tensor
    ends: Tensor

    @classmethod
    def of(
        cls, tokens: Tokens, cu_seqlens_q: Tensor, kv_lens: Tensor, ratio: int, total: int, longest: int
    ) -> "PackedRows":
        """`total` and `longest` are upper bounds, in rows."""
        assert tokens.sequences is not None
        # A prompt without tokens may have any length, and a bad one must not displace the others' keys.
        counts = (kv_lens // ratio).clamp(0, longest) * (cu_seqlens_q.diff() > 0)
        offsets = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
        starts = offsets.index_select(0, tokens.sequences)
        ends = starts + (tokens.lengths // ratio).clamp(max=longest)
        return cls(offsets, max(total, 1), max(longest, 1), tokens.sequences, starts, ends)


def choose_rows(
    q: tuple[Tensor, Tensor],
    weights: Tensor,
    keys: Paged,
    visible: PackedRows | Tensor,
    chooser: Any = indexer,
    **options: Any,
) -> Tensor:
    """The slots of each token's best rows. A tensor `visible` counts those of `[batch, tokens]` queries.

    A token that sees a bad page is left with a hole among them.
    """
    select: Callable[..., Tensor] = chooser.paged_select if isinstance(visible, Tensor) else chooser.select
    if isinstance(visible, Tensor):
        return select(q, keys.cache, weights, keys.table, visible, slots=True, **options)
    return select(
        q,
        indexer.gather(*keys, visible.offsets, visible.total, format=format_of(q[0])),
        weights,
        visible.starts,
        visible.ends,
        max_keys=visible.longest,
        nan_is_highest=True,
        page_table=keys.table,
        page_size=keys.cache.shape[1],
        sequences=visible.sequences,
        **options,
    )
