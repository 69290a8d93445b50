"""Quantises q, k and v, and makes the fine scales that attngen_attention takes with them."""

from typing import Annotated

from attngen_families.attention.attention import (
    KEY_AXES,
    QUERY_AXES,
    KeyLengths,
    KeyOffsets,
    KeyStarts,
    QueryLengths,
    QueryOffsets,
)
from attngen_families.common import portable
from attngen_families.dtypes import ACTIVATIONS, FP8, FP32, INT8, like
from attngen_families.family import Family
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, Flag, In, Int, Out, Tensor

# One kernel serves every dtype and head size.
FAMILY = Family(
    name="sage_quantize", template="attention/sage/kernel.cu.j2", axes=(), backends=(portable(threads=256),)
)

_TokenBlock = Annotated[int, Int("the tokens that share a scale", least=1, label="block_size")]


class SageQuantize(Operation, name="sage_quantize"):
    """Tokens that are not in use are not read, and become 0. Head sizes are multiples of 16, up to 256.

    A request with a bad length or offset is reported, and its v_channel_scales are NaN.

    Token scales are [batch, heads, blocks]. In a ragged tensor each request's blocks start at its first row,
    so its scales are [heads, tokens], which attngen_attention takes with a block of 1.
    """

    q: Annotated[Tensor, In("... heads dim", ACTIVATIONS, aligned=16)]
    k: Annotated[Tensor, In("kv... kv_heads dim", like("q"), aligned=16)]
    v: Annotated[Tensor, In("kv... kv_heads dim_v", like("q"), aligned=16)]
    q_out: Annotated[Tensor, Out("... heads dim", INT8 + FP8, aligned=16)]
    k_out: Annotated[Tensor, Out("kv... kv_heads dim", like("q_out"), aligned=16)]
    v_out: Annotated[Tensor, Out("kv... kv_heads dim_v", FP8, aligned=16)]
    q_token_scales: Annotated[Tensor, Out((), FP32, aligned=ELEMENT, label="sage.q")]
    k_token_scales: Annotated[Tensor, Out((), FP32, aligned=ELEMENT, label="sage.k")]
    v_channel_scales: Annotated[Tensor, Out("batch kv_heads dim_v", FP32, aligned=16, label="sage.v")]
    q_token_block: _TokenBlock
    k_token_block: _TokenBlock
    smooth_k: Annotated[
        bool,
        Flag(
            "takes each sequence's mean key off its keys: not for softcap, sinks or score variants",
            c_type="int64_t",
        ),
    ] = False
    cu_seqlens_q: QueryOffsets = None
    cu_seqlens_k: KeyOffsets = None
    q_lens: QueryLengths = None
    kv_starts: KeyStarts = None
    kv_lens: KeyLengths = None

    groups = {"...": QUERY_AXES, "kv...": KEY_AXES}
    checked_first = ("cu_seqlens_q", "q")
