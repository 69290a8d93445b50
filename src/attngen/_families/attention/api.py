"""`attention` and its packed forms. They allocate the outputs; the library checks the arguments."""

from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from attngen._core.checks import refuse_shape, require_tensor, stacked_shape
from attngen._core.signatures import implemented_by, refuse_keyword
from attngen._families.attention.mask import Mask
from attngen._families.attention.operation import attend
from attngen._families.attention.options import Backend, Factors, Softmax, Window
from attngen._families.attention.outputs import Result, checked_output, new_output, require_out_dtype
from attngen._families.attention.sage_scales import CODES_MARK, SageScales, require_scales
from attngen._families.attention.variant import BoundVariant
from attngen_families.attention.attention import Layout

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PACKED_QKV, _CONTIGUOUS_Q_KV = int(Layout.PACKED_QKV), int(Layout.CONTIGUOUS_Q_KV)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Result:
    if (owns_out := out is None) and _is_any_autocast_enabled():
        q, k, v = _autocast(q, k, v)
    if out is None or out_dtype is not None:
        out = checked_output(q, "v", v, out, out_dtype)
    if hasattr(q, CODES_MARK):
        require_scales(*[options.get(name) for name in ("sage", "q_scale", "k_scale", "scale")])
    return attend({"q": q, "k": k, "v": v, "out": out}, owns_out, options)


