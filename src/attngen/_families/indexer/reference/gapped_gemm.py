"""The block-scaled FP8 matrix product, in float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._core.checks import expect, expect_device, expect_tensors
from attngen._core.formats import FP8
from attngen._families.indexer.reference.checks import expect_own_memory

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
    expect_tensors(a=a, a_scales=a_scales, b=b, b_scales=b_scales)
    expect("a", a, (FP8,), ("m", "k"))
    m, k = a.shape
    if k == 0 or k % 16:
        raise ValueError(f"a must have a k that is a positive multiple of 16, got {k}")
    expect("b", b, (FP8,), ("n", k))
    n, blocks = b.shape[0], -(-k // BLOCK)
    expect("a_scales", a_scales, (torch.float32,), (m, blocks))
    expect("b_scales", b_scales, (torch.float32,), (-(-n // BLOCK), blocks), (n, blocks))
    left, gap, right = checked_splits(head_splits, n)
    if out is None:
        out = new_output(a, n, left, gap, right)
    expect("out", out, (torch.bfloat16, torch.float32, torch.float64), (m, n + n // (left + right) * gap))
    expect_device(a.device, a_scales=a_scales, b=b, b_scales=b_scales, out=out)
    expect_own_memory("out", out, a=a, a_scales=a_scales, b=b, b_scales=b_scales)

    if len(b_scales) != n:
        b_scales = b_scales.repeat_interleave(BLOCK, 0)[:n]
    columns = torch.arange(n, device=a.device)
    product = dequantized(a, a_scales) @ dequantized(b, b_scales).T
    out[:, columns + gap * ((columns + right) // (left + right))] = product.to(out.dtype)
    return out


def dequantized(values: Tensor, row_scales: Tensor) -> Tensor:
    return values.double() * row_scales.repeat_interleave(BLOCK, 1)[:, : values.shape[1]]


def checked_splits(head_splits: Sequence[int] | None, n: int) -> tuple[int, int, int]:
    """Without heads, each column counts as one that has no gap."""
    if head_splits is None:
        return 1, 0, 0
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


def new_output(a: Tensor, n: int, left: int, gap: int, right: int) -> Tensor:
    allocate = a.new_zeros if gap else a.new_empty
    return allocate((a.shape[0], n + n // (left + right) * gap), dtype=torch.bfloat16)
