"""A call's requests with their rows and slots, by the kernels' rules. It raises where they report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.ragged_rows import ragged_rows
from attngen_families.linear.demands import DEMANDS


@dataclass
class Request:
    index: int
    rows: tuple[Any, ...]  # indexes a tensor of tokens
    length: int  # how many of them are real
    read_slot: int | None  # None: it starts from zeros
    stores: list[tuple[int, int]]  # (after so many tokens, into this slot)
    parents: list[int]  # of each token; the first has -1

    def refuse(self, demand: str, value: int) -> NoReturn:
        raise ValueError(f"{DEMANDS[f'linear_{demand}']}, but request {self.index} has {value}")


def with_batch_options(given: Arguments, out: Tensor | None) -> Arguments:
    """From the public names to the declared ones. `given` has the result, and `out` is the caller's."""
    if isinstance(given.get("has_initial_state"), bool):
        given["starts_from_zeros"] = not given.pop("has_initial_state")
        if (
            not given["starts_from_zeros"]
            and given.get("state") is None
            and given.get("initial_state") is None
        ):
            raise ValueError("has_initial_state needs state or initial_state")
    if out is None and given.get("cu_seqlens") is not None:
        given["clears_out"] = True
    return given


def requests_of(call: Any) -> list[Request]:
    """Of a checked operation that has a `LinearBatch`. Padding is left out."""
    _require_own_slots(call)
    return [
        _with_slots(call, request) for request in _with_rows(call) if request.length or not _names_slots(call)
    ]


def clear_unused_rows(call: Any, requests: list[Request]) -> None:
    """Those past a request's length, and with `clears_out` those of no request."""
    is_cleared = torch.full(call.out.shape[: 1 + (call.cu_seqlens is None)], bool(call.clears_out))
    for request in _with_rows(call):
        is_cleared[request.rows] = True
    for request in requests:
        is_cleared[request.rows][: request.length] = False
    call.out[is_cleared] = 0


def _names_slots(call: Any) -> bool:
    names = (call.slots, call.read_slots, call.draft_slots, call.checkpoint_slots, call.accepted)
    return any(tensor is not None for tensor in names)


def _require_own_slots(call: Any) -> None:
    for name, indices in (("state", ("slots", "draft_slots")), ("initial_state", ("read_slots",))):
        pool = getattr(call, name)
        if (
            pool is not None
            and len(pool) != call.size.batch
            and all(getattr(call, i) is None for i in indices)
        ):
            raise ValueError(
                f"{name} must have a slot for each of the {call.size.batch} requests, or come with "
                f"{indices[0]}, got {len(pool)}"
            )


def _with_rows(call: Any) -> Iterator[Request]:
    batch, tokens = call.size.batch, call.size.tokens
    places: list[tuple[tuple[Any, ...], int]] = [((index,), tokens) for index in range(batch)]
    if call.cu_seqlens is not None:
        firsts, counts = (x.tolist() for x in ragged_rows("cu_seqlens", call.cu_seqlens, tokens))
        places = [((slice(first, first + n),), n) for first, n in zip(firsts, counts, strict=True)]
    for index, (rows, count) in enumerate(places):
        length = count if call.seq_lens is None or not count else max(int(call.seq_lens[index]), 0)
        request = Request(index, rows, length, None, [], [])
        if length > count:
            request.refuse("seq_lens", length)
        yield request


def _with_slots(call: Any, request: Request) -> Request:
    index, length = request.index, request.length

    def slot_of(name: str, *column: int, pool: Tensor = call.state) -> int | None:
        slot = int(getattr(call, name)[(index, *column)])
        if slot in (-1, call.pad_slot):
            return None
        return slot if 0 <= slot < len(pool) else request.refuse(name, slot)

    stores: list[tuple[int, int | None]] = []
    for column in range(0 if call.checkpoint_slots is None else call.size.checkpoints):
        if (slot := slot_of("checkpoint_slots", column)) is not None:
            offset = int(call.checkpoint_offsets[index, column])
            if not (stores[-1][0] if stores else 0) < offset <= length:
                request.refuse("checkpoint_offsets", offset)
            stores.append((offset, slot))
    own_slot = None
    if call.draft_slots is not None:
        if length > call.size.drafts:
            request.refuse("drafts", length)
        stores = [(token + 1, slot_of("draft_slots", token)) for token in range(length)]
    elif call.state is not None:
        own_slot = index if call.slots is None else slot_of("slots")
        stores.append((length, own_slot))
    request.stores = [(offset, slot) for offset, slot in stores if slot is not None]

    request.parents = list(range(-1, length - 1))
    if call.parents is not None:
        request.parents[1:] = call.parents[index, 1:length].tolist()
        for token, parent in enumerate(request.parents):
            if parent != token - 1 and (not 0 <= parent < token or stores[parent][1] is None):
                request.refuse("parents", parent)

    if call.starts_from_zeros or (call.has_initial_state is not None and not call.has_initial_state[index]):
        return request
    if call.read_slots is not None:
        request.read_slot = slot_of("read_slots", pool=source_of(call))
    elif call.initial_state is not None:
        request.read_slot = index
    elif call.draft_slots is not None:
        accepted = 1 if call.accepted is None else int(call.accepted[index])
        if not 1 <= accepted <= call.size.drafts:
            request.refuse("accepted", accepted)
        request.read_slot = slot_of("draft_slots", accepted - 1)
    else:
        request.read_slot = own_slot
    return request


def source_of(call: Any) -> Tensor:
    """The pool that is read."""
    pool: Tensor = call.state if call.initial_state is None else call.initial_state
    return pool
