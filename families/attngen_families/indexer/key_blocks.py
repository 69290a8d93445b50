"""For models that choose keys by the block: the scores before a top-k, and the tokens after it.

Their kernels are part of the family topk.
"""

from typing import Annotated

from attngen_families.cache import fields
from attngen_families.dtypes import ACTIVATIONS, CPU_FP64, FP32, INT32, REAL, like
from attngen_families.indexer.topk import MOST_BLOCK_KEYS
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, Flag, In, Int, Out, Tensor, indices, needs

MOST_RATIO = 4096


class BlockMaxima(Operation, name="block_maxima"):
    """out[token, head, block] = the largest q . k over the block's keys, up to the token's own

    It is -inf for a block without such keys, and +inf for one that is forced. A product that is NaN is passed
    over. Ragged rows that belong to no request are left unwritten.
    """

    q: Annotated[Tensor, In("... heads dim", ACTIVATIONS, aligned=16)]
    cache: Annotated[Tensor, In("~pages page_size 1 dim", like("q"), aligned=16)]
    page_table: fields.PageTable
    kv_lens: Annotated[Tensor, indices("batch", "the new tokens included")]
    cu_seqlens_q: fields.CuSeqlensQ = None
    out: Annotated[Tensor, Out("... heads blocks", FP32 + CPU_FP64, aligned=ELEMENT)]
    block_size: Annotated[int, Int(least=1, most=MOST_BLOCK_KEYS)]
    first_blocks: Annotated[int | None, Int("so many are forced", least=0)] = None
    last_blocks: Annotated[int | None, Int("likewise, up to the token's own", least=0)] = None

    groups = {"...": {"cu_seqlens_q": "tokens", "": "batch tokens"}}
    checked_first = ("q", "cu_seqlens_q")


class LogitMaxima(Operation, name="logit_maxima"):
    """out[row, block] = the largest score of the block's keys, which are counted from the row's first

    The ranges are those of attngen_topk. A block past the range is -inf, and one that is forced is +inf. A
    score that is NaN is passed over. A row has as many blocks as its columns need.
    """

    scores: Annotated[Tensor, In("rows columns", REAL, aligned=ELEMENT)]
    out: Annotated[Tensor, Out("rows blocks", FP32 + CPU_FP64, aligned=ELEMENT)]
    starts: Annotated[Tensor | None, indices("rows", "each row's first key")] = None
    ends: Annotated[Tensor | None, indices("rows", "one past its last key")] = None
    compressed: Annotated[bool, Flag("column 0 holds key starts[i]")] = False
    block_size: Annotated[int, Int(least=1, most=MOST_BLOCK_KEYS)]
    first_blocks: Annotated[int | None, Int("so many are forced", least=0)] = None
    last_blocks: Annotated[int | None, Int("likewise, at the end of the range", least=0)] = None


class ExpandGroups(Operation, name="expand_groups"):
    """Lists the tokens of each row's chosen groups, and then those of its unfinished one.

    A row of `out` has `ratio` places for each group, and ratio - 1 more. Those that no token takes are -1, as
    are those of a group that is negative or not complete. A token without a slot is reported, and is -1.
    """

    chosen: Annotated[Tensor, indices("rows k", label="groups")]
    lengths: Annotated[Tensor, indices("rows", "in tokens")]
    out: Annotated[Tensor, Out("rows places", INT32, aligned=ELEMENT)]
    page_table: Annotated[Tensor | None, indices("batch pages", "tokens become their slots")] = None
    sequences: Annotated[Tensor | None, indices("rows", "rows of page_table; else i / (rows / batch)")] = None
    ratio: Annotated[int, Int(least=1, most=MOST_RATIO)]
    page_size: Annotated[int | None, Int(least=0)] = None

    rules = (
        *needs("sequences page_size", "page_table", what="a page table"),
        *needs("page_table", "page_size", what="a page_size of at least 1"),
    )
