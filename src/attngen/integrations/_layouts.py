"""Turns a mask into the options of one attention call. That is done once, and every layer runs the result.

A layout without a packed mask is a guess that is compared with the spans, so a wrong guess costs no accuracy.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen import Mask, attention
from attngen._core.checks import LARGEST_INT
from attngen._families.attention.mask import in_bits
from attngen.integrations._spans import Spans

_MIXED = 2  # a block of a mask whose bits must be read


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


class Batched(NamedTuple):
    """One sequence in each row. Keys past `kv_lens`, such as a static cache's spare slots, are never read."""

    reach: Reach
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    chunk_size: int | None = None
    mask: Mask | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        more = _on(q.device, kv_starts=self.kv_starts, kv_lens=self.kv_lens)
        if self.mask is not None:
            more["mask"] = self.mask._replace(**_on(q.device, blocks=self.mask.blocks, bits=self.mask.bits))
        out = attention(q, k, v, chunk_size=self.chunk_size, **self.reach.options(), **more, **options)
        assert isinstance(out, Tensor)
        return out


class Ragged(NamedTuple):
    """Sequences laid end to end through the whole batch."""

    reach: Reach
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    longest: int | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        offsets = _on(
            q.device, cu_seqlens_q=_int32(self.cu_seqlens_q), cu_seqlens_k=_int32(self.cu_seqlens_k)
        )
        out = attention(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            max_seqlen_q=self.longest,
            **self.reach.options(),
            **offsets,
            **options,
        )
        assert isinstance(out, Tensor)
        return out.view(*q.shape[:3], -1)


Layout = Batched | Ragged


def can_wait(tensor: Tensor) -> bool:
    """Whether the tensor's values may be read, which they may not while a graph is being made."""
    return not (
        torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def fit(spans: Spans, reach: Reach) -> Layout | None:
    """A layout that gives every query its span with no packed mask. `reach` is a guess at the mask."""
    if not can_wait(spans.own):
        return None
    layout = _fit_batched(spans, reach) or _fit_ragged(spans, reach)
    if layout is None and reach.left is not None and reach.right == 0:
        # Transformers announces chunks and windows alike.
        return _fit_batched(spans, Reach(right=0), chunk_size=reach.left + 1)
    return layout


def packed(spans: Spans, parts: Iterable[Tensor]) -> Batched:
    """Serves any mask, given as the pieces of a bool tensor [batch, heads, queries, keys]."""
    masks = [in_bits(part) for part in parts]
    blocks, bits = torch.cat([m.blocks for m in masks], 2), torch.cat([_bits(m.bits) for m in masks], 2)
    return Batched(Reach(), kv_lens=spans.stop.amax(1).int(), mask=Mask(blocks, masks[0].block_size, bits))


def causal(spans: Spans, real: Tensor | None) -> Batched:
    """A causal mask over the `real` keys [batch, keys], which takes one row of bits for all queries."""
    lengths = (spans.own[:, -1] + 1).clamp(0, spans.keys).int()
    mask = None if real is None else in_bits(real[:, None, None])
    return Batched(Reach(right=0), kv_lens=lengths, mask=mask)


def split(layout: Layout, spans: Spans, reach: Reach, starts: Tensor) -> tuple[Layout, Spans]:
    """Keeps each query to its own sequence. `starts` marks the queries that begin a further one."""
    if can_wait(starts) and not starts[:, 1:].any():
        return layout, spans
    spans = spans.split_at(starts)
    if isinstance(layout, Ragged) or layout.mask is None:
        return fit(spans, reach) or packed(spans, spans.dense()), spans
    apart = packed(spans, spans.dense())
    assert apart.mask is not None
    return apart._replace(mask=_both(apart.mask, layout.mask)), spans


def last(layout: Layout, spans: Spans, queries: int) -> tuple[Batched, Spans]:
    """For the last queries of each row alone. Masks count from the last query, so most stay as they are."""
    spans = spans.last(queries)
    if isinstance(layout, Ragged):
        return packed(spans, spans.dense()), spans
    if (mask := layout.mask) is None or _bits(mask.bits).shape[2] == 1:
        return layout, spans
    blocks = mask.blocks[:, :, : -(-queries // mask.block_size[0])]
    bits = _bits(mask.bits)[:, :, -queries:].contiguous()
    return layout._replace(mask=mask._replace(blocks=blocks.new_full(blocks.shape, _MIXED), bits=bits)), spans


def unshifted(layout: Layout, spans: Spans) -> Batched:
    """The same, with queries and keys counted from the start of their row, as a model's bias counts them."""
    if isinstance(layout, Batched):
        starts = layout.kv_starts
        if starts is None or (can_wait(starts) and not starts.any()):
            return layout
    return packed(spans, spans.dense())


def _fit_batched(spans: Spans, reach: Reach, chunk_size: int | None = None) -> Batched | None:
    stop = spans.stop.amax(1, keepdim=True)
    first = torch.where(spans.total > 0, spans.first, stop).amin(1, keepdim=True)
    own = stop + torch.arange(-spans.own.shape[1], 0, device=stop.device)
    begin = first if chunk_size is None else first.maximum(own - (own - first) % chunk_size)
    if not spans.match(*reach.clip(own, begin, stop)):
        return None
    return Batched(reach, first.flatten().int(), (stop - first).flatten().int(), chunk_size)


def _fit_ragged(spans: Spans, reach: Reach) -> Ragged | None:
    batch, queries = spans.own.shape
    if queries != spans.keys:
        return None
    spans = spans._replace(own=torch.arange(queries, device=spans.own.device).expand(batch, -1))
    starts = (spans.first == spans.own) | (spans.own == 0)
    if not spans.match(*reach.clip(spans.own, *spans.sequences(starts))):
        return None
    offsets = pad(starts.flatten().nonzero()[:, 0], (0, 1), value=batch * queries).int()
    return Ragged(reach, offsets, offsets, int(offsets.diff().max()))


def _both(mask: Mask, other: Mask) -> Mask:
    """What both let through. `other` may have one row for all queries."""
    blocks = mask.blocks.maximum(other.blocks) * (mask.blocks.minimum(other.blocks) > 0)
    return Mask(blocks, mask.block_size, _bits(mask.bits) & _bits(other.bits))


def _bits(bits: Tensor | None) -> Tensor:
    assert bits is not None  # as in_bits made them
    return bits


def _int32(offsets: Tensor) -> Tensor:
    """Junk must stay junk, and not wrap around to a valid offset."""
    return offsets if offsets.dtype == torch.int32 else offsets.long().clamp(-LARGEST_INT, LARGEST_INT).int()


def _on(device: torch.device, **tensors: Tensor | None) -> dict[str, Any]:
    """A model's layers may lie on several devices."""
    return {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}
