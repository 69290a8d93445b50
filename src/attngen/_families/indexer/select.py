"""From queries to their best keys, some rows at a time, so that the logits never outgrow a budget."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._core.checks import INDEX, expect, expect_tensors, require_tensor
from attngen._core.room import Room, require_apart_from_all
from attngen._core.several_launches import several_launches
from attngen._families.indexer.logits import Backend, score
from attngen._families.indexer.logits import schedule as make_schedule
from attngen._families.indexer.parts import DEFAULT_BUDGET, Part, parts_of, scratch_for
from attngen._families.indexer.reference.checks import expect_flags
from attngen._families.indexer.reference.formats import Pair, unpack_pair
from attngen._families.indexer.reference.logits import Queries, packed_call, paged_call
from attngen._families.indexer.reference.schedule import usual_blocks
from attngen._families.indexer.reference.topk import expect_shared_out, result_for, sequence_of_rows
from attngen._families.indexer.topk import TOPK


@several_launches
def select(
    q: Queries,
    keys: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    budget: int = DEFAULT_BUDGET,
    max_keys: int | None = None,
    logits_dtype: torch.dtype = torch.float32,
    relative: bool = False,
    nan_is_highest: bool = False,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Gives `topk` of `logits`, without ever holding more than `budget` bytes of them.

    `q`, `keys`, `weights`, `starts`, `ends` and `backend` are as in `logits`, and the rest as in `topk`.

    Args:
        k: How many keys each query chooses.
        budget: The most bytes of logits at any time. It must hold one row, and does not change the result.
        max_keys: The longest range, which narrows the rows where the keys are of many sequences. A longer
            range is a bad value.
        logits_dtype: float32, or bfloat16, which halves the rows but rounds the scores before the choice.
        workspace: uint8 `[bytes]` for all that the call would allocate but its result. A few integers a row
            come first, and the logits take what is left, up to `budget`.

    Returns:
        int32 `[queries, k]`: the chosen keys from first to last, and then -1.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    queries = _values_of("q", q, 3)
    rows, columns = queries.shape[0], _values_of("keys", keys, 2).shape[0]
    expect_tensors(weights=weights, starts=starts, ends=ends)
    expect("ends", ends, INDEX, (rows,))
    out = result_for(queries, rows, k, out)
    room = Room(
        workspace,
        q=q,
        keys=keys,
        weights=weights,
        starts=starts,
        ends=ends,
        page_table=page_table,
        sequences=sequences,
        out=out,
        counts_out=counts_out,
    )
    clipped_ends = None if max_keys is None else room.take(torch.int32, rows)
    longest = columns if max_keys is None else max_keys
    scratch = scratch_for(queries, rows, 1, longest, logits_dtype, budget, room)
    if len(scratch) < rows:
        _expect_rows(rows, q=q, weights=weights, starts=starts, sequences=sequences, counts_out=counts_out)
        expect("page_table", page_table, INDEX, ("batch", "pages"))
        expect_shared_out(rows, page_table, sequences)
        indices = {"starts": starts, "ends": ends, "page_table": page_table, "sequences": sequences}
        _expect_results_apart(out, counts_out, q=q, keys=keys, weights=weights, **indices)
        if page_table is not None and sequences is None:
            sequences = sequence_of_rows(rows, page_table)
    if max_keys is not None:  # a compressed row does not show where the keys end
        ends = torch.clamp(ends, max=columns, out=clipped_ends)

    for part in parts_of(rows, len(scratch)):
        scores, ranges = part.leading(scratch), (part.of(starts), part.of(ends))
        inputs = part.of_queries(q), keys, part.of(weights), *ranges
        score(
            packed_call(*inputs, False, max_keys, out=scores, whole_ranges=True, first_request=part.first),
            backend,
        )
        choice = {
            "scores": scores,
            "out": part.of(out),
            "counts_out": part.of(counts_out),
            "starts": ranges[0],
            "ends": ranges[1],
            "page_table": page_table,
            "sequences": part.of(sequences),
            "page_size": page_size,
            "compressed": max_keys is not None,
            "relative": relative,
            "nan_is_highest": nan_is_highest,
            "first_request": part.first,
        }
        TOPK.run(choice)
    return out


@several_launches
def paged_select(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    k: int,
    *,
    budget: int = DEFAULT_BUDGET,
    max_keys: int | None = None,
    logits_dtype: torch.dtype = torch.float32,
    slots: bool = False,
    indices: Tensor | None = None,
    schedule: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Gives `topk` of `paged_logits`, without ever holding more than `budget` bytes of them.

    Other arguments are as in `paged_logits` and `select`.

    Args:
        budget: The most bytes of logits at any time. It must hold the rows of one sequence.
        slots: Give cache slots, `page * page_size + offset`, in place of positions in the sequence.
        schedule: Is for the whole batch, so the budget must then hold all rows.

    Returns:
        int32 `[batch * next_n, k]`: the chosen keys from first to last, and then -1.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    queries = _values_of("q", q, 4)
    batch, next_n = queries.shape[:2]
    page_size = _values_of("cache", cache, 4).shape[1]
    expect_tensors(weights=weights, page_table=page_table, kv_lens=kv_lens)
    expect("page_table", page_table, INDEX, (batch, "pages"))
    expect("kv_lens", kv_lens, INDEX, (batch,), (batch, next_n))
    expect_flags(slots=slots)
    if weights.ndim == 2:
        _expect_rows(batch * next_n, weights=weights)
        weights = weights.view(batch, next_n, weights.shape[1])
    out = result_for(queries, batch * next_n, k, out)
    capacity = page_table.shape[1] * page_size
    room = Room(
        workspace,
        q=q,
        cache=cache,
        weights=weights,
        page_table=page_table,
        kv_lens=kv_lens,
        indices=indices,
        schedule=schedule,
        out=out,
        counts_out=counts_out,
    )
    own_schedule = None
    if room.is_counted and schedule is None:
        own_schedule = room.take(torch.int32, usual_blocks(kv_lens) + 1, 2)
    ends = key_counts(kv_lens, next_n, room)
    longest = capacity if max_keys is None else max_keys
    scratch = scratch_for(queries, batch, next_n, longest, logits_dtype, budget, room)
    if len(scratch) < batch * next_n:
        if schedule is not None:
            raise ValueError(
                f"schedule needs a budget that holds the logits of the whole batch, got {budget}"
            )
        _expect_rows(batch, q=q, weights=weights, indices=indices)
        _expect_rows(batch * next_n, counts_out=counts_out)
        paging = {"cache": cache, "page_table": page_table, "kv_lens": kv_lens, "indices": indices}
        _expect_results_apart(out, counts_out, q=q, weights=weights, **paging)

    for part in parts_of(batch, len(scratch) // max(next_n, 1)):
        rows = Part(part.first * next_n, part.size * next_n, part.is_whole)
        scores, table = rows.leading(scratch), part.of(page_table)
        inputs = part.of_queries(q), cache, part.of(weights), table, part.of(kv_lens)
        call = paged_call(*inputs, False, out=scores, whole_ranges=True, first_request=part.first)
        if own_schedule is not None:
            schedule = make_schedule(
                part.of(kv_lens), next_n=next_n, indices=part.of(indices), out=own_schedule
            )
        score(call | {"indices": part.of(indices), "schedule": schedule}, backend)
        choice = {
            "scores": scores[:, :capacity],
            "out": rows.of(out),
            "counts_out": rows.of(counts_out),
            "ends": rows.of(ends),
            "page_table": table if slots else None,
            "page_size": page_size if slots else None,
            "first_request": rows.first,
        }
        TOPK.run(choice)
    return out


def _values_of(name: str, argument: Queries, axes: int) -> Tensor:
    values, _ = unpack_pair(name, argument)
    if values.ndim != axes:
        raise ValueError(f"{name} must have {axes} axes, got shape {list(values.shape)}")
    return values


def key_counts(kv_lens: Tensor, next_n: int, room: Room) -> Tensor:
    """For each row of logits."""
    if kv_lens.ndim == 1 and next_n != 1:
        shortenings = torch.arange(
            1 - next_n, 1, dtype=torch.int32, device=kv_lens.device, out=room.take(torch.int32, next_n)
        )
        # A padding request's length could wrap around.
        lengths = torch.clamp(kv_lens, min=0, out=room.take(torch.int32, len(kv_lens)))
        kv_lens = torch.add(lengths[:, None], shortenings, out=room.take(torch.int32, len(kv_lens), next_n))
    return kv_lens.flatten()


def _tensors_of(argument: Queries | None) -> Sequence[Tensor | None]:
    return argument if isinstance(argument, tuple | list) else [argument]


def _expect_rows(rows: int, **arguments: Queries | None) -> None:
    """Slicing would hide a wrong number of rows from the operations' own checks."""
    for name, argument in arguments.items():
        for tensor in _tensors_of(argument):
            if tensor is not None and require_tensor(name, tensor).shape[:1] != (rows,):
                raise ValueError(f"{name} must have a first axis of {rows}, got shape {list(tensor.shape)}")


def _expect_results_apart(out: Tensor, counts_out: Tensor | None, **inputs: object) -> None:
    """One part's results must not overwrite what another reads or writes, which no launch can see."""
    require_apart_from_all("out", out, {"counts_out": counts_out, **inputs})
    require_apart_from_all("counts_out", counts_out, inputs)
