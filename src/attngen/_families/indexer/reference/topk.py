"""Top-k by a stable sort."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attngen._core.checks import (
    INDEX,
    LARGEST_INT,
    expect,
    expect_within,
    require_tensor,
)
from attngen._core.declared import checked
from attngen_families.indexer.topk import TopK


def topk(
    scores: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    compressed: bool = False,
    relative: bool = False,
    nan_is_highest: bool = False,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
) -> Tensor:
    """As `attngen.indexer.topk`. It also takes float64."""
    arguments = dict(locals())
    rows = len(scores) if require_tensor("scores", scores).ndim else 0
    return choose(**arguments | {"out": result_for(scores, rows, k, out)})


def choose(**arguments: Any) -> Tensor:
    call = checked(TopK, arguments)
    scores, out, page_table = call.scores, call.out, call.page_table
    rows, columns, k = call.size.rows, call.size.columns, call.size.k
    expect_shared_out(rows, page_table, call.sequences)

    first, tokens, is_in_range = ranges_in(scores, call.starts, call.ends, call.compressed)
    if call.nan_is_highest:
        scores = scores.masked_fill(scores.isnan(), math.inf)
    eligible = is_in_range & (scores > -math.inf)
    best = scores.masked_fill(~eligible, -math.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
    counts = eligible.sum(1).clamp(max=k)
    is_chosen = torch.arange(best.shape[1], device=scores.device) < counts[:, None]
    chosen = tokens.gather(1, best).masked_fill(~is_chosen, columns).sort().values
    if call.blocks is not None and call.block_size:
        expect_listed_keys("scores", scores, call.blocks, call.block_size)
        chosen = listed_keys(call.blocks, call.block_size).gather(1, chosen.where(is_chosen, 0))
        is_chosen &= (chosen >= 0) & (chosen <= LARGEST_INT)

    if page_table is not None and call.page_size:
        owners = sequence_of_rows(rows, page_table) if call.sequences is None else call.sequences
        chosen[is_chosen] = slots_of(
            page_table, call.page_size, owners[is_chosen.nonzero()[:, 0]], chosen[is_chosen]
        )
    elif not call.relative:
        chosen += first
    if call.counts_out is not None:
        call.counts_out.copy_(counts)
    return out.copy_(F.pad(chosen.masked_fill(~is_chosen, -1), (0, k - chosen.shape[1]), value=-1))


def ranges_in(
    scores: Tensor, starts: Tensor | None, ends: Tensor | None, compressed: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's first key; each column's key, counted from that; and whether it lies in the range."""
    rows, columns = scores.shape
    first = (
        scores.new_zeros(rows, 1, dtype=torch.int64)
        if starts is None
        else starts.long().clamp(min=0)[:, None]
    )
    tokens = torch.arange(columns, device=scores.device) - (0 * first if compressed else first)
    return first, tokens, (tokens >= 0) & (first + tokens < (LARGEST_INT if ends is None else ends[:, None]))


def listed_keys(blocks: Tensor, block_size: int) -> Tensor:
    return (blocks.long()[..., None] * block_size + torch.arange(block_size, device=blocks.device)).flatten(1)


def expect_listed_keys(name: str, scores: Tensor, blocks: Tensor, block_size: int) -> None:
    if (keys := blocks.shape[1] * block_size) != scores.shape[1]:
        raise ValueError(
            f"{name} must have a column for each of the {keys} listed keys, got {scores.shape[1]}"
        )


def result_for(source: Tensor, rows: int, k: int, out: Tensor | None) -> Tensor:
    """Checks `k`, and checks `out` or makes one on the device of `source`."""
    if not isinstance(k, (int, torch.SymInt)) or isinstance(k, bool):
        raise TypeError(f"k must be an integer, got {type(k).__name__}")
    if not 1 <= k < 2**31:
        raise ValueError(f"k must be at least 1 and under 2^31, got {k}")
    if out is None:
        return source.new_empty(rows, k, dtype=torch.int32)
    expect("out", out, INDEX, (rows, k))
    return out


def expect_shared_out(rows: int, page_table: Tensor | None, sequences: Tensor | None) -> None:
    if (
        page_table is not None
        and sequences is None
        and rows
        and (not (batch := len(page_table)) or rows % batch)
    ):
        raise ValueError(
            f"page_table must have a number of rows that divides {rows}, or come with sequences, got {batch}"
        )


def sequence_of_rows(rows: int, page_table: Tensor) -> Tensor:
    """Each row's row of the table, where all sequences have equally many."""
    each = max(rows // max(page_table.shape[0], 1), 1)
    return torch.arange(rows, dtype=torch.int32, device=page_table.device) // each


def slots_of(page_table: Tensor, page_size: int, sequences: Tensor, tokens: Tensor) -> Tensor:
    expect_within("sequences", sequences, 0, page_table.shape[0])
    expect_within("the tokens to look up in page_table", tokens, 0, page_table.shape[1] * page_size)
    slots = page_table[sequences, tokens // page_size].long() * page_size + tokens % page_size
    expect_within("the slots given by page_table", slots, 0)
    return slots
