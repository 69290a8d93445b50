"""The logits of DeepSeek's sparse-attention indexer, over packed or paged keys:

  logit(i, j) = sum over heads h of weights[i, h] * max(0, q[i, h] . k[j])

`dim` is 32, 64, 96 or 128, or in FP8 256, and there are at most 64 heads. A row of channels is stored in one
of two formats:

  FP8: ATTNGEN_FP8_E4M3 [..., dim], with a float32 scale [...].
  FP4: ATTNGEN_FP4_E2M1_X2 or ATTNGEN_INT8 [..., dim / 2], with int32 [...]. Byte g of that, e, scales
       channels 32 g to 32 g + 31 by 2^(e - 127).

A cache is ATTNGEN_UINT8 [pages, page_size, 1, bytes of a row + 4], with a page size that is a multiple of 16.
A page holds all its rows, and then all their scales.
"""

from typing import Annotated

from attngen_families.axes import Axis, Variant
from attngen_families.common import ALL_SMS
from attngen_families.dtypes import BF16, CPU_FP64, FP4, FP8, FP32, INT8, INT32, UINT8
from attngen_families.family import Backend, Choices, Family, Tiles
from attngen_families.indexer.topk import BlockSize
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, Flag, In, Int, Out, Tensor, excludes, needs
from attngen_families.parameters import indices as int32s

C_INCLUDES = ("index_cache",)

FORMAT = Axis(
    "format",
    ("fp8", "fp4"),
    default=("fp8", "fp4"),
    compiled=True,
    cpp_type="IndexFormat",
    label="{value}",
    aliases={"e4m3": "fp8", "float8_e4m3fn": "fp8", "e2m1": "fp4", "mxfp4": "fp4"},
)

# As in templates/indexer/logits/problem.h.
_PANELS, _PANEL_COLUMNS, _CHANNELS, _STEP_KEYS = 3, 128, 128, 64
_BOOKKEEPING_BYTES = 2048  # weights and barriers


