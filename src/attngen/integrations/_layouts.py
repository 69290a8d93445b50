"""Turns a mask's spans into attention calls. That is done once, and every layer then runs the result.

Each layout is a guess that is compared with the spans, so a wrong guess costs time and never accuracy.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._attention import attention, paged_attention
from attngen.integrations._spans import Spans

_PAGE_MULTIPLE = 128  # of the page sizes that load fastest


class Reach(NamedTuple):
    """How far a query sees to each side of its own position. None is all the way."""

    left: int | None = None
    right: int | None = None

    def is_full(self) -> bool:
        return self.left is None and self.right is None

    def options(self) -> dict[str, Any]:
        is_window = self.left is not None or self.right not in (None, 0)
        return {"causal": self.right == 0, "window": (self.left, self.right) if is_window else None}

    def clip(self, own: Tensor, first: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        return (
            first if self.left is None else first.maximum(own - self.left),
            stop if self.right is None else stop.minimum(own + self.right + 1),
        )


class Band(NamedTuple):
    """One sequence in each row of the batch, with padding on either side of it."""

    reach: Reach
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    q_lens: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        lengths = _on(q.device, kv_starts=self.kv_starts, kv_lens=self.kv_lens, q_lens=self.q_lens)
        return _only(attention(q, k, v, **self.reach.options(), **lengths, **options))


class Ragged(NamedTuple):
    """Sequences laid end to end through the whole batch."""

    reach: Reach
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        offsets = _on(q.device, cu_seqlens_q=self.cu_seqlens_q.int(), cu_seqlens_k=self.cu_seqlens_k.int())
        out = q.new_zeros(*q.shape[:3], v.shape[3]).flatten(0, 1)  # rows past the last offset stay 0
        attention(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            out=out,
            **self.reach.options(),
            **offsets,
            **options,
        )
        return out.view(*q.shape[:3], -1)


class Runs(NamedTuple):
    """Runs of consecutive queries, each with a range of keys. A row of the batch serves as one page."""

    reach: Reach
    offsets: Tensor
    longest: int
    rows: Tensor
    kv_starts: Tensor
    kv_lens: Tensor

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        indices = _on(
            q.device,
            page_table=self.rows,
            kv_lens=self.kv_lens,
            kv_starts=self.kv_starts,
            cu_seqlens_q=self.offsets,
        )
        options = {**self.reach.options(), **indices, **options}
        return _only(paged_attention(q, k, v, max_seqlen_q=self.longest, **options))


class Patchwork(NamedTuple):
    """Runs along the diagonal, and then blocks for the queries that those get wrong."""

    diagonal: Runs
    block_queries: Tensor
    blocks: Runs | None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        if spare := -k.shape[1] % _PAGE_MULTIPLE:
            k, v = (pad(x, (0, 0, 0, 0, 0, spare)) for x in (k, v))
        tokens = q.flatten(0, 1)
        out = self.diagonal.attend(tokens, k, v, options)
        if self.blocks is not None:
            chosen = self.block_queries.to(q.device)
            out.index_copy_(0, chosen, self.blocks.attend(tokens.index_select(0, chosen), k, v, options))
        return out.view(*q.shape[:3], -1)


class Reordered(NamedTuple):
    """A layout over a copy of the keys from which padding in mid-sequence is gone."""

    order: Tensor
    inner: Band | Patchwork

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        order = self.order.to(q.device)[:, :, None, None]
        k, v = (x.gather(1, order.expand_as(x)) for x in (k, v))
        return self.inner.attend(q, k, v, options)


Layout = Band | Ragged | Patchwork | Reordered


def choose(spans: Spans, reach: Reach) -> Layout:
    """The cheapest layout that gives every query its span. `reach` is a guess at the mask."""
    band, right, _ = _fit_band(spans, reach)
    if can_wait(right):
        if right.all():
            return band
        if spans.gapless().all():
            return _fit_patchwork(spans, reach)
        return _fit_reordered(spans, reach)
    return _checked_band(spans, reach)


def can_wait(tensor: Tensor) -> bool:
    """Whether the tensor's values may be read, which they may not while a graph is being made."""
    return not (
        torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _fit_band(spans: Spans, reach: Reach) -> tuple[Band, Tensor, Tensor]:
    """The band, the queries that it gets right, and those that it takes for padding on the right."""
    queries = spans.own.shape[1]
    stop = spans.stop.amax(1, keepdim=True)
    first = torch.where(spans.total > 0, spans.first, stop).amin(1, keepdim=True)
    real = (stop - spans.own[:, :1]).clamp(queries if reach.is_full() else 0, queries)
    numbers = torch.arange(queries, device=stop.device)
    padding = numbers >= real
    row_first, row_stop = reach.clip(stop - real + numbers, first, stop)
    band = Band(reach, _int32(first), _int32(stop - first), None if reach.is_full() else _int32(real))
    return band, spans.equal(row_first, row_stop * ~padding), padding


def _checked_band(spans: Spans, reach: Reach) -> Band:
    band, right, padding = _fit_band(spans, reach)
    return band._replace(kv_lens=_lengths_if((right | padding).all(), band.kv_lens))


def _fit_reordered(spans: Spans, reach: Reach) -> Reordered:
    spans, order = spans.without_unseen_keys()
    if not spans.gapless().all():
        row, query = spans.gapless().logical_not().nonzero()[0].tolist()
        raise ValueError(
            f"attngen cannot express this attention_mask: query {query} of row {row} skips keys that other "
            "queries see. Each query must see one range of keys, apart from padding."
        )
    band, right, _ = _fit_band(spans, reach)
    return Reordered(order, band if right.all() else _fit_patchwork(spans, reach))


def _fit_patchwork(spans: Spans, reach: Reach) -> Patchwork:
    batch, queries = spans.own.shape
    rows = torch.arange(batch, device=spans.own.device).repeat_interleave(queries)
    first, stop, own = spans.first.flatten(), spans.stop.flatten(), spans.own.flatten()

    # Along a run, each query sees itself and the one before. Those that don't see themselves get no key.
    on_diagonal = (first <= own) & (own < stop)
    broken = on_diagonal & ((first == own) | _differs(own, by=1))
    offsets = _offsets(broken | _differs(rows) | _differs(on_diagonal.int()))
    heads, tails = offsets[:-1], offsets[1:] - 1
    run_first, run_stop = first[heads] * on_diagonal[heads], (own[tails] + 1) * on_diagonal[heads]
    diagonal = _runs(reach, offsets, rows[heads], run_first, run_stop)

    given = reach.clip(own, *(x.repeat_interleave(offsets.diff()) for x in (run_first, run_stop)))
    wrong = spans.equal(*(x.view(batch, queries) for x in given)).logical_not().flatten().nonzero()[:, 0]
    if not len(wrong):
        return Patchwork(diagonal, wrong, None)
    rows, first, stop = rows[wrong], first[wrong], stop[wrong]
    offsets = _offsets(_differs(rows) | _differs(first) | _differs(stop))
    heads = offsets[:-1]
    return Patchwork(diagonal, wrong, _runs(Reach(), offsets, rows[heads], first[heads], stop[heads]))


def _runs(reach: Reach, offsets: Tensor, rows: Tensor, first: Tensor, stop: Tensor) -> Runs:
    longest = int(offsets.diff().max())
    return Runs(reach, _int32(offsets), longest, _int32(rows)[:, None], _int32(first), _int32(stop - first))


def _differs(values: Tensor, by: int = 0) -> Tensor:
    """Where a value is not the one before plus `by`, and at the first."""
    return pad(values.diff() != by, (1, 0), value=True)


def _offsets(starts: Tensor) -> Tensor:
    return pad(starts.nonzero()[:, 0], (0, 1), value=len(starts))


def _int32(values: Tensor) -> Tensor:
    return values.flatten().to(torch.int32)


def _on(device: torch.device, **tensors: Tensor | None) -> dict[str, Any]:
    """A model's layers may lie on several devices."""
    return {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}


def _only(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    assert isinstance(result, Tensor)
    return result


@torch.library.custom_op("attngen::_lengths_if", mutates_args=())
def _lengths_if(is_band: Tensor, lengths: Tensor) -> Tensor:
    """Passes the lengths on, so that no compiler can drop the check."""
    message = (
        "Inside torch.compile or a CUDA graph, attngen takes only masks with one sequence in each row and "
        "padding at its ends. Run this call, which has packed sequences or another mask, outside the graph."
    )
    if not can_wait(is_band):
        torch._assert_async(is_band, message)
    elif not is_band:
        raise ValueError(message)
    return lengths.clone()


_lengths_if.register_fake(lambda is_band, lengths: torch.empty_like(lengths))
