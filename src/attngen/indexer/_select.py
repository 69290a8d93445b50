"""From queries to their best keys, some rows at a time, so that the logits never outgrow a budget."""

from collections.abc import Iterator

import torch
from torch import Tensor

from attngen._checks import INDEX, expect, expect_device, expect_tensors, require_tensor
from attngen.indexer._logits import Backend, logits, paged_logits
from attngen.indexer._topk import topk
from attngen.reference._index_formats import Pair, unpack_pair
from attngen.reference._index_logits import Queries
from attngen.reference._topk import expect_paging, result_for, sequence_of_rows

_DEFAULT_BUDGET = 256 << 20
_ROW_ALIGNMENT = 64  # elements


def select(
    q: Queries,
    keys: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    budget: int = _DEFAULT_BUDGET,
    max_keys: int | None = None,
    logits_dtype: torch.dtype = torch.float32,
    relative: bool = False,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Gives `topk` of `logits`, without ever holding more than `budget` bytes of them.

    `q`, `keys`, `weights`, `starts`, `ends` and `backend` are as in `logits`, and the rest as in `topk`.

    Args:
        k: How many keys each query chooses.
        budget: The most bytes of logits at any time. It must hold one row, and does not change the result.
        max_keys: The longest range, which narrows the rows where the keys are of many sequences. A range's
            further keys are left out.
        logits_dtype: float32, or bfloat16, which halves the rows but rounds the scores before the choice.

    Returns:
        int32 `[queries, k]`: the chosen keys from first to last, and then -1.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    queries = _values_of("q", q, 3)
    rows, columns = queries.shape[0], _values_of("keys", keys, 2).shape[0]
    expect_tensors(weights=weights, starts=starts, ends=ends)
    _expect_rows(rows, q=q, weights=weights, starts=starts, ends=ends)
    expect_paging(rows, page_table, page_size, sequences, relative)
    expect("sequences", sequences, INDEX, (rows,))
    expect_device(queries.device, page_table=page_table, sequences=sequences)
    out = _checked_results(queries, rows, k, out, counts_out)
    scratch = _scratch(queries, rows, 1, columns if max_keys is None else max_keys, logits_dtype, budget)
    if page_table is not None and sequences is None and len(scratch) < rows:
        sequences = sequence_of_rows(rows, page_table)
    if max_keys is not None:  # a compressed row does not show where the keys end
        ends = ends.clamp(max=columns)

    for part in _parts(rows, len(scratch)):
        scores = logits(
            _rows_of(q, part),
            keys,
            weights[part],
            starts[part],
            ends[part],
            clean=False,
            max_keys=max_keys,
            out=scratch[: part.stop - part.start],
            backend=backend,
        )
        topk(
            scores,
            k,
            starts=starts[part],
            ends=ends[part],
            compressed=max_keys is not None,
            relative=relative,
            page_table=page_table,
            page_size=page_size,
            sequences=None if sequences is None else sequences[part],
            out=out[part],
            counts_out=None if counts_out is None else counts_out[part],
        )
    return out


def paged_select(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    k: int,
    *,
    budget: int = _DEFAULT_BUDGET,
    max_keys: int | None = None,
    logits_dtype: torch.dtype = torch.float32,
    slots: bool = False,
    indices: Tensor | None = None,
    schedule: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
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
    if weights.ndim == 2:
        _expect_rows(batch * next_n, weights=weights)
        weights = weights.view(batch, next_n, weights.shape[1])
    _expect_rows(batch, q=q, weights=weights, indices=indices)
    out = _checked_results(queries, batch * next_n, k, out, counts_out)
    capacity = page_table.shape[1] * page_size
    scratch = _scratch(
        queries, batch, next_n, capacity if max_keys is None else max_keys, logits_dtype, budget
    )
    if schedule is not None and len(scratch) < batch * next_n:
        raise ValueError(f"schedule needs a budget that holds the logits of the whole batch, got {budget}")
    ends = _key_counts(kv_lens, next_n)

    for part in _parts(batch, len(scratch) // max(next_n, 1)):
        rows = slice(part.start * next_n, part.stop * next_n)
        scores = paged_logits(
            _rows_of(q, part),
            cache,
            weights[part],
            page_table[part],
            kv_lens[part],
            clean=False,
            indices=None if indices is None else indices[part],
            schedule=schedule,
            out=scratch[: rows.stop - rows.start],
            backend=backend,
        )
        topk(
            scores[:, :capacity],
            k,
            ends=ends[rows],
            page_table=page_table[part] if slots else None,
            page_size=page_size if slots else None,
            out=out[rows],
            counts_out=None if counts_out is None else counts_out[rows],
        )
    return out


def _values_of(name: str, argument: Queries, axes: int) -> Tensor:
    values, _ = unpack_pair(name, argument)
    if values.ndim != axes:
        raise ValueError(f"{name} must have {axes} axes, got shape {list(values.shape)}")
    return values


def _key_counts(kv_lens: Tensor, next_n: int) -> Tensor:
    """For each row of logits."""
    if kv_lens.ndim == 1 and next_n != 1:
        kv_lens = kv_lens[:, None] + torch.arange(1 - next_n, 1, dtype=torch.int32, device=kv_lens.device)
    return kv_lens.flatten()


def _expect_rows(rows: int, **arguments: Queries | None) -> None:
    """Slicing would hide a wrong number of rows from the operations' own checks."""
    for name, argument in arguments.items():
        for tensor in argument if isinstance(argument, tuple | list) else [argument]:
            if tensor is not None and require_tensor(name, tensor).shape[:1] != (rows,):
                raise ValueError(f"{name} must have a first axis of {rows}, got shape {list(tensor.shape)}")


def _checked_results(
    like: Tensor, rows: int, k: int, out: Tensor | None, counts_out: Tensor | None
) -> Tensor:
    expect("counts_out", counts_out, INDEX, (rows,))
    expect_device(like.device, out=out, counts_out=counts_out)
    return result_for(like, rows, k, out)


def _scratch(
    like: Tensor, groups: int, group_rows: int, columns: int, dtype: torch.dtype, budget: int
) -> Tensor:
    """Room for the logits of as many groups of rows as make the fewest parts, all of about one size."""
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"logits_dtype must be float32 or bfloat16, got {dtype}")
    for name, value in (("max_keys", columns), ("budget", budget)):
        if not isinstance(value, int | torch.SymInt) or value < 0:
            raise ValueError(f"{name} must be an integer of at least 0, got {value!r}")
    pitch = _ceil_div(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    group_bytes = group_rows * pitch * dtype.itemsize
    if groups * group_bytes > budget:
        if group_bytes > budget:
            raise ValueError(f"budget must be at least {group_bytes} bytes for this call, got {budget}")
        groups = _ceil_div(groups, _ceil_div(groups, budget // group_bytes))
    return like.new_empty((groups * group_rows, pitch), dtype=dtype)[:, :columns]


def _parts(count: int, size: int) -> Iterator[slice]:
    if size in (0, count):  # without a loop, a traced graph serves every count that fits
        yield slice(0, count)
    else:
        yield from (slice(first, min(first + size, count)) for first in range(0, count, size))


def _rows_of(q: Queries, part: slice) -> Queries:
    return q[part] if isinstance(q, Tensor) else (q[0][part], None if q[1] is None else q[1][part])


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