def _hopper_resources(tuned: Tiles, fixed: Variant) -> Tiles:
    is_fp4 = fixed["format"] == "fp4"
    queries = _PANELS * _PANEL_COLUMNS * _CHANNELS * (2 if is_fp4 else 1)  # FP4 is widened to bfloat16
    key_stages, wide_stages = tuned.get("key_stages", 16), tuned.get("wide_stages", 5)
    beside_keys = 8 * _STEP_KEYS + 16  # a stage's scales and barriers
    usual = queries + key_stages * (_STEP_KEYS * _CHANNELS // (2 if is_fp4 else 1) + beside_keys)
    wide = 0 if is_fp4 else 2 * queries + wide_stages * (_STEP_KEYS * 2 * _CHANNELS + beside_keys)
    return {
        "threads": 128 * (_PANELS + 1),
        "key_stages": key_stages,
        "wide_stages": wide_stages,
        "shared_bytes": -(-max(usual, wide) // 1024) * 1024 + _BOOKKEEPING_BYTES,
        "blocks_per_sm": 1,
        "uses_tma": True,
    }


def _hopper_choices(_: Tiles, fixed: Variant) -> Choices:
    return {
        "key_stages": (4, 8, 12, 16, 20, 24),
        "wide_stages": (4, 5, 7) if fixed["format"] == "fp8" else (5,),
    }


def _portable_resources(*_: object) -> Tiles:
    queries = _PANELS * _PANEL_COLUMNS * _CHANNELS * 2
    return {"threads": 128 * _PANELS, "shared_bytes": queries + _BOOKKEEPING_BYTES, "blocks_per_sm": 1}


FAMILY = Family(
    name="indexer",
    template="indexer/logits/kernel.cu.j2",
    tile_struct={"uses_tma": "bool"},
    axes=(FORMAT,),
    backends=(
        Backend(
            "hopper",
            sms=(90,),
            arch_suffix="a",
            derive=_hopper_resources,
            tile_fields=("key_stages", "wide_stages"),
            tile_choices=_hopper_choices,
        ),
        Backend("portable", sms=ALL_SMS, derive=_portable_resources),
    ),
)

_VALUES, _SCALES = FP8 + FP4 + INT8, FP32 + INT32
_LENGTHS = "how many keys each query sees, or each sequence's last query"
_RUNS = "with a next_n of 1: neighbours with equal values have the same pages"


class IndexerLogits(Operation, name="indexer_logits"):
    """A call has either packed keys, with k, or a cache. With a cache, `queries` is batch * next_n.

    With `blocks`, column j * block_size + i of a row scores key blocks[row, j] * block_size + i, counted from
    the row's first. It is -inf if the block is negative or the key past the row's last. block_size is then a
    multiple of 8, `dim` is at most 128, and a cache needs no schedule.
    """

    q: Annotated[Tensor, In("... heads ~dim", _VALUES, aligned=16)]
    q_scales: Annotated[Tensor | None, In("... heads", _SCALES, "FP8 may do without")] = None
    weights: Annotated[Tensor, In(("... heads", "queries heads"), FP32 + BF16)]
    out: Annotated[Tensor, Out("~queries columns", FP32 + BF16 + CPU_FP64, aligned=ELEMENT)]
    clean: Annotated[bool, Flag("write -inf outside each row's range, rather than nothing")] = False

    k: Annotated[Tensor | None, In("keys ~dim", _VALUES, aligned=16)] = None
    k_scales: Annotated[Tensor | None, In("keys", _SCALES, aligned=16)] = None
    starts: Annotated[Tensor | None, int32s("queries", "each row's first key")] = None
    ends: Annotated[Tensor | None, int32s("queries", "one past its last key")] = None
    compressed: Annotated[bool, Flag("column 0 is a row's first key, rather than key 0")] = False

    cache: Annotated[Tensor | None, In("~pages ~page_size 1 ~bytes+4", UINT8)] = None
    page_table: Annotated[Tensor | None, int32s("batch pages")] = None
    kv_lens: Annotated[Tensor | None, In(("batch next_n", "batch"), INT32, _LENGTHS)] = None
    indices: Annotated[Tensor | None, int32s("batch", _RUNS)] = None
    schedule: Annotated[
        Tensor | None,
        int32s(
            "blocks+1 2", "from attngen_indexer_schedule; a cache needs one, which affects only the speed"
        ),
    ] = None

    whole_ranges: Annotated[
        bool, Flag("a range that does not fit the columns is a bad value, rather than cut short")
    ] = False
    first_request: Annotated[
        int, Int("is added to the request that a report names", least=0, most=2**31 - 1 - 2**24)
    ] = 0
    blocks: Annotated[Tensor | None, int32s("~queries ~n", "the blocks of keys that each row scores")] = None
    block_size: BlockSize = None
    maxima_out: Annotated[
        Tensor | None,
        Out("queries ~maxima", FP32 + CPU_FP64, "as attngen_logit_maxima would find in out", aligned=ELEMENT),
    ] = None
    first_blocks: Annotated[int | None, Int("so many maxima are forced", least=0)] = None
    last_blocks: Annotated[int | None, Int("likewise, at the end of the range", least=0)] = None

    groups = {"...": {"cache": "batch next_n", "": "queries"}}
    rules = (
        *needs("q", "k", "cache"),
        *excludes("k k_scales starts ends compressed", "cache"),
        *needs("page_table kv_lens indices schedule", "cache"),
        *needs("k", "k_scales"),
        *needs("k", "starts"),
        *needs("k", "ends"),
        *needs("cache", "page_table"),
        *needs("cache", "kv_lens"),
        *needs("blocks maxima_out", "block_size", what="a block_size of at least 1"),
        *needs("block_size", "blocks", "maxima_out"),
        *needs("first_blocks last_blocks", "maxima_out"),
        *excludes("cache blocks whole_ranges", "maxima_out"),
        *excludes("compressed indices schedule whole_ranges", "blocks"),
    )


class IndexerSchedule(Operation, name="indexer_schedule"):
    """Shares the keys of a paged call among thread blocks, best one for each multiprocessor."""

    kv_lens: Annotated[Tensor, In(("batch ~next_n", "batch"), INT32, _LENGTHS)]
    indices: Annotated[Tensor | None, int32s("batch", _RUNS)] = None
    out: Annotated[Tensor, Out("blocks+1 2", INT32, aligned=ELEMENT)]
    next_n: Annotated[int, Int("the queries of each sequence", least=0)]
