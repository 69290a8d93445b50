"""Attention over batched, ragged or paged keys. The kernels of prefill and decode share this operation."""

from typing import Annotated

from attngen_families.dtypes import (
    ACTIVATIONS,
    CPU_FP64,
    E5M2,
    FP4,
    FP8,
    FP8_BYTES,
    FP32,
    INT8,
    INT32,
    INT64,
    REAL,
    UINT8,
    Dtypes,
)
from attngen_families.operation import CEnum, Operation, Struct
from attngen_families.parameters import (
    ELEMENT,
    Count,
    Flag,
    In,
    Int,
    Nested,
    Out,
    Real,
    Tensor,
    Text,
    excludes,
    indices,
    needs,
)
from attngen_families.shapes import ONE_VALUE

FLOATS = FP32 + CPU_FP64
_STORED = ACTIVATIONS + FP8 + E5M2 + INT8 + FP4
_BY_KV_HEAD = (ONE_VALUE, "kv_heads", "batch kv_heads")

QUERY_AXES = {"cu_seqlens_q": "tokens", "": "batch tokens"}
KEY_AXES = {"cu_seqlens_k": "keys", "": "batch keys"}

QueryOffsets = Annotated[Tensor | None, indices("batch+1", "each sequence's first row of a ragged q")]
KeyOffsets = Annotated[Tensor | None, indices("batch+1", "each sequence's first row of a ragged k and v")]
QueryLengths = Annotated[Tensor | None, indices("batch", "how many leading queries are real")]
KeyStarts = Annotated[Tensor | None, indices("batch", "each sequence's first key")]
KeyLengths = Annotated[Tensor | None, indices("batch", "its number of keys, new tokens included")]

_BlockScales = Annotated[Tensor | None, In("kv... kv_heads ~dim/16", FP8_BYTES, "of an FP4 cache", aligned=2)]
_TokenBlock = Annotated[int | None, Int("along the tensor's token axis", least=0, label="sage.block_size")]
_SkipFactor = Annotated[
    float | None,
    Real(
        "skips a tile of keys in which no weight reaches factor / keys of its row's largest so far",
        least=0,
        label="skip_softmax",
    ),
]

# With these, two requests would not attend the same pages in the same way.
_UNLIKE_IN_A_GROUP = (
    *("kv_starts", "alibi_slopes", "batch_invariant", "cache_indirection", "kept_tokens", "ring_size"),
    *("chunk_size", "key_ranges", "mask_blocks", "bias", "distance_bias", "key_blocks", "query_key_blocks"),
    *("query_distance_bias", "variant_name", "skip_prefill_factor", "skip_decode_factor"),
)


def _matrices(last_axes: str, dtypes: Dtypes, doc: str, label: str = "") -> In:
    return In(f"batch|1 heads|1 {last_axes}", dtypes, doc, aligned=ELEMENT, label=label)


def _token_scales(label: str, doc: str) -> In:
    return In((), FLOATS, doc, aligned=ELEMENT, label=label)


# The backward pass takes these too.
Scale = Annotated[float | None, Real("or 0 for 1 / sqrt(dim)", least=1e-30, most=1e30, zero_is_default=True)]
WindowLeft = Annotated[
    int | None, Int("keeps keys from p - window_left", least=0, tells_none=True, label="window's left side")
]
WindowRight = Annotated[
    int | None,
    Int("keeps keys up to p + window_right", least=0, tells_none=True, label="window's right side"),
]
MaskBlocks = Annotated[
    Tensor | None,
    _matrices("~query_blocks ~key_blocks", UINT8, "0 hides, 1 shows, 2 leaves it to the bits", "mask.blocks"),
]
MaskBlockSize = Annotated[int | None, Int("the size of a block", least=0, label="mask.block_size")]
MaskBits = Annotated[
    Tensor | None, _matrices("~tokens|1 ~words", INT32, "bit j % 32 of word j / 32", "mask.bits")
]
MaskKeys = Annotated[
    int | None,
    Int("the keys that the mask was made for, if it has bits to spare", least=0, label="mask.keys"),
]
Bias = Annotated[Tensor | None, _matrices("~tokens|1 ~keys|1", REAL, "float32, or q's dtype")]
DropoutRate = Annotated[float | None, Real("the chance that a weight is dropped", least=0, most=0.999)]
DropoutSeed = Annotated[Tensor | None, In(ONE_VALUE, INT64, "decides which are", aligned=ELEMENT)]


class Layout(CEnum):
    """What q, k and v are views of. It only picks among kernels that are specialised by layout."""

    AUTO = 0, "paged if there is a page table, else separate"
    PACKED_QKV = 1
    CONTIGUOUS_Q_KV = 2


