"""The block-scaled FP8 matrix product that leaves a gap in each head."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from attngen._core.operation import Operator
from attngen._families.indexer.reference import gapped_gemm as reference
from attngen_families.indexer.gapped_gemm import GappedGemm

_GAPPED_GEMM = Operator(GappedGemm, on_cpu=reference.multiply)


def gapped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    *,
    head_splits: Sequence[int] | None = None,
    out: Tensor | None = None,
    backend: Literal["hopper", "portable"] | None = None,
) -> Tensor:
    """Multiplies `a` by the transpose of `b`, and leaves room inside each head of the result.

    Args:
        a: float8_e4m3fn `[m, k]`, where k is a multiple of 16.
        a_scales: float32 `[m, ceil(k / 128)]`, with any strides.
        b: float8_e4m3fn `[n, k]`.
        b_scales: float32 `[ceil(n / 128), ceil(k / 128)]` or `[n, ceil(k / 128)]`, with any strides.
        head_splits: `(left, gap, right)`. Each head of `left + right` columns is written as its left columns,
            `gap` columns that stay as they are, and its right columns. By default there are no gaps.
        out: bfloat16 or float32 `[m, n + gap * heads]`. By default a new bfloat16 tensor, with 0 in the gaps.
        backend: Insist on one back end.

    Returns:
        `out`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    given = reference.product_call(a, a_scales, b, b_scales, head_splits, out)
    _GAPPED_GEMM.run(given, None, backend, ("out",) if out is None else ())
    result: Tensor = given["out"]
    return result
