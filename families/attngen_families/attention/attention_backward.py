"""The gradients of attention over batched or ragged keys."""

from typing import Annotated

from attngen_families.attention.attention import (
    FLOATS,
    KEY_AXES,
    QUERY_AXES,
    Bias,
    DropoutRate,
    DropoutSeed,
    KeyLengths,
    KeyOffsets,
    KeyStarts,
    MaskBits,
    MaskBlocks,
    MaskBlockSize,
    MaskKeys,
    QueryLengths,
    QueryOffsets,
    Scale,
    WindowLeft,
    WindowRight,
)
from attngen_families.dtypes import ACTIVATIONS, like
from attngen_families.operation import Operation
from attngen_families.parameters import ELEMENT, Flag, In, Int, Out, Real, Tensor, indices, needs

_SINKS = ("heads", "... heads")
_SLOPES = ("heads", "batch heads")


class AttentionBackward(Operation, name="attention_backward"):
    """Takes the arguments of an attention call, its out and lse, and the gradients of those two.

    The options mean what they do in attention, and must have the same values. Every element of each gradient
    is written, and is 0 where no result depends on it.
    """

    q: Annotated[Tensor, In("... heads dim", ACTIVATIONS, aligned=16)]
    k: Annotated[Tensor, In("kv... kv_heads dim", like("q"), aligned=16)]
    v: Annotated[Tensor, In("kv... kv_heads dim_v", like("q"), aligned=16)]
    out: Annotated[Tensor, In("... heads dim_v", like("q"), aligned=16)]
    lse: Annotated[Tensor, In("... heads", FLOATS)]
    grad_out: Annotated[Tensor, In("... heads dim_v", like("q"), aligned=16)]
    grad_q: Annotated[Tensor, Out("... heads dim", like("q"), aligned=16)]
    grad_k: Annotated[Tensor, Out("kv... kv_heads dim", like("q"), aligned=16)]
    grad_v: Annotated[Tensor, Out("kv... kv_heads dim_v", like("q"), aligned=16)]
    grad_lse: Annotated[Tensor | None, In("... heads", FLOATS)] = None

    cu_seqlens_q: QueryOffsets = None
    cu_seqlens_k: KeyOffsets = None
    q_lens: QueryLengths = None
    kv_starts: KeyStarts = None
    kv_lens: KeyLengths = None

    scale: Scale = None
    softcap: Annotated[float | None, Real(least=0)] = None
    causal: Annotated[bool, Flag()] = False
    window_left: WindowLeft = None
    window_right: WindowRight = None
    chunk_size: Annotated[int | None, Int(least=0)] = None
    key_ranges: Annotated[Tensor | None, indices("... 2")] = None
    mask_blocks: MaskBlocks = None
    mask_block_tokens: MaskBlockSize = None
    mask_block_keys: MaskBlockSize = None
    mask_bits: MaskBits = None
    mask_keys: MaskKeys = None
    batch_invariant: Annotated[bool, Flag()] = False
    dropout: DropoutRate = None
    dropout_seed: DropoutSeed = None

    sinks: Annotated[Tensor | None, In(_SINKS, FLOATS)] = None
    alibi_slopes: Annotated[Tensor | None, In(_SLOPES, FLOATS)] = None
    bias: Bias = None
    distance_bias: Annotated[Tensor | None, In("heads distances", FLOATS, aligned=ELEMENT)] = None
    grad_sinks: Annotated[
        Tensor | None, Out(_SINKS, like("sinks"), "shaped as they are", aligned=ELEMENT)
    ] = None
    grad_alibi_slopes: Annotated[
        Tensor | None, Out(_SLOPES, like("alibi_slopes"), "shaped as they are", aligned=ELEMENT)
    ] = None
    grad_bias: Annotated[Tensor | None, Out((), like("bias"), "shaped as it is", aligned=ELEMENT)] = None
    grad_distance_bias: Annotated[
        Tensor | None, Out("heads distances", like("distance_bias"), aligned=ELEMENT)
    ] = None

    groups = {"...": QUERY_AXES, "kv...": KEY_AXES}
    checked_first = ("cu_seqlens_q", "q")
    rules = (
        *needs("grad_sinks", "sinks"),
        *needs("grad_alibi_slopes", "alibi_slopes"),
        *needs("grad_bias", "bias"),
        *needs("grad_distance_bias", "distance_bias"),
    )