class Variant(Struct, name="variant", sized=True):
    """One of the spec's own variants, and its arguments. Each list is in the spec's order."""

    name: Annotated[
        str, Text('"alibi", or "alibi@DIGEST" to insist on the manifest\'s definition', label="variant")
    ]
    arrays: Annotated[list[Tensor], In(label="each array of variant")]
    ints: Annotated[list[int], Int(label="each int of variant")]
    floats: Annotated[list[float], Real(label="each float of variant")]
    array_count: Annotated[int, Count(of=("arrays",))]
    int_count: Annotated[int, Count(of=("ints",))]
    float_count: Annotated[int, Count(of=("floats",))]
    definition: Annotated[str, Text(only_in="python")]  # so that a traced graph needs nothing else


class Attention(Operation, name="attention"):
    """Of a sequence's Lq queries and Lk keys, query i sits at position p = Lk - Lq + i.

    Masks and biases go by sequence, query head, and a sequence's query i and key j, and must cover every
    sequence. Scales multiply: real = stored * scale. An FP4 tensor has half as many elements as channels.
    """

    q: Annotated[Tensor, In("... heads dim", ACTIVATIONS + FP8 + INT8, aligned=16)]
    k: Annotated[
        Tensor,
        In(
            "kv... kv_heads ~dim",
            _STORED,
            "q's dtype, unless it is a cache of 16-bit queries",
            aligned=16,
            label={"page_table": "k_cache", "": "k"},
        ),
    ]
    v: Annotated[
        Tensor,
        In(
            "kv... kv_heads ~dim_v",
            _STORED,
            "k's dtype, or FP8 if q is int8",
            aligned=16,
            label={"page_table": "v_cache", "": "v"},
        ),
    ]
    out: Annotated[
        Tensor,
        Out(
            "... heads ~dim_v",
            ACTIVATIONS + FP8 + FP4,
            "q's dtype, or 16 bits if q has 8; quantised only with a page table or an 8-bit q",
            aligned=8,
            may_be=("q",),
        ),
    ]
    lse: Annotated[Tensor | None, Out("... heads", FLOATS)] = None
    stats: Annotated[Tensor | None, Out("... heads 2", FLOATS, "the row maximum and the sum", aligned=8)] = (
        None
    )

    cu_seqlens_q: QueryOffsets = None
    cu_seqlens_k: KeyOffsets = None
    q_lens: QueryLengths = None
    kv_starts: KeyStarts = None
    kv_lens: KeyLengths = None
    page_table: Annotated[Tensor | None, indices("batch ~pages")] = None
    max_seqlen_q: Annotated[int | None, Int("a hint of the longest ragged query", least=0)] = None
    layout: Annotated[int, Int("an attngen_layout", least=0, most=2)] = 0

    scale: Scale = None
    softcap: Annotated[float | None, Real(least=0)] = None
    causal: Annotated[bool, Flag()] = False
    window_left: WindowLeft = None
    window_right: WindowRight = None
    alibi_slopes: Annotated[Tensor | None, In(("heads", "batch heads"), FLOATS)] = None
    sinks: Annotated[Tensor | None, In(("heads", "... heads"), FLOATS)] = None
    batch_invariant: Annotated[bool, Flag()] = False

    k_scale: Annotated[Tensor | None, In(_BY_KV_HEAD, FLOATS, "with a page table or an 8-bit q")] = None
    v_scale: Annotated[Tensor | None, In(_BY_KV_HEAD, FLOATS, "likewise")] = None
    k_block_scales: _BlockScales = None
    v_block_scales: _BlockScales = None
    out_scale: Annotated[Tensor | None, In(ONE_VALUE, FLOATS, "of an FP8 or FP4 out")] = None
    out_block_scales: Annotated[
        Tensor | None, Out("... heads ~dim_v/16", FP8_BYTES, "of an FP4 out", aligned=2)
    ] = None
    tree_mask: Annotated[Tensor | None, indices("... ~words", "bit j lets a draft see draft j")] = None
    cache_indirection: Annotated[
        Tensor | None, indices("requests beams slots", "where batch = requests * beams")
    ] = None
    kept_tokens: Annotated[int | None, Int("first tokens that stay visible outside the window", least=0)] = (
        None
    )
    ring_size: Annotated[int | None, Int("slots of a bounded cache, the kept ones included", least=0)] = None

    chunk_size: Annotated[int | None, Int("keeps the keys of p's own chunk", least=0)] = None
    key_ranges: Annotated[
        Tensor | None, indices("... 2", "keys in [begin, end) are visible despite causal, window and chunks")
    ] = None
    mask_blocks: MaskBlocks = None
    mask_block_tokens: MaskBlockSize = None
    mask_block_keys: MaskBlockSize = None
    mask_bits: MaskBits = None
    bias: Bias = None
    distance_bias: Annotated[
        Tensor | None,
        In("heads ~2*reach+1", FLOATS, "adds column reach + clamp(j - p, -reach, reach)", aligned=ELEMENT),
    ] = None

    key_blocks: Annotated[
        Tensor | None,
        indices(
            "batch kv_heads|1 blocks", "the distinct blocks of keys to attend; negative ones are skipped"
        ),
    ] = None
    query_key_blocks: Annotated[
        Tensor | None, indices("... kv_heads|1 blocks", "or a list for each query")
    ] = None
    key_block_size: Annotated[int | None, Int("a multiple of 4", least=0)] = None

    own_variant: Annotated[Variant | None, Nested(prefix="variant_", by_hand=True, c_name="variant")] = None

    q_scale: Annotated[
        Tensor | None,
        In((*_BY_KV_HEAD, "heads", "batch heads"), FLOATS, "this and all up to fast_fp8 need an 8-bit q"),
    ] = None
    q_token_scales: Annotated[
        Tensor | None, _token_scales("sage.q", "[batch, heads, blocks], or [heads, blocks] if ragged")
    ] = None
    k_token_scales: Annotated[Tensor | None, _token_scales("sage.k", "likewise, by KV head")] = None
    v_channel_scales: Annotated[
        Tensor | None, In(("kv_heads ~dim_v", "batch kv_heads ~dim_v"), FLOATS, aligned=16, label="sage.v")
    ] = None
    q_token_block: _TokenBlock = None
    k_token_block: _TokenBlock = None
    fast_fp8: Annotated[bool, Flag("allows sums in the tensor cores' short accumulator")] = False

    skip_prefill_factor: _SkipFactor = None
    skip_decode_factor: _SkipFactor = None
    skip_counts: Annotated[
        Tensor | None, Out("2", INT64, "the tiles met and the tiles skipped are added to it", aligned=ELEMENT)
    ] = None

    mask_keys: MaskKeys = None
    clears_unused_out: Annotated[
        bool, Flag("rows outside cu_seqlens_q get the result of a row with no key, and are otherwise left")
    ] = False
    clears_unused_softmax: Annotated[bool, Flag("likewise in lse or stats")] = False

    shared_prefixes: Annotated[
        Tensor | None, indices("batch 2", "from attngen_find_shared_prefixes; it changes only the speed")
    ] = None

    query_distance_bias: Annotated[
        Tensor | None,
        In("... heads ~extent", REAL, "as bias; adds column p - j, where there is one", aligned=ELEMENT),
    ] = None

    dropout_seed: DropoutSeed = None
    dropout: DropoutRate = None

    packed_kv_heads: Annotated[int, Int(only_in="binding", label="kv_heads")] = 0  # 0: an axis of 3

    adapter = "attention/packed.h"
    groups = {"...": QUERY_AXES, "kv...": {"page_table": "pages page_size", **KEY_AXES}}
    checked_first = ("cu_seqlens_q", "q")
    rules = (
        *excludes("lse", "stats"),
        *excludes("cu_seqlens_k", "page_table", why="give kv_lens"),
        *excludes("layout q_token_scales k_token_scales v_channel_scales", "page_table"),
        *needs("page_table", "kv_lens"),
        *needs(
            "k_block_scales v_block_scales tree_mask cache_indirection", "page_table", what="a page_table"
        ),
        *needs("kept_tokens ring_size key_blocks query_key_blocks", "page_table", what="a page_table"),
        *needs("shared_prefixes", "page_table", what="a page_table"),
        *excludes("shared_prefixes", *_UNLIKE_IN_A_GROUP),
        *needs("tree_mask", "causal", what="causal attention"),
        *needs("kept_tokens ring_size", "window_left", what="a window with a left side"),
        *excludes("ring_size", "kv_starts"),
        *excludes("key_ranges distance_bias query_distance_bias variant_name", "tree_mask"),
        *excludes("query_distance_bias", "bias"),
        *excludes("key_ranges key_blocks query_key_blocks", "ring_size", "kept_tokens"),
        *excludes("key_blocks query_key_blocks", "key_ranges"),
        *excludes("key_blocks", "query_key_blocks"),
        *needs("key_block_size", "key_blocks", "query_key_blocks"),
        *needs("mask_bits mask_block_tokens mask_block_keys mask_keys", "mask_blocks"),
        *needs("mask_blocks", "mask_block_tokens"),
        *needs("mask_blocks", "mask_block_keys"),
        *needs("dropout", "dropout_seed"),
        *excludes("dropout", "page_table", "variant_name", "skip_prefill_factor", "skip_decode_factor"),
        *needs("q_token_scales", "q_token_block"),
        *needs("k_token_scales", "k_token_block"),
        *needs("q_token_block", "q_token_scales"),
        *needs("k_token_block", "k_token_scales"),
        *needs(
            "skip_counts",
            "skip_prefill_factor",
            "skip_decode_factor",
            what="a positive factor in skip_softmax",
        ),
    )
