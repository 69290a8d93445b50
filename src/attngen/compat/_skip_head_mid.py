"""DeepGEMM's matrix product that skips the middle of each head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._families.indexer.gapped_gemm import gapped_gemm
from attngen._families.indexer.reference.gapped_gemm import BLOCK

_RECIPES = ((1, BLOCK, BLOCK), (1, 1, BLOCK))


def fp8_gemm_nt_skip_head_mid(
    a: tuple[Tensor, Tensor],
    b: tuple[Tensor, Tensor],
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`attngen.indexer.gapped_gemm` into `d`.

    `compiled_dims` and `disable_ue8m0_cast` have no effect: nothing is compiled, and no scale is rounded.
    """
    a_values, a_scales = _operand("a", a)
    b_values, b_scales = _operand("b", b)
    if recipe is None:
        recipe = (1, 1 if b[1].dtype == torch.int32 else BLOCK, BLOCK)
    if tuple(recipe) not in _RECIPES:
        raise ValueError(f"recipe must be {_RECIPES[0]} or {_RECIPES[1]}, got {recipe}")
    if (rows := -(-b_values.shape[0] // recipe[1])) != b_scales.shape[0]:
        raise ValueError(f"b must have {rows} rows of scales under recipe {recipe}, got {b_scales.shape[0]}")
    gapped_gemm(a_values, a_scales, b_values, b_scales, head_splits=head_splits, out=d)


def _operand(name: str, pair: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Values with contiguous rows, and float32 scales."""
    is_pair = isinstance(pair, Sequence) and len(pair) == 2
    if not is_pair or not all(isinstance(x, Tensor) and x.ndim == 2 for x in pair):
        raise ValueError(f"{name} must be a pair of matrices, (values, scales)")
    values, scales = pair
    if scales.dtype == torch.int32:  # four exponents each, the first in the low byte
        shifts = torch.arange(0, 32, 8, device=scales.device)
        exponents = (scales[..., None] >> shifts & 0xFF).flatten(1)[:, : -(-values.shape[1] // BLOCK)]
        scales = (exponents - 127).float().exp2()
    return values if values.stride(1) == 1 else values.contiguous(), scales
