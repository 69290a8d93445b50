"""Picks the highest scores of each row, exactly."""

from dataclasses import replace
from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import INT32, REAL
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, Flag, In, Int, Out, Tensor, excludes, indices, needs

_PORTABLE = portable(threads=1024, shared_bytes=65 * 1024)

# One kernel serves every dtype, length and count. On SM 90 it also has block_maxima on wgmma.
FAMILY = Family(
    name="topk",
    template="indexer/topk/kernel.cu.j2",
    axes=(),
    backends=(
        replace(_PORTABLE, sms=(90,), arch_suffix="a"),
        replace(_PORTABLE, sms=tuple(sm for sm in _PORTABLE.sms if sm != 90)),
    ),
)

MOST_BLOCK_KEYS = 1 << 20
BlockSize = Annotated[int | None, Int("the keys of a block", least=0, most=MOST_BLOCK_KEYS)]


class TopK(Operation, name="topk"):
    """A row of `out` lists the chosen keys in ascending order, and then -1.

    Of equal scores the lower key wins. NaN and -inf are never chosen. A row that chooses a token without a
    slot is reported, and is all -1.

    With `blocks`, column j * block_size + i holds key blocks[row, j] * block_size + i, and the order is that
    of the columns. A chosen column of a negative block gives -1.
    """

    scores: Annotated[Tensor, In("rows columns", REAL, aligned=ELEMENT)]
    out: Annotated[Tensor, Out("rows k", INT32, aligned=ELEMENT)]
    counts_out: Annotated[
        Tensor | None, Out("rows", INT32, "how many keys each row chose", aligned=ELEMENT, c_name="counts")
    ] = None
    starts: Annotated[Tensor | None, indices("rows", "each row's first key")] = None
    ends: Annotated[Tensor | None, indices("rows", "one past its last key")] = None
    page_table: Annotated[Tensor | None, indices("batch pages", "key j becomes token j - start's slot")] = (
        None
    )
    sequences: Annotated[Tensor | None, indices("rows", "rows of page_table; else i / (rows / batch)")] = None
    page_size: Annotated[int | None, Int(least=0)] = None
    compressed: Annotated[bool, Flag("column 0 holds key starts[i]")] = False
    relative: Annotated[bool, Flag("key j is reported as j - start", c_type="int64_t")] = False
    first_request: Annotated[
        int, Int("is added to the row that a report names", c_type="int64_t", least=0)
    ] = 0
    blocks: Annotated[Tensor | None, indices("rows ~n", "as in attngen_indexer_logits")] = None
    block_size: BlockSize = None
    nan_is_highest: Annotated[bool, Flag("NaN counts as +inf")] = False

    rules = (
        *needs("sequences page_size", "page_table", what="a page table"),
        *excludes("relative", "page_table"),
        *needs("page_table", "page_size", what="a page_size of at least 1"),
        *needs("blocks", "block_size", what="a block_size of at least 1"),
        *needs("block_size", "blocks"),
        *excludes("starts compressed relative", "blocks"),
    )
