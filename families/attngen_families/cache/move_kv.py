"""Moving tokens within caches."""

from typing import Annotated

from attngen_families.cache import fields
from attngen_families.common import portable
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import Count, Out, Tensor, indices

# One kernel serves every format.
FAMILY = Family(
    name="move_kv",
    template="cache/move_kv/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256, blocks_per_sm=4),),
)

_Caches = Annotated[list[Tensor], Out("~... pages page_size heads dim", doc="each, in any cache's format")]
_Count = Annotated[int, Count(of=("caches",))]


class MoveKv(Operation, name="move_kv"):
    """In every cache, token prefix_lens[b] + accepted[b, i] of sequence b becomes its token
    prefix_lens[b] + i. A sequence with a bad value is reported, and none of its tokens moves.
    """

    caches: _Caches
    count: _Count
    page_table: fields.PageTable
    prefix_lens: Annotated[Tensor, indices("batch")]
    accepted: Annotated[Tensor, indices("batch tokens", "at most 1024 tokens; -1 moves nothing")]
    kv_starts: fields.KvStarts = None
    kept_tokens: fields.KeptTokens = None
    ring_size: fields.RingSize = None

    checked_first = ("accepted",)
    writes_caches = True
    rules = fields.RING_RULES


class CompactKv(Operation, name="compact_kv"):
    """In every cache, token chosen[b, h, i] of sequence b and head h becomes its token i. A list with a bad
    value is reported, and moves nothing.
    """

    caches: _Caches
    count: _Count
    page_table: fields.PageTable
    chosen: Annotated[Tensor, indices("batch ~heads|1 tokens", "ascending, then padded with -1")]
    kv_starts: fields.KvStarts = None

    checked_first = ("chosen",)
    writes_caches = True
