"""Fills and copies between batch buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.operation import Operator
from attngen._families.cache.reference import buffers as reference
from attngen._families.cache.reference.buffer_checks import (
    Value,
    element,
    expect_dtype_of,
    expect_int,
    fragment_list,
)
from attngen_families.cache.buffers import CopyBatch, Fill, GatherBatch, MergeLogits, TileBeams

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
    expect_dtype_of("buffer", buffer, "out", out)
    size = buffer.element_size()
    _GATHER.run(
        {"buffer": buffer, "slots": slots, "out": out, "element_bytes": size, "zeroes_skipped": is_new}
    )
    return out


def copy_batch(
    source: Tensor, target: Tensor, source_offsets: Tensor, target_offsets: Tensor, sizes: Tensor
) -> None:
    """Copies `sizes[i]` elements from `source_offsets[i]` in `source` to `target_offsets[i]` in `target`.

    Both tensors are contiguous and are read as flat. They may be one tensor, but no range that is written may
    meet another range. Offsets and sizes are `[count]`, and count elements.
    """
    expect_dtype_of("source", source, "target", target)
    ranges = {"source_offsets": source_offsets, "target_offsets": target_offsets, "sizes": sizes}
    _COPY.run({"source": source, "target": target, "element_bytes": source.element_size(), **ranges})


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
    expect_dtype_of("rows", rows, "out", out)
    _TILE.run({"rows": rows, "out": out, "beams": beams, "element_bytes": rows.element_size()})
    return out


def scatter_beams(rows: Tensor, beams: int, *, out: Tensor) -> Tensor:
    """Like `tile_beams`, but writes only each request's first beam, `out[b * beams]`."""
    expect_dtype_of("rows", rows, "out", out)
    size = rows.element_size()
    _TILE.run({"rows": rows, "out": out, "beams": beams, "element_bytes": size, "first_beam_only": True})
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
    given = {"out": out, "fragments": fragment_list(fragments, out), "element_bytes": out.element_size()}
    _MERGE.run(given | {"first_slot": first_slot, "first_step": first_step})
    return out


def _fill(buffer: Tensor, slots: Tensor | None, name: str, values: Value) -> None:
    size = require_tensor("buffer", buffer).element_size()
    if isinstance(values, Tensor):
        expect_dtype_of("buffer", buffer, name, values)
        _FILL.run({"buffer": buffer, "slots": slots, "values": values, "element_bytes": size})
    else:
        words = _words(name, values, buffer.dtype)
        _FILL.run({"buffer": buffer, "slots": slots, "value": words, "element_bytes": size})


def _words(name: str, value: complex, dtype: torch.dtype) -> list[int]:
    one = element(name, value, dtype).view(1).view(torch.uint8)
    return one.repeat(_VALUE_BYTES // dtype.itemsize).view(torch.int32).tolist()


# What torch.compiler.assume_constant_result does, without the second that it takes to import the compiler.
_words._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _fill_on_cpu(
    buffer: Tensor, slots: Tensor | None = None, values: Tensor | None = None, **others: Any
) -> None:
    if values is None:
        values = torch.tensor(others["value"], dtype=torch.int32, device="cpu").view(buffer.dtype)[0]
    if slots is None:
        reference.fill(buffer, values)
    else:
        reference.fill_batch(buffer, slots, values)


def _gather_on_cpu(element_bytes: int, zeroes_skipped: bool, **given: Any) -> None:
    if zeroes_skipped:
        reference.fill(given["out"], 0)
    reference.gather_batch(**given)


def _tile_on_cpu(element_bytes: int, first_beam_only: bool = False, **given: Any) -> None:
    (reference.scatter_beams if first_beam_only else reference.tile_beams)(**given)


_FILL = Operator(Fill, on_cpu=_fill_on_cpu)
_GATHER = Operator(GatherBatch, on_cpu=_gather_on_cpu)
_COPY = Operator(CopyBatch, on_cpu=lambda element_bytes, **given: reference.copy_batch(**given))
_TILE = Operator(TileBeams, on_cpu=_tile_on_cpu)
_MERGE = Operator(MergeLogits, on_cpu=lambda element_bytes, **given: reference.merge_logits(**given))
