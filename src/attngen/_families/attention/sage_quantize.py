"""Quantises q, k and v for attention with Sage scales."""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.formats import FP8
from attngen._core.old_operation import Operation
from attngen._families.attention.reference import sage_quantize as twin
from attngen._families.attention.sage_scales import SageScales, mark_as_codes

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_starts", "kv_lens")
_RESULTS = ("q_out", "k_out", "v_out", "q_scales", "k_scales", "v_scales")


class Arguments(NamedTuple):
    """In the order of templates/binding/sage_quantize.cpp."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_out: Tensor
    k_out: Tensor
    v_out: Tensor
    q_scales: Tensor
    k_scales: Tensor
    v_scales: Tensor
    q_block: int
    k_block: int
    smooth_k: bool
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    q_lens: Tensor | None
    kv_starts: Tensor | None
    kv_lens: Tensor | None


def sage_quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dtype: torch.dtype = torch.int8,
    block_size: tuple[int, int] = (64, 64),
    smooth_k: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    workspace: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, SageScales]:
    """Quantises q and k with a scale for each head and block of tokens, and v with one for each channel.

    Args:
        q: float16 or bfloat16, shaped as in `attention`. Head sizes are multiples of 16, up to 256.
        k: Likewise.
        v: Likewise. It becomes float8_e4m3fn.
        dtype: What q and k become: int8 or float8_e4m3fn.
        block_size: The tokens that share a scale in q, and in k. Requests never share one: a ragged
            tensor's blocks start anew with each, and their scales are stored for each token.
        smooth_k: First takes each sequence's mean key off its keys, which keeps more of what tells them
            apart. All scores of a query then move alike. That leaves its output as it is, but not its LSE,
            and `attention` then refuses `softcap`, `sinks` and a variant that transforms scores.
        workspace: As in `attention`.

    The offsets and lengths are those of the `attention` call. Tokens that they leave out are not read, and
    are 0 in the results. A request with a bad one is reported, and its scales of v are NaN.

    Returns:
        The new q, k and v, and their scales, which `attention` takes as `sage`.

    Raises:
        ValueError: An argument is wrong. Nothing was launched.
        BadValueError: An earlier call met a bad value on the device.
        NoKernelError: The library has no kernel for the call.
    """
    twin.check_arguments(q, k, v, dtype, block_size)
    batch = (
        len(q) if cu_seqlens_q is None else max(require_tensor("cu_seqlens_q", cu_seqlens_q).numel() - 1, 0)
    )
    stored = (
        q.new_empty(q.shape, dtype=dtype),
        k.new_empty(k.shape, dtype=dtype),
        v.new_empty(v.shape, dtype=FP8),
    )
    q_block, k_block = twin.stored_block(q, block_size[0]), twin.stored_block(k, block_size[1])
    scales = (
        _new_token_scales(q, q_block),
        _new_token_scales(k, k_block),
        v.new_empty(batch, *v.shape[-2:], dtype=torch.float32),
    )
    lengths = cu_seqlens_q, cu_seqlens_k, q_lens, kv_starts, kv_lens
    SAGE_QUANTIZE.run(Arguments(q, k, v, *stored, *scales, *block_size, smooth_k, *lengths), workspace)
    mark_as_codes(stored[0])
    return *stored, SageScales(*scales, (q_block, k_block), bool(smooth_k))


def _new_token_scales(x: Tensor, block: int) -> Tensor:
    *batch, tokens, heads, _ = x.shape
    return x.new_empty(*batch, heads, (tokens + block - 1) // block, dtype=torch.float32)


def _on_cpu(arguments: Arguments) -> None:
    *stored, scales = twin.sage_quantize(
        *arguments[:3],
        dtype=arguments.q_out.dtype,
        block_size=(arguments.q_block, arguments.k_block),
        smooth_k=arguments.smooth_k,
        **{name: getattr(arguments, name) for name in _LENGTHS},
    )
    for name, result in zip(_RESULTS, (*stored, *scales[:3]), strict=True):
        getattr(arguments, name).copy_(result)


SAGE_QUANTIZE = Operation("sage_quantize", Arguments, writes=_RESULTS, on_cpu=_on_cpu)
