"""The schedule of paged logits in plain PyTorch. It mirrors templates/indexer/logits/schedule.cuh."""

import bisect
import itertools

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import INDEX, expect, require_tensor
from attngen._core.declared import checked
from attngen._families.indexer.reference.checks import expect_size
from attngen_families.indexer.indexer import IndexerSchedule

_TILE_ROWS = 6
_RUN_LIMIT = 16 * _TILE_ROWS
_STEP_KEYS = 64
_SETUP_STEPS = 2
_MOST_KEYS = 1 << 30
_MOST_BLOCKS = 1 << 14


def schedule(
    kv_lens: Tensor,
    *,
    next_n: int | None = None,
    indices: Tensor | None = None,
    blocks: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    call = checked(IndexerSchedule, schedule_call(**locals()))
    out, next_n = call.out, call.next_n
    expect_blocks("out", out)
    expect("kv_lens", kv_lens, INDEX, (len(kv_lens),), (len(kv_lens), next_n))
    lengths = query_lengths(kv_lens, indices, next_n).flatten().tolist()
    starts = _tile_starts(len(lengths), next_n, indices)
    costs = (
        _SETUP_STEPS - (-max(lengths[start:end]) // _STEP_KEYS) for start, end in itertools.pairwise(starts)
    )
    before = [0, *itertools.accumulate(costs)]
    marks = [before[-1] * block // (len(out) - 1) for block in range(len(out))]
    tiles = [bisect.bisect_right(before, mark) - 1 for mark in marks]
    boundaries = [
        (starts[tile], max(mark - before[tile] - _SETUP_STEPS, 0))
        for mark, tile in zip(marks, tiles, strict=True)
    ]
    return out.copy_(torch.tensor(boundaries))


def schedule_call(
    kv_lens: Tensor,
    next_n: int | None,
    indices: Tensor | None,
    blocks: int | None = None,
    out: Tensor | None = None,
) -> Arguments:
    """With the defaults of `out` and `next_n` filled in."""
    if require_tensor("kv_lens", kv_lens).ndim not in (1, 2):
        raise ValueError(f"kv_lens must have shape [batch] or [batch, next_n], got {list(kv_lens.shape)}")
    if next_n is None and kv_lens.ndim == 1:
        raise ValueError("kv_lens of shape [batch] needs next_n, the number of queries of each sequence")
    if next_n is not None:
        expect_size("next_n", next_n)
    if blocks is not None and (type(blocks) is not int or not 0 < blocks <= _MOST_BLOCKS):
        raise ValueError(f"blocks must be an integer from 1 to {_MOST_BLOCKS}, got {blocks!r}")
    if out is None:
        out = kv_lens.new_empty(((blocks or usual_blocks(kv_lens)) + 1, 2), dtype=torch.int32)
    elif blocks is not None:
        expect("out", out, INDEX, (blocks + 1, 2))
    next_n = kv_lens.shape[1] if next_n is None else next_n
    return {"kv_lens": kv_lens, "indices": indices, "out": out, "next_n": next_n}


def usual_blocks(like: Tensor) -> int:
    return torch.cuda.get_device_properties(like.device).multi_processor_count if like.is_cuda else 1


def expect_blocks(name: str, boundaries: Tensor | None) -> None:
    if boundaries is not None and not 0 < len(boundaries) - 1 <= _MOST_BLOCKS:
        raise ValueError(f"{name} must be for 1 to {_MOST_BLOCKS} blocks, got {len(boundaries) - 1}")


def loaded_rows(lengths: Tensor, indices: Tensor) -> list[int]:
    """For each row, the one whose pages the kernels read for it: the longest of its tile."""
    tiles = itertools.pairwise(_tile_starts(len(lengths), 1, indices))
    return [row for start, end in tiles for row in [start + int(lengths[start:end].argmax())] * (end - start)]


def query_lengths(kv_lens: Tensor, indices: Tensor | None, next_n: int) -> Tensor:
    """How many keys each query sees, as [batch, next_n]."""
    if indices is not None and next_n != 1:
        raise ValueError("indices needs a next_n of 1")
    lengths = kv_lens.long()
    if kv_lens.ndim == 1:
        lengths = lengths[:, None] + torch.arange(1 - next_n, 1, device=kv_lens.device)
    return lengths.clamp(0, _MOST_KEYS)


def _tile_starts(rows: int, next_n: int, indices: Tensor | None) -> list[int]:
    """The first row of each tile, and then the number of rows."""
    owners = [row // next_n for row in range(rows)] if indices is None else indices.tolist()
    starts: list[int] = []
    for row in range(rows):
        ends_run = (
            row == 0 or owners[row] != owners[row - 1] or (indices is not None and row % _RUN_LIMIT == 0)
        )
        if ends_run or row - starts[-1] == _TILE_ROWS:
            starts.append(row)
    return [*starts, rows]
