"""Filling and copying batch buffers.

Bytes are copied as they are, from and to any view, and sizes may exceed 2^31. For a dtype that attngen_dtype
lacks, give the tensors any one dtype and set `element_bytes`. A negative slot is skipped. A slot past the
buffer, or a range outside its tensor, is reported and not written. Slots or ranges that meet are reported in
calls of up to 256.
"""

from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import INDEX, like
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import Count, Flag, In, Int, Out, Tensor

# One kernel serves every dtype.
FAMILY = Family(
    name="buffers",
    template="cache/buffers/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256, blocks_per_sm=4),),
)

# Where tensors lie depends on it, so their overlaps are checked by hand.
_ELEMENT_BYTES = Int("1, 2, 4, 8 or 16; 0 for that of the dtype")


class Fill(Operation, name="fill"):
    """Sets every element of buffer, or with slots those of each buffer[slots[i]]."""

    buffer: Annotated[Tensor, Out(may_overlap=("slots", "values"))]
    slots: Annotated[Tensor | None, In("count", INDEX, "distinct, if each has a value of its own")] = None
    values: Annotated[
        Tensor | None, In(("...", ""), like("buffer"), label={"slots": "values", "": "value"})
    ] = None
    value: Annotated[
        list[int] | None, Int("without values: one element, in the first bytes", c_type="uint8_t", length=16)
    ] = None
    element_bytes: Annotated[int, _ELEMENT_BYTES] = 0

    groups = {"...": {"slots": "count", "": ""}}
    has_64_bit_sizes = True


class GatherBatch(Operation, name="gather_batch"):
    """out[i] = buffer[slots[i]]. A slot past the buffer sets every bit of its row, which is NaN or -1."""

    buffer: Annotated[Tensor, In(doc="[slots, ...]")]
    slots: Annotated[Tensor, In("count", INDEX)]
    out: Annotated[Tensor, Out((), like("buffer"), "[count, ...]", may_overlap=("buffer", "slots"))]
    element_bytes: Annotated[int, _ELEMENT_BYTES] = 0
    zeroes_skipped: Annotated[
        bool, Flag("the row of a negative slot becomes zero, rather than stay as it is", c_type="int64_t")
    ] = False

    has_64_bit_sizes = True


class CopyBatch(Operation, name="copy_batch"):
    """target[target_offsets[i] + j] = source[source_offsets[i] + j] for j < sizes[i], counting elements.

    Source and target are contiguous, and of any shape. No range that is written meets another range.
    """

    source: Annotated[Tensor, In()]
    target: Annotated[
        Tensor, Out((), like("source"), may_overlap=("source", "source_offsets", "target_offsets", "sizes"))
    ]
    source_offsets: Annotated[Tensor, In("count", INDEX)]
    target_offsets: Annotated[Tensor, In("count", INDEX)]
    sizes: Annotated[Tensor, In("count", INDEX)]
    element_bytes: Annotated[int, _ELEMENT_BYTES] = 0

    checked_first = ("sizes",)
    has_64_bit_sizes = True


class TileBeams(Operation, name="tile_beams"):
    """out[b * beams + w] = rows[b] for each beam w.

    Longer rows of out, if contiguous, are written from their start.
    """

    rows: Annotated[Tensor, In(doc="[batch, ...]")]
    out: Annotated[Tensor, Out((), like("rows"), "[batch * beams, ...]", may_overlap=("rows",))]
    beams: Annotated[int, Int(least=1)]
    first_beam_only: Annotated[bool, Flag()] = False
    element_bytes: Annotated[int, _ELEMENT_BYTES] = 0

    has_64_bit_sizes = True


class MergeLogits(Operation, name="merge_logits"):
    """out[first_slot + m, w, first_step + f] = fragments[f][m, w]"""

    out: Annotated[Tensor, Out("slots beams steps vocab")]
    fragments: Annotated[list[Tensor], In("batch beams vocab", like("out"), label="each of fragments")]
    count: Annotated[int, Count(of=("fragments",))]
    first_slot: Annotated[int, Int()] = 0
    first_step: Annotated[int, Int()] = 0
    element_bytes: Annotated[int, _ELEMENT_BYTES] = 0

    has_64_bit_sizes = True