@implemented_by(_attention)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
    key_ranges: Tensor | None = None,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    distance_bias: Tensor | None = None,
    query_distance_bias: Tensor | None = None,
    variant: BoundVariant | None = None,
    dropout: float | None = None,
    dropout_seed: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sage: SageScales | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    out_block_scales: Tensor | None = None,
    fast_fp8: bool = False,
    skip_softmax: Factors | None = None,
    skip_counts: Tensor | None = None,
    return_softmax: Softmax | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
    workspace: Tensor | None = None,
    backend: Backend | None = None,
) -> Result:
    """Computes softmax(scale * q @ k.T) @ v for each sequence and head.

    Of a sequence's Lq queries and Lk keys, query i sits at position p = Lk - Lq + i. A score is scaled,
    capped, biased and masked, in that order. A row that sees no key gives 0. Views work if their last stride
    is 1 and their address and other strides are multiples of 16 bytes. Indices are int32, on q's device.

    The result and the LSE have gradients, for q, k, v, `sinks`, `alibi_slopes` and the biases. On a GPU they
    and dropout need a library of the spec `training`. Under autocast, float32 inputs become 16-bit ones.

    Args:
        q: `[batch, tokens, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`: float16, bfloat16,
            float8_e4m3fn or int8.
        k: `[batch, tokens, kv_heads, dim]`, or `[tokens, kv_heads, dim]` with `cu_seqlens_k`.
        v: As `k`, with a head size of its own. Head sizes are multiples of 8, up to 512; in 8 bits,
            multiples of 16, up to 256. With int8 `q` and `k`, it is float8_e4m3fn.
        causal: Hides keys after p.
        scale: From 1e-30 to 1e30. By default 1 / sqrt(dim).
        window: `(left, right)` keeps keys from p - left to p + right. A side of None is open.
        softcap: Turns a score s into softcap * tanh(s / softcap).
        alibi_slopes: float32 `[heads]` or `[batch, heads]`. Adds -slope * |p - j| to the score of key j.
        sinks: float32 `[heads]` or `[..., heads]`. A logit that joins each row's softmax, with no value.
        chunk_size: Keeps the keys j of p's own chunk, where j // chunk_size == p // chunk_size.
        key_ranges: `[..., 2]`, a (begin, end) for each query token. It also sees those keys, whatever
            `causal`, `window` and `chunk_size` say.
        mask: A `Mask`, which hides keys besides those that the other options hide.
        bias: `[batch | 1, heads | 1, tokens | 1, keys | 1]` in float32, or in q's dtype if that has 16
            bits. Added to the scores.
        distance_bias: float32 `[heads, 2 * R + 1]`. Adds column R + clamp(j - p, -R, R). See `t5_bias`.
        query_distance_bias: `[..., heads, E]`, in place of `bias`. Adds column p - j, where 0 <= p - j < E.
        variant: A `Variant` of the spec, called with its arguments. It acts on the biased scores.
        dropout: The chance that a weight is dropped, up to 0.999. The others are divided by 1 - dropout.
        dropout_seed: One int64, which decides the weights to drop. By default torch's generator draws it.
        cu_seqlens_q: `[batch + 1]` offsets of ragged queries. Rows outside them are 0, but are left
            as they are in `out`.
        cu_seqlens_k: `[batch + 1]` offsets of ragged keys.
        max_seqlen_q: The longest length in `cu_seqlens_q`: a hint, which guides the choice of kernels.
        q_lens: `[batch]`. How many leading queries of each sequence are real; the others see no key.
        kv_starts: `[batch]`. Each sequence's first key, for left padding.
        kv_lens: `[batch]`. Each sequence's number of keys.
        q_scale: For an 8-bit q, positive float32: one value, `[heads]` or `[kv_heads]`, or either of those
            for each sequence. real = stored * scale.
        k_scale: Likewise, by KV head.
        v_scale: Likewise.
        sage: For an 8-bit q, finer scales, which multiply with those above. See `sage_quantize`.
        out_dtype: For an 8-bit q: bfloat16, which is the default, or float16; or, to quantise the result,
            float8_e4m3fn, or uint8 or float4_e2m1fn_x2 for NVFP4.
        out_scale: One positive float32, for a quantised result.
        out_block_scales: For an NVFP4 result: `[..., heads, dim_v / 16]`, to be filled.
        fast_fp8: For an 8-bit q, allows faster kernels that lose accuracy over long sequences.
        skip_softmax: A factor, or one for the prefill and one for the decode kernel. A tile of keys is left
            out if no weight in it reaches factor / Lk of its row's largest so far. 0 or None skips nothing.
        skip_counts: int64 `[2]`, to which the tiles met and the tiles skipped are added.
        return_softmax: "lse" for the natural log-sum-exp, float32 `[..., heads]`; "stats" for the row maximum
            and the sum, `[..., heads, 2]`.
        batch_invariant: Makes a sequence's bits independent of the rest of the batch, at a cost in speed.
        out: Where to write the result.
        softmax_out: With `return_softmax`, where to write that. Rows outside `cu_seqlens_q` are written too.
        workspace: Contiguous scratch memory of at least `workspace_size` bytes. By default torch's allocator
            lends it.
        backend: Forces "blackwell", "hopper" or "portable" kernels.

    Returns:
        `out`, shaped as `q` with v's head size, or `(out, softmax)` with `return_softmax`.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        BadValueError: An earlier call met a bad value on the device. Nothing was launched.
        NoKernelError: The library has no kernel for the call.
    """


class Options(TypedDict, total=False):
    """Those that the packed forms pass on."""

    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    chunk_size: int | None
    key_ranges: Tensor | None
    mask: Mask | None
    bias: Tensor | None
    distance_bias: Tensor | None
    query_distance_bias: Tensor | None
    variant: BoundVariant | None
    dropout: float | None
    dropout_seed: Tensor | None
    max_seqlen_q: int | None
    q_lens: Tensor | None
    kv_starts: Tensor | None
    kv_lens: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    sage: SageScales | None
    out_scale: Tensor | None
    out_block_scales: Tensor | None
    fast_fp8: bool
    skip_softmax: Factors | None
    skip_counts: Tensor | None
    return_softmax: Softmax | None
    batch_invariant: bool
    softmax_out: Tensor | None
    workspace: Tensor | None
    backend: Backend | None


_OPTIONS = frozenset(Options.__annotations__)


