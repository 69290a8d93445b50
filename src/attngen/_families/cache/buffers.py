"""Fills and copies between batch buffers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.old_operation import Operation
from attngen._families.cache.reference import buffers as reference
from attngen._families.cache.reference.buffer_checks import (
    Value,
    element,
    expect_dtype_of,
    expect_int,
    fragment_list,
)

_VALUE_BYTES = 16


def fill(buffer: Tensor, value: Value) -> None:
    """Sets every element of `buffer` to `value`: a number, or a tensor of its dtype that has no axes."""
    _fill(buffer, None, "value", value)


def fill_batch(buffer: Tensor, slots: Tensor, values: Value) -> None:
    """Sets every element of `buffer[slots[i]]` to `values[i]`.

    Args:
        buffer: `[slots, ...]`.
        slots: `[count]`, distinct if each has a value of its own. Negative ones are skipped.
        values: `[count]` of the buffer's dtype, or one value for all, as `fill` takes it.
    """
    _fill(buffer, require_tensor("slots", slots), "values", values)


def gather_batch(buffer: Tensor, slots: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Copies `buffer[slots[i]]` to `out[i]`, and returns `out`.

    Args:
        buffer: `[slots, ...]`.
        slots: `[count]`. A negative one leaves its row of `out` as it was, or zero if `out` is new.
        out: `[count, ...]`, apart from the buffer. By default a new tensor.
    """
    buffer, slots = require_tensor("buffer", buffer), require_tensor("slots", slots)
    is_new = out is None
    if out is None:
        out = buffer.new_empty((slots.numel(), *buffer.shape[1:]))
    expect_dtype_of("buffer", buffer, out=out)
    _GATHER.run(_Gather(buffer, slots, out, buffer.element_size(), is_new))
    return out


def copy_batch(
    source: Tensor, target: Tensor, source_offsets: Tensor, target_offsets: Tensor, sizes: Tensor
) -> None:
    """Copies `sizes[i]` elements from `source_offsets[i]` in `source` to `target_offsets[i]` in `target`.

    Both tensors are contiguous and are read as flat. They may be one tensor, but no range that is written may
    meet another range. Offsets and sizes are `[count]`, and count elements.
    """
    expect_dtype_of("source", source, target=target)
    _COPY.run(_Copy(source, target, source_offsets, target_offsets, sizes, source.element_size()))


def tile_beams(rows: Tensor, beams: int, *, out: Tensor | None = None) -> Tensor:
    """Copies `rows[b]` to `out[b * beams + w]` for every beam w, and returns `out`.

    Args:
        rows: `[batch, ...]`.
        beams: How many rows of `out` belong to each request.
        out: `[batch * beams, ...]`, apart from `rows`. By default a new tensor. Its rows may be longer if
            both tensors' are contiguous: each is then written from its start.
    """
    rows = require_tensor("rows", rows)
    if out is None:
        out = reference.new_tiled(rows, beams)
    expect_dtype_of("rows", rows, out=out)
    _TILE.run(_Tile(rows, out, beams, False, rows.element_size()))
    return out


def scatter_beams(rows: Tensor, beams: int, *, out: Tensor) -> Tensor:
    """Like `tile_beams`, but writes only each request's first beam, `out[b * beams]`."""
    expect_dtype_of("rows", rows, out=out)
    _TILE.run(_Tile(rows, out, beams, True, rows.element_size()))
    return out


def merge_logits(
    fragments: Sequence[Tensor], *, out: Tensor, first_slot: int = 0, first_step: int = 0
) -> Tensor:
    """Copies the logits of several steps to `out[first_slot + m, w, first_step + f]`, and returns `out`.

    Args:
        fragments: For each step f, `[batch, beams, vocab]`. There may be any number.
        out: `[slots, beams, steps, vocab]`.
        first_slot: The slot of the fragments' first request.
        first_step: The step of the first fragment.
    """
    expect_int("first_slot", first_slot)
    expect_int("first_step", first_step)
    _MERGE.run(_Merge(out, fragment_list(fragments, out), first_slot, first_step, out.element_size()))
    return out


def _fill(buffer: Tensor, slots: Tensor | None, name: str, values: Value) -> None:
    size = require_tensor("buffer", buffer).element_size()
    if isinstance(values, Tensor):
        expect_dtype_of("buffer", buffer, **{name: values})
        _FILL.run(_Fill(buffer, slots, values, size))
    else:
        _FILL.run(_Fill(buffer, slots, None, size, *_words(name, values, buffer.dtype)))


def _words(name: str, value: complex, dtype: torch.dtype) -> list[int]:
    one = element(name, value, dtype).view(1).view(torch.uint8)
    return one.repeat(_VALUE_BYTES // dtype.itemsize).view(torch.int32).tolist()


# What torch.compiler.assume_constant_result does, without the second that it takes to import the compiler.
_words._dynamo_marked_constant = True  # type: ignore[attr-defined]


# Fields are in the order of templates/binding/buffers.cpp.
class _Fill(NamedTuple):
    buffer: Tensor
    slots: Tensor | None
    values: Tensor | None
    element_bytes: int
    word0: int = 0  # without values: 16 bytes of elements, as int32 words
    word1: int = 0
    word2: int = 0
    word3: int = 0


class _Gather(NamedTuple):
    buffer: Tensor
    slots: Tensor
    out: Tensor
    element_bytes: int
    zeroes_skipped: bool


class _Copy(NamedTuple):
    source: Tensor
    target: Tensor
    source_offsets: Tensor
    target_offsets: Tensor
    sizes: Tensor
    element_bytes: int


class _Tile(NamedTuple):
    rows: Tensor
    out: Tensor
    beams: int
    first_beam_only: bool
    element_bytes: int


class _Merge(NamedTuple):
    out: Tensor
    fragments: list[Tensor]
    first_slot: int
    first_step: int
    element_bytes: int


def _fill_on_cpu(arguments: _Fill) -> None:
    buffer, slots, values, _, *words = arguments
    if values is None:
        values = torch.tensor(words, dtype=torch.int32, device="cpu").view(buffer.dtype)[0]
    if slots is None:
        reference.fill(buffer, values)
    else:
        reference.fill_batch(buffer, slots, values)


def _gather_on_cpu(arguments: _Gather) -> None:
    if arguments.zeroes_skipped:
        reference.fill(arguments.out, 0)
    reference.gather_batch(arguments.buffer, arguments.slots, out=arguments.out)


def _tile_on_cpu(arguments: _Tile) -> None:
    tile = reference.scatter_beams if arguments.first_beam_only else reference.tile_beams
    tile(arguments.rows, arguments.beams, out=arguments.out)


_FILL = Operation(
    "fill",
    _Fill,
    writes=("buffer",),
    on_cpu=_fill_on_cpu,
)
_GATHER = Operation(
    "gather_batch",
    _Gather,
    writes=("out",),
    on_cpu=_gather_on_cpu,
)
_COPY = Operation(
    "copy_batch",
    _Copy,
    writes=("target",),
    on_cpu=lambda given: reference.copy_batch(*given[:-1]),
)
_TILE = Operation("tile_beams", _Tile, writes=("out",), on_cpu=_tile_on_cpu)
_MERGE = Operation(
    "merge_logits",
    _Merge,
    writes=("out",),
    on_cpu=lambda given: reference.merge_logits(
        given.fragments, out=given.out, first_slot=given.first_slot, first_step=given.first_step
    ),
)
