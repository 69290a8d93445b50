"""The block-scaled FP8 matrix product, in float64."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import expect, require_tensor
from attngen._core.declared import checked
from attngen_families.indexer.gapped_gemm import GappedGemm

BLOCK = 128


def gapped_gemm(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    *,
    head_splits: Sequence[int] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `attngen.indexer.gapped_gemm`. `out` may also be float64."""
    return multiply(**product_call(**locals()))


def product_call(
    a: Tensor,
    a_scales: Tensor,
    b: Tensor,
    b_scales: Tensor,
    head_splits: Sequence[int] | None,
    out: Tensor | None,
) -> Arguments:
    """With the default of `out` filled in."""
    for name, operand, axes in (("a", a, "[m, k]"), ("b", b, "[n, k]")):
        if not isinstance(operand, Tensor) or operand.ndim != 2:
            raise ValueError(
                f"{name} must have shape {axes}, got {list(require_tensor(name, operand).shape)}"
            )
    given: Arguments = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales, "out": out}
    gap_columns = 0
    if head_splits is not None:
        given["left"], given["gap"], given["right"] = left, gap, right = _checked_splits(
            head_splits, b.shape[0]
        )
        gap_columns = b.shape[0] // (left + right) * gap
    if out is None:
        allocate = a.new_zeros if gap_columns else a.new_empty
        given["out"] = allocate((a.shape[0], b.shape[0] + gap_columns), dtype=torch.bfloat16)
    return given


def multiply(**arguments: Any) -> Tensor:
    call = checked(GappedGemm, arguments)
    a, a_scales, b, b_scales, out = call.a, call.a_scales, call.b, call.b_scales, call.out
    m, n, k, gap, right = call.size.m, call.size.n, call.size.k, call.gap, call.right
    head = call.left + right or 1  # without heads, each column counts as one that has no gap
    if k == 0 or k % 16:
        raise ValueError(f"a must have a k that is a positive multiple of 16, got {k}")
    blocks = -(-k // BLOCK)
    expect("a_scales", a_scales, (a_scales.dtype,), (m, blocks))
    expect("b_scales", b_scales, (b_scales.dtype,), (-(-n // BLOCK), blocks), (n, blocks))
    expect("out", out, (out.dtype,), (m, n + n // head * gap))

    if len(b_scales) != n:
        b_scales = b_scales.repeat_interleave(BLOCK, 0)[:n]
    columns = torch.arange(n, device=a.device)
    product = dequantized(a, a_scales) @ dequantized(b, b_scales).T
    out[:, columns + gap * ((columns + right) // head)] = product.to(out.dtype)
    return out


def dequantized(values: Tensor, row_scales: Tensor) -> Tensor:
    return values.double() * row_scales.repeat_interleave(BLOCK, 1)[:, : values.shape[1]]


def _checked_splits(head_splits: Sequence[int], n: int) -> tuple[int, int, int]:
    if not isinstance(head_splits, Sequence) or not all(
        isinstance(x, int | torch.SymInt) and not isinstance(x, bool) for x in head_splits
    ):
        raise TypeError(f"head_splits must be three integers, (left, gap, right), got {head_splits!r}")
    if len(head_splits) != 3 or min(head_splits) < 0 or head_splits[0] + head_splits[2] == 0:
        raise ValueError(
            f"head_splits must be sizes (left, gap, right) with left + right above 0, got {head_splits}"
        )
    left, gap, right = head_splits
    if n % (left + right):
        raise ValueError(
            f"head_splits must have a left + right that divides the {n} rows of b, got {left + right}"
        )
    return left, gap, right
