"""Pools each `ratio` tokens of a sequence into one row of a cache."""

from typing import Annotated

from attngen_families.cache import fields
from attngen_families.common import portable
from attngen_families.dtypes import ACTIVATIONS, CPU_FP64, FP32, REAL, UINT8, like
from attngen_families.family import Family
from attngen_families.mla.mla_cache import LAYOUT_RULES, ScalesAfterPage, ScalesAfterRow
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, POSITIVE, Flag, In, Int, Out, Real, Tensor, indices, needs

# A block has as many threads as its group can use, up to these. Each leaves three floats for up to eight
# channels in shared memory, beside the row, its norm's weights, its angles and a barrier.
FAMILY = Family(
    name="compress_kv",
    template="pooling/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=512, shared_bytes=512 * 8 * 12 + 3 * 2048 + 16),),
)


class CompressKv(Operation, name="compress_kv"):
    """Row n of a sequence is written by the call that brings token (n + 1) * ratio - 1:

        row = RoPE(norm(sum over the group's tokens of softmax(gates + gate_bias) * values))

    The softmax runs over the tokens, for each channel. Without gates it is their mean. With overlap, `width`
    is twice the row's `dim`: a row pools the first half of the group before, and the second half of its own.

    Tokens of earlier calls come from `state`. That holds float32 values, and then any gates with their bias,
    in a ring over the slots that a row of state_page_table spans. It may lie in the cache's memory, if the
    pages in use are apart.

    A cache holds rows in 16 bits; or, as uint8, 512 channels as in attngen_mla_append, or up to 256 as in
    attngen_indexer_append.
    """

    values: Annotated[Tensor, In("... width", REAL, aligned=16)]
    gates: Annotated[Tensor | None, In("... width", like("values"), aligned=16)] = None
    gate_bias: Annotated[
        Tensor | None, In("~ratio width", FP32, "by a token's place in its group", aligned=16)
    ] = None
    cache: Annotated[Tensor, Out("~pages ~page_size 1 ~row", ACTIVATIONS + UINT8, may_overlap=("state",))]
    page_table: Annotated[Tensor, indices("batch ~pages", "of the pooled rows")]
    kv_lens: Annotated[Tensor, indices("batch", "in tokens, the new ones included")]
    cu_seqlens_q: fields.CuSeqlensQ = None
    state: Annotated[
        Tensor | None,
        Out("~pages ~page_size 1 ~row", FP32 + CPU_FP64, "also read", aligned=16, may_overlap=("cache",)),
    ] = None
    state_page_table: Annotated[Tensor | None, indices("batch ~pages")] = None
    out: Annotated[
        Tensor | None,
        Out("... ~dim", like("values"), "a group's last token gets its row before RoPE", aligned=16),
    ] = None
    norm_weight: Annotated[Tensor | None, In("~dim", FP32, aligned=ELEMENT)] = None
    rope_cos: Annotated[
        Tensor | None, In("positions frequencies", FP32, "at a group's first token", label="rope's cos")
    ] = None
    rope_sin: Annotated[Tensor | None, fields.ROPE_SIN] = None

    ratio: Annotated[int, Int(least=1, most=4096)]
    overlap: Annotated[bool, Flag()] = False
    rewind: Annotated[
        int | None, Int("a later call may start this far before the greatest length so far", least=0)
    ] = None
    norm_eps: Annotated[
        float | None, Real("gives the row an RMS norm", least=POSITIVE, zero_is_default=True)
    ] = None
    rope_interleaved: fields.RopeInterleaved = False
    rope_start: Annotated[int | None, Int("the first channel that rotates", least=0)] = None
    scales_after_row: ScalesAfterRow = False
    scales_after_page: ScalesAfterPage = False
    power_of_two: Annotated[bool, Flag("of the scales of the indexer's FP8 cache")] = False

    groups = {"...": {"cu_seqlens_q": "tokens", "": "batch tokens"}}
    checked_first = ("values", "cu_seqlens_q")
    writes_caches = True
    rules = (
        *needs("gate_bias", "gates"),
        *needs("state", "state_page_table"),
        *needs("state_page_table", "state"),
        *needs("norm_weight", "norm_eps"),
        *needs("rope_cos", "rope_sin"),
        *needs("rope_sin rope_interleaved rope_start", "rope_cos", what="rope"),
        *LAYOUT_RULES,
    )
