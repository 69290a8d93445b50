"""`attngen.buffers` in plain PyTorch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._core.checks import expect, require_tensor
from attngen._core.declared import checked
from attngen._core.overlap import require_apart
from attngen._families.cache.reference.buffer_checks import (
    Value,
    check_ranges,
    check_slots,
    element,
    expect_batch,
    expect_dtype_of,
    expect_int,
    fragment_list,
)
from attngen_families.cache.buffers import CopyBatch, Fill, GatherBatch, MergeLogits, TileBeams

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


def fill(buffer: Tensor, value: Value) -> None:
    each = _values("value", value, buffer, None)
    _bits(buffer).copy_(each)


def fill_batch(buffer: Tensor, slots: Tensor, values: Value) -> None:
    each = _values("values", values, buffer, require_tensor("slots", slots))
    check_slots(slots, buffer, distinct=each.ndim > 0)
    used = (slots >= 0) & (buffer.numel() > 0)
    _bits(buffer)[slots[used]] = each.expand(len(slots))[used].view(-1, *[1] * (buffer.ndim - 1))


def gather_batch(buffer: Tensor, slots: Tensor, *, out: Tensor | None = None) -> Tensor:
    shape = (require_tensor("slots", slots).numel(), *require_tensor("buffer", buffer).shape[1:])
    out = buffer.new_zeros(shape) if out is None else out
    checked(GatherBatch, locals())
    check_slots(slots, buffer, distinct=False)
    expect("out", out, (out.dtype,), shape)
    require_apart("out", out, buffer=buffer, slots=slots)
    used = (slots >= 0) & (buffer.numel() > 0)
    _bits(out)[used] = _bits(buffer)[slots[used]]
    return out


def copy_batch(
    source: Tensor, target: Tensor, source_offsets: Tensor, target_offsets: Tensor, sizes: Tensor
) -> None:
    expect_dtype_of("source", source, "target", target)
    checked(CopyBatch, locals())
    check_ranges(source, target, source_offsets, target_offsets, sizes)
    flat_source, flat_target = _bits(source).view(-1), _bits(target).view(-1)
    for start, to, size in zip(source_offsets.tolist(), target_offsets.tolist(), sizes.tolist(), strict=True):
        flat_target[to : to + size] = flat_source[start : start + size]


def tile_beams(rows: Tensor, beams: int, *, out: Tensor | None = None) -> Tensor:
    out = new_tiled(rows, beams) if out is None else out
    source, target = _by_beam(rows, beams, out)
    require_apart("out", target, rows=rows)
    target.copy_(source)
    return out


def scatter_beams(rows: Tensor, beams: int, *, out: Tensor) -> Tensor:
    source, target = _by_beam(rows, beams, out)
    require_apart("out", target[:, :1], rows=rows)
    target[:, :1].copy_(source)
    return out


def merge_logits(
    fragments: Sequence[Tensor], *, out: Tensor, first_slot: int = 0, first_step: int = 0
) -> Tensor:
    fragments = fragment_list(fragments, out)
    checked(MergeLogits, locals())
    slots, beams, steps, vocab = out.shape
    batch = len(fragments[0]) if fragments and fragments[0].ndim else 0
    for fragment in fragments:
        expect("each of fragments", fragment, (out.dtype,), (batch, beams, vocab))
    for name, first, count, end in (
        ("first_step", first_step, len(fragments), steps),
        ("first_slot", first_slot, batch, slots),
    ):
        expect_int(name, first)
        if not 0 <= first <= end - count:
            raise ValueError(f"{name} must leave room for {count} of the {end} in out, got {first}")
    written = out[first_slot : first_slot + batch, :, first_step : first_step + len(fragments)]
    for fragment in fragments:
        require_apart("out", written, **{"each of fragments": fragment})
    for step, fragment in enumerate(fragments, first_step):
        _bits(out)[first_slot : first_slot + batch, :, step] = _bits(fragment)
    return out


def new_tiled(rows: Tensor, beams: int) -> Tensor:
    """The operation refuses `beams` under 1."""
    expect_batch("rows", rows)
    expect_int("beams", beams)
    return rows.new_empty((len(rows) * max(beams, 0), *rows.shape[1:]))


def _bits(tensor: Tensor) -> Tensor:
    """In a dtype that PyTorch can index, and copies exactly."""
    return tensor.detach().view(_BITS[tensor.element_size()])


def _values(name: str, values: Value, buffer: Tensor, slots: Tensor | None) -> Tensor:
    if not isinstance(values, Tensor):
        values = element(name, values, require_tensor("buffer", buffer).dtype).to(buffer.device)
    checked(Fill, locals())
    require_apart("buffer", buffer, slots=slots, **{name: values})
    return _bits(values)


def _by_beam(rows: Tensor, beams: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """The rows as `[batch, 1, ...]`, and the part of `out` that they go to as `[batch, beams, ...]`."""
    expect_dtype_of("rows", rows, "out", out)
    checked(TileBeams, locals())
    expect_batch("rows", rows)
    expect_batch("out", out)
    if len(out) != len(rows) * beams:
        raise ValueError(f"out must have {beams} rows for each of {len(rows)}, got shape {list(out.shape)}")
    source, target = _bits(rows), _bits(out)
    if out.shape[1:] != rows.shape[1:]:
        size, room = math.prod(rows.shape[1:]), math.prod(out.shape[1:])
        if room < size:
            raise ValueError(f"out must have rows of at least {size} elements, got shape {list(out.shape)}")
        if not (rows[:1].is_contiguous() and out[:1].is_contiguous()):
            raise ValueError("rows and out must have contiguous rows if their shapes differ")
        source, target = source.view(len(rows), size), target.view(len(out), room)[:, :size]
    return source[:, None], torch.unflatten(target, 0, (len(rows), beams))