def attention_qkv(
    qkv: Tensor,
    *,
    kv_heads: int | None = None,
    cu_seqlens: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: "Unpack[Options]",
) -> Result:
    """`attention` on queries, keys and values that share one tensor. Nothing is copied.

    Args:
        qkv: `[..., 3, heads, dim]`, or `[..., heads + 2 * kv_heads, dim]` with `kv_heads`. The leading shape
            is `[batch, tokens]`, or `[tokens]` with `cu_seqlens`.
        kv_heads: The number of key heads, which follow the query heads and come before the value heads.
        cu_seqlens: `[batch + 1]` offsets of ragged sequences.
        out_dtype: As in `attention`.
        out: Likewise.
        **options: The other options of `attention`.
    """
    ragged = cu_seqlens is not None
    if kv_heads is None:
        *leading, _, heads, dim = stacked_shape("qkv", qkv, 3, ragged)
    else:
        if not isinstance(kv_heads, int) or isinstance(kv_heads, bool) or kv_heads < 1:
            raise ValueError(f"kv_heads must be a positive int, got {kv_heads!r}")
        shape = require_tensor("qkv", qkv).shape
        if len(shape) != (3 if ragged else 4) or shape[-2] < 3 * kv_heads:
            refuse_shape("qkv", qkv, ragged, f"heads + 2 * {kv_heads}, dim")
        *leading, heads, dim = shape
        heads -= 2 * kv_heads
    if (owns_out := out is None) and _is_any_autocast_enabled():
        (qkv,) = _autocast(qkv)
    if out is None:
        out = new_output(qkv, (*leading, heads), dim, out_dtype)
    elif out_dtype is not None:
        require_out_dtype(out, out_dtype)
    arguments = {"q": qkv, "out": out, "layout": _PACKED_QKV, "packed_kv_heads": kv_heads or 0}
    return attend(arguments, owns_out, _with_offsets("attention_qkv", options, cu_seqlens, cu_seqlens))


def attention_kv(
    q: Tensor,
    kv: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    **options: "Unpack[Options]",
) -> Result:
    """`attention` on keys and values that share one tensor. Nothing is copied.

    Args:
        q: As in `attention`.
        kv: `[batch, tokens, 2, kv_heads, dim]`, or `[tokens, 2, kv_heads, dim]` with `cu_seqlens_k`.
        cu_seqlens_q: `[batch + 1]` offsets of ragged queries.
        cu_seqlens_k: `[batch + 1]` offsets of ragged keys.
        out_dtype: As in `attention`.
        out: Likewise.
        **options: The other options of `attention`.
    """
    stacked_shape("kv", kv, 2, cu_seqlens_k is not None)
    if (owns_out := out is None) and _is_any_autocast_enabled():
        q, kv = _autocast(q, kv)
    if out is None or out_dtype is not None:
        out = checked_output(q, "kv", kv, out, out_dtype)
    arguments = {"q": q, "k": kv, "out": out, "layout": _CONTIGUOUS_Q_KV}
    return attend(arguments, owns_out, _with_offsets("attention_kv", options, cu_seqlens_q, cu_seqlens_k))


def _autocast(*inputs: Tensor) -> tuple[Tensor, ...]:
    """Those in float32 take the 16-bit dtype of the others, or else autocast's. The rest are left alone."""
    if not all(isinstance(x, Tensor) for x in inputs):
        return inputs  # The call is about to be refused.
    device = "cuda" if inputs[0].is_meta else inputs[0].device.type
    if not torch.is_autocast_enabled(device):
        return inputs
    dtype = [*[x.dtype for x in inputs if x.element_size() == 2], torch.get_autocast_dtype(device)][0]
    return tuple(x.to(dtype) if x.dtype == torch.float32 else x for x in inputs)


def _with_offsets(function: str, options: Any, of_q: Tensor | None, of_k: Tensor | None) -> Any:
    for name in options:
        if name not in _OPTIONS:
            refuse_keyword(function, name)
    if of_q is not None or of_k is not None:
        options.update(cu_seqlens_q=of_q, cu_seqlens_k=of_k)
    return options
