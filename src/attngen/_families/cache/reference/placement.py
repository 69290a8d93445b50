"""Where new tokens go in a paged cache."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import expect_within
from attngen._core.page_map import PageMap, Slots
from attngen._core.ragged_rows import ragged_rows, unrolled
from attngen_families.operation import Operation


class Placement(NamedTuple):
    rows: Tensor  # of the real tokens, counted through all sequences
    sequences: Tensor
    numbers: Tensor | None  # of the tokens within their sequences, unless there is a slot_mapping
    skipped: Tensor  # which of the rows have no slot
    written: Tensor  # which go to the cache
    slots: Slots  # of those


def place(call: Operation, cache: Tensor, q_lens: Tensor | None = None, **paging: Any) -> Placement:
    """Refuses the bad values among those in use. `paging` has the call's further options of `PageMap.of`."""
    page_map = None if call.page_table is None else PageMap.of(cache, call.page_table, **paging)
    starts, counts = _real_rows(call, q_lens, cache.device)
    sequences, rows = unrolled(counts, starts)
    from_end = (starts + counts)[sequences] - rows
    if page_map is None:
        pages, page_size = cache.shape[:2]
        mapped = call.slot_mapping.flatten()[rows].long()
        expect_within("slot_mapping", mapped, -1, pages * page_size)
        written = mapped >= 0
        slots = mapped[written] // page_size, mapped[written] % page_size
        return Placement(rows, sequences, None, ~written, written, slots)

    page_map.expect_room(call.kv_lens * (counts > 0), "kv_lens")
    numbers = call.kv_lens[sequences] - from_end
    written = numbers >= 0
    if page_map.ring_size:  # of the tokens that share a slot, the last one stays
        written &= (numbers < page_map.kept_tokens) | (from_end <= page_map.cycle)
    slots = page_map.slots(sequences[written], numbers[written], "kv_lens")
    return Placement(rows, sequences, numbers, numbers < 0, written, slots)


def _real_rows(call: Operation, q_lens: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each sequence's first row, and how many from there are tokens."""
    if call.cu_seqlens_q is None:
        counts = torch.full((call.size.batch,), call.size.tokens, device=device)
        starts = counts.cumsum(0) - counts
    else:
        starts, counts = ragged_rows("cu_seqlens_q", call.cu_seqlens_q, call.size.tokens)
    if q_lens is None:
        return starts, counts
    used = counts > 0 if call.kv_lens is None else (counts > 0) & (call.kv_lens > 0)
    for index in (used & (q_lens > counts)).nonzero().flatten().tolist():
        raise ValueError(
            f"q_lens[{index}] is {int(q_lens[index])}, but its request has {int(counts[index])} rows"
        )
    return starts, counts.minimum(q_lens).clamp(min=0)
