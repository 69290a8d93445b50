"""Decides where a case's tokens lie. All of it is index arithmetic on the CPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attngen._families.attention.cases.case import PACKED, PAGED, Case
from attngen._families.attention.cases.key_choice import KeyChoice, Tokens

_MARGIN = 3  # tokens before and after a padded ragged batch
_MOST_SKIPPED_KEYS = 40


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]  # of the tensor, less its heads and channels
    used: tuple[Tensor, ...]  # indices of the tokens that hold data
    options: dict[str, Tensor]  # the index tensors that tell attngen so
    heads: Tensor | None = None  # bool [used tokens, heads | 1]: those that hold data, if not all do


def query_room(case: Case) -> Tensor:
    """The rows that each sequence owns. Padding never adds to the longest, which decides the kernel."""
    if not case.ragged_q:
        return torch.full((case.batch,), case.longest_query)
    return (case.length_columns()[0] + 2 * case.padded).clamp(max=case.longest_query)


def place_queries(case: Case) -> Placement:
    lengths, room = case.length_columns()[0], query_room(case)
    options = {"q_lens": lengths} if case.padded or (lengths != room).any() else {}
    return _unpaged(case, "cu_seqlens_q" if case.ragged_q else None, room, *Tokens.of(lengths), options)


def place_keys(case: Case, choice: KeyChoice, random: torch.Generator) -> Placement:
    lengths = case.length_columns()[1]
    sequences, tokens = choice.keys
    starts = torch.zeros_like(lengths)
    options = {"kv_lens": lengths}
    if case.padded and not case.ring_size:
        skipped = torch.randint(_MOST_SKIPPED_KEYS, lengths.shape, generator=random)
        starts = options["kv_starts"] = query_room(case) - lengths if case.layout == PACKED else skipped
    slots = starts[sequences] + tokens
    if case.layout == PAGED:
        return _paged(case, sequences, slots, choice.heads, int((starts + lengths).max()), options, random)

    ragged = case.ragged_q if case.layout == PACKED else case.ragged_kv
    room = query_room(case) if case.layout == PACKED else starts + lengths + _MARGIN * case.padded
    room = room if ragged else room.max().expand(case.batch)
    if not case.padded and (lengths == room).all():
        options = {}
    return _unpaged(case, "cu_seqlens_k" if ragged else None, room, sequences, slots, options)


def _unpaged(
    case: Case,
    offsets_name: str | None,
    room: Tensor,
    sequences: Tensor,
    slots: Tensor,
    options: dict[str, Tensor],
) -> Placement:
    if offsets_name is None:
        return Placement((case.batch, int(room[0])), (sequences, slots), options)
    margin = _MARGIN * case.padded
    offsets = torch.cat([torch.tensor([margin]), room]).cumsum(0)
    return Placement(
        (int(offsets[-1]) + margin,), (offsets[sequences] + slots,), options | {offsets_name: offsets}
    )


def _paged(
    case: Case,
    rows: Tensor,
    slots: Tensor,
    heads: Tensor | None,
    capacity: int,
    options: dict[str, Tensor],
    random: torch.Generator,
) -> Placement:
    page_size, kept = case.page_size, case.kept_tokens
    if case.ring_size:
        capacity = case.ring_size
        slots = torch.where(slots < kept, slots, kept + (slots - kept) % (capacity - kept))
    width = max(1, -(-capacity // page_size) + case.padded) + case.spare_pages
    if case.beams:
        sources = torch.randint(case.beams, (case.batch, width * page_size), generator=random)
        options["cache_indirection"] = sources.view(-1, case.beams, width * page_size)
        rows = rows - rows % case.beams + sources[rows, slots]

    shared = torch.tensor(case.shared_keys or (0,) * len(case.lengths)).repeat(case.repeat)
    owners = (shared[:, None] == shared).int().argmax(1) if case.shared_keys else torch.arange(case.batch)
    rows = torch.where(slots < shared[rows], owners[rows], rows)

    # Beams and groups share slots.
    places, place_of_key = torch.unique(rows * width * page_size + slots, return_inverse=True)
    if heads is not None:
        heads = torch.zeros(len(places), heads.shape[1]).index_add(0, place_of_key, heads.float()) > 0
    entries, entry_of_place = torch.unique(places // page_size, return_inverse=True)
    pages = 1 + torch.randperm(len(entries), generator=random)  # page 0 stays unused
    table = torch.full((case.batch * width,), case.unused_page)
    table[entries] = pages
    table = table.view(case.batch, width)
    is_shared = torch.arange(width) < shared[:, None] // page_size
    options["page_table"] = torch.where(is_shared, table[owners], table)
    if case.shared_keys:
        options["shared_prefixes"] = torch.stack([owners, shared], 1)
    return Placement(
        (len(entries) + 1, page_size), (pages[entry_of_place], places % page_size), options, heads
    )
