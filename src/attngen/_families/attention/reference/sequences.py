"""Where each sequence's queries and keys are, in every layout."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import LENGTH_LIMIT
from attngen._core.page_map import ring_slots
from attngen._core.ragged_rows import bad_offsets
from attngen._families.attention.reference.lengths import check_lengths
from attngen._families.attention.reference.problem import Problem


class Spans(NamedTuple):
    """For each sequence, on the CPU: its first token, the room it has, and the tokens in use."""

    starts: Tensor
    room: Tensor
    lengths: Tensor


class Group(NamedTuple):
    """Sequences of equal lengths, which can be evaluated together without padding."""

    sequences: Tensor  # [n]
    rows: Tensor  # [n, q_len]: their queries, among all of q's tokens
    kv_starts: Tensor  # [n]
    q_len: int
    kv_len: int


def query_spans(problem: Problem) -> Spans:
    """Counts tokens through the whole of q, so batched and ragged queries look alike."""
    if problem.cu_seqlens_q is None:
        tokens = problem.q.shape[1]
        starts, room = torch.arange(problem.batch, device="cpu") * tokens, _filled(problem.batch, tokens)
    else:
        starts, room = _split("cu_seqlens_q", problem.cu_seqlens_q, len(problem.q))
    if problem.q_lens is None:
        return Spans(starts, room, room)
    return Spans(starts, room, _within("q_lens", _on_cpu(problem.q_lens).clamp(min=0) * (room > 0), room))


def key_spans(problem: Problem) -> Spans:
    """Counts tokens through the whole of a ragged k, and otherwise within each sequence's own slots.

    A sequence without queries has no keys in use.
    """
    in_use = query_spans(problem).lengths > 0
    if problem.kv_lens is not None:
        in_use &= _on_cpu(problem.kv_lens) > 0
    if problem.cu_seqlens_k is not None:
        starts, room = _split("cu_seqlens_k", problem.cu_seqlens_k, len(problem.k), in_use)
    else:
        starts, room = _filled(problem.batch, 0), _filled(problem.batch, _capacity(problem))
    if problem.kv_lens is None:
        in_use &= room > 0
    if problem.kv_starts is not None:
        skipped = _within("kv_starts", _on_cpu(problem.kv_starts) * in_use, room)
        starts, room = starts + skipped, room - skipped
    lengths = room if problem.kv_lens is None else _on_cpu(problem.kv_lens)
    return Spans(starts, room, _within("kv_lens", lengths * in_use, room))


def owned_rows(spans: Spans) -> slice:
    """The tokens that belong to some sequence."""
    starts, ends = spans.starts[spans.room > 0], (spans.starts + spans.room)[spans.room > 0]
    return slice(int(starts.min()), int(ends.max())) if len(starts) else slice(0, 0)


def groups(problem: Problem, most_values: int) -> Iterator[Group]:
    """All sequences with both queries and keys. A group of several holds at most about `most_values`."""
    queries, keys = query_spans(problem), key_spans(problem)
    by_lengths = defaultdict(list)
    for sequence, lengths in enumerate(zip(queries.lengths.tolist(), keys.lengths.tolist(), strict=True)):
        if all(lengths):
            check_lengths(problem, *lengths)
            by_lengths[lengths].append(sequence)
    # Key ranges that reach left of a window give each sequence its own keys in use.
    reach_left = problem.key_ranges is not None and (problem.window_left is not None or problem.chunk)
    device = problem.q.device
    for (q_len, kv_len), members in by_lengths.items():
        values = kv_len * max(problem.heads, problem.kv_heads * (problem.q.shape[-1] + problem.dim_v))
        size = 1 if problem.batch_invariant or reach_left else max(1, most_values // values)
        for sequences in torch.split(torch.tensor(members, device="cpu"), size):
            rows = queries.starts[sequences, None] + torch.arange(q_len, device="cpu")
            numbers, rows, starts = (
                x.to(device, non_blocking=True) for x in (sequences, rows, keys.starts[sequences])
            )
            yield Group(numbers, rows, starts, q_len, kv_len)


def keys_in_use(problem: Problem, group: Group) -> Tensor:
    """The keys that some query may see. No other is read, so whatever it holds cannot reach a result."""
    left, device = problem.window_left, problem.q.device
    prefix = max(0, group.kv_len - group.q_len)
    first = 0 if left is None else max(0, prefix - left)
    if problem.chunk:
        first = max(first, prefix - prefix % problem.chunk)
    if problem.key_ranges is not None:
        begins, ends = problem.key_ranges.flatten(0, -2)[group.rows].clamp(0, group.kv_len).unbind(-1)
        first = min(first, int(begins.masked_fill(begins >= ends, first).min()))
    kept = torch.arange(min(problem.kept_tokens or 0, first), device=device)
    return torch.cat([kept, torch.arange(first, group.kv_len, device=device)])


def locate(problem: Problem, group: Group, keys: Tensor, wanted: Tensor | None = None) -> tuple[Tensor, ...]:
    """Indices into the leading axes of k and v that pick [sequences, keys].

    A paged key that no head has `wanted` [sequences, heads, keys] may lack a page, so it gets any slot.
    """
    sequences, slots = group.sequences[:, None], group.kv_starts[:, None] + keys
    if problem.cu_seqlens_k is not None:
        return (slots,)
    if problem.page_table is None:
        return sequences, slots
    unread = torch.zeros_like(slots, dtype=torch.bool) if wanted is None else ~wanted.any(1)
    slots = slots.masked_fill(unread, 0)
    if problem.ring_size:
        slots = ring_slots(slots, problem.kept_tokens or 0, problem.ring_size)
    if problem.cache_indirection is not None:
        _, beams, width = problem.cache_indirection.shape
        _expect_below(problem, "the slots to read from cache_indirection", slots, width)
        sources = problem.cache_indirection[sequences // beams, sequences % beams, slots].masked_fill(
            unread, 0
        )
        _expect_below(problem, "the beams in cache_indirection", sources, beams)
        sequences = sequences // beams * beams + sources
    page_count, page_size = problem.k.shape[:2]
    pages = problem.page_table[sequences, slots // page_size].masked_fill(unread, 0)
    _expect_below(problem, "the pages in page_table", pages, page_count)
    return pages.long(), slots % page_size


def _capacity(problem: Problem) -> int:
    if problem.ring_size:
        return LENGTH_LIMIT - 1
    return problem.k.shape[1] * (1 if problem.page_table is None else problem.page_table.shape[1])


def _filled(count: int, value: int) -> Tensor:
    return torch.full((count,), value, device="cpu")


def _split(name: str, offsets: Tensor, tokens: int, in_use: Tensor | None = None) -> tuple[Tensor, Tensor]:
    offsets = _on_cpu(offsets)
    has_rows = offsets.diff() > 0 if in_use is None else (offsets.diff() > 0) & in_use
    for request, complaint in bad_offsets(name, offsets, tokens).items():
        if has_rows[request]:
            raise ValueError(complaint)
    return offsets[:-1] * has_rows, offsets.diff() * has_rows


def _on_cpu(values: Tensor) -> Tensor:
    return values.cpu().long()


def _within(name: str, counts: Tensor, room: Tensor) -> Tensor:
    for index in ((counts < 0) | (counts > room)).nonzero().flatten().tolist():
        raise ValueError(
            f"{name}[{index}] is {int(counts[index])}, but needs to be in [0, {int(room[index])}]"
        )
    return counts


def _expect_below(problem: Problem, what: str, indices: Tensor, limit: int) -> None:
    if problem.checks_indices and (outside := (indices < 0) | (indices >= limit)).any():
        raise ValueError(f"{what} include {int(indices[outside][0])}, but need to be in [0, {limit})")
