"""Quantising the indexer's queries and keys, and writing and reading its cache."""

from typing import Annotated

from attngen_families.cache import fields
from attngen_families.common import portable
from attngen_families.dtypes import FP4, FP8, FP32, INT8, INT32, REAL, UINT8
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import Flag, In, Out, Tensor, indices

# One kernel does it all.
FAMILY = Family(
    name="index_cache", template="indexer/cache/kernel.cu.j2", axes=(), backends=(portable(threads=256),)
)

_ROWS = ("tokens", "tokens heads", "batch tokens heads")
_CACHE = "pages page_size 1 ~bytes+4"
_VALUES, _SCALES = FP8 + FP4 + INT8, FP32 + INT32
_PowerOfTwo = Annotated[bool, Flag("rounds FP8 scales up to powers of two, as those of FP4 always are")]


class IndexerQuantize(Operation, name="indexer_quantize"):
    """The dtypes of `values` and `scales` choose the format. Both have the leading axes of `x`."""

    x: Annotated[Tensor, In(tuple(f"{rows} dim" for rows in _ROWS), REAL, aligned=16)]
    values: Annotated[Tensor, Out(tuple(f"{rows} bytes" for rows in _ROWS), _VALUES, aligned=16)]
    scales: Annotated[Tensor, Out(_ROWS, _SCALES)]
    power_of_two: _PowerOfTwo = False


class IndexerAppend(Operation, name="indexer_append"):
    """Quantises new keys into a cache. They are placed as by attngen_append_kv."""

    k: Annotated[Tensor, In("... dim", REAL, aligned=16)]
    cache: Annotated[Tensor, Out(_CACHE, UINT8, "its last axis chooses the format")]
    page_table: fields.OptionalPageTable = None
    kv_lens: fields.KvLens = None
    slot_mapping: fields.SlotMapping = None
    cu_seqlens_q: fields.CuSeqlensQ = None
    power_of_two: _PowerOfTwo = False

    groups = fields.NEW_TOKENS
    checked_first = ("k", "cu_seqlens_q")
    writes_caches = True
    rules = fields.placing_rules("k")


class IndexerGather(Operation, name="indexer_gather"):
    """Packs each sequence's first keys. Rows outside cu_seqlens_k become zero. A key that a bad value leaves
    without a slot gets a scale whose bits are all set, which is NaN in both formats.
    """

    cache: Annotated[Tensor, In(_CACHE, UINT8)]
    page_table: fields.PageTable
    cu_seqlens_k: Annotated[Tensor, indices("batch+1")]
    values: Annotated[Tensor, Out("tokens bytes", _VALUES, aligned=16)]
    scales: Annotated[Tensor, Out("tokens", _SCALES)]

    checked_first = ("cu_seqlens_k",)
