"""Quantises q, k and v for attention with Sage scales."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.attention.reference.sage_quantize import Quantized, fill, new_arguments, results_of
from attngen._families.attention.sage_scales import SageScales
from attngen_families.attention.sage_quantize import SageQuantize

SAGE_QUANTIZE = Operator(SageQuantize, on_cpu=fill)


def _sage_quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dtype: torch.dtype = torch.int8,
    block_size: tuple[int, int] = (64, 64),
    workspace: Tensor | None = None,
    **options: Any,
) -> Quantized:
    arguments = new_arguments(q, k, v, dtype, block_size, **options)
    SAGE_QUANTIZE.run(arguments, workspace)
    return results_of(arguments)


@implemented_by(_sage_quantize)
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
