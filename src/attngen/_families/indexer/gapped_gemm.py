"""The block-scaled FP8 matrix product that leaves a gap in each head."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.old_operation import Operation
from attngen._families.indexer.reference import gapped_gemm as reference


class _Arguments(NamedTuple):
    """In the order of templates/binding/gapped_gemm.cpp."""

    a: Tensor
    a_scales: Tensor
    b: Tensor
    b_scales: Tensor
    out: Tensor
    left: int
    gap: int
    right: int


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
    for name, operand, axes in (("a", a, "[m, k]"), ("b", b, "[n, k]")):
        if require_tensor(name, operand).ndim != 2:
            raise ValueError(f"{name} must have shape {axes}, got {list(operand.shape)}")
    splits = reference.checked_splits(head_splits, b.shape[0])
    if out is None:
        out = reference.new_output(a, b.shape[0], *splits)
    _GAPPED_GEMM.run((a, a_scales, b, b_scales, out, *splits), backend=backend)
    return out


def _on_cpu(arguments: _Arguments) -> None:
    a, a_scales, b, b_scales, out, *splits = arguments
    reference.gapped_gemm(a, a_scales, b, b_scales, head_splits=splits, out=out)


_GAPPED_GEMM = Operation("gapped_gemm", _Arguments, writes=("out",), on_cpu=_on_cpu)
