"""Checks a kernel of the gapped matrix product against float64."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen._core.formats import FP8
from attngen._core.verifying.memory import Guarded, filled
from attngen._core.verifying.twins import expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.indexer.gapped_gemm import gapped_gemm
from attngen._families.indexer.reference import gapped_gemm as reference

_CASES, _DEEP_CASES = 48, 8
# A share of the sum of the terms' magnitudes. FP8 wgmma keeps about 14 bits within a block of 128 channels.
_SUM_ERROR = {"hopper": 2**-11, "portable": 2**-19}

CHOICES: dict[str, tuple[Any, ...]] = {
    "m": (1, 63, 128, 193, 700),
    "k": (16, 128, 272, 512, 640, 1552),
    "splits": (
        (128, 64, 128),
        (128, 64, 128),
        (64, 8, 0),
        (0, 64, 192),
        (96, 32, 64),
        (5, 3, 2),
        (64, 1, 64),
        (41, 0, 0),
    ),
    "heads": (1, 3, 8, 77),
    "dtype": (torch.bfloat16, torch.bfloat16, torch.float32),
    "column_scales": (False, False, True),
    "transposed_scales": (False, True),
    "small_integers": (False, True),
}
# These fill the card, and so reach Hopper's pairs of blocks.
_DEEP_CHOICES: dict[str, tuple[Any, ...]] = {
    "m": (2100, 2441),
    "k": (528, 1152),
    "splits": ((128, 64, 128), (64, 8, 128), (131, 3, 70)),
    "heads": (13, 17),
    "column_scales": (False,),
}


@dataclass(frozen=True)
class GemmCase:
    m: int = 128
    k: int = 512
    splits: tuple[int, int, int] = (128, 64, 128)
    heads: int = 3
    dtype: torch.dtype = torch.bfloat16
    column_scales: bool = False
    transposed_scales: bool = False
    small_integers: bool = False  # with powers of two for scales, so that every sum is exact

    def operands(self, device: torch.device | str) -> dict[str, Any]:
        n = self.heads * (self.splits[0] + self.splits[2])
        scale_rows = n if self.column_scales else math.ceil(n / reference.BLOCK)
        return {
            "a": self._values(self.m, device),
            "a_scales": self._scales(self.m, device),
            "b": self._values(n, device),
            "b_scales": self._scales(scale_rows, device),
        }

    def _values(self, rows: int, device: torch.device | str) -> Tensor:
        """NaN lies all around them."""
        normal = torch.randn(rows, self.k, device=device)
        values = normal.round().clamp(-3, 3) if self.small_integers else normal
        return filled(normal.shape, FP8, torch.device(device), math.nan, spare=16).copy_(values)

    def _scales(self, rows: int, device: torch.device | str) -> Tensor:
        exponents = torch.randn(rows, math.ceil(self.k / reference.BLOCK), device=device).clamp(-2, 2)
        scales = (exponents.round() if self.small_integers else exponents).exp2()
        return scales.T.contiguous().T if self.transposed_scales else scales

    def check(self, device: torch.device | str, backend: Any) -> None:
        torch.manual_seed(0)
        operands = self.operands(device)
        shape = (self.m, self.heads * sum(self.splits))
        out = Guarded(shape, self.dtype, torch.device(device), gaps=True)
        gapped_gemm(**operands, head_splits=self.splits, out=out.tensor, backend=backend)

        def in_float64(**tensors: Tensor) -> Tensor:
            result = torch.full(shape, math.nan, dtype=torch.float64, device=device)
            return reference.gapped_gemm(**operands | tensors, head_splits=self.splits, out=result)

        exact = in_float64()
        bound = exact.abs() * torch.finfo(self.dtype).eps / 2
        if not self.small_integers:
            bound += _SUM_ERROR[backend] * in_float64(**{x: operands[x].float().abs().to(FP8) for x in "ab"})
        is_right = torch.where(exact.isnan(), out.tensor.isnan(), (out.tensor - exact).abs() <= bound)
        if len(wrong := (~is_right).nonzero()):
            at = tuple(wrong[0].tolist())
            raise Mismatch(
                f"{self}\n  {len(wrong)} differ. {at} is {out.tensor[at]}, not {exact[at]} within {bound[at]}"
            )
        if not out.guards_hold():
            raise Mismatch(f"{self}\n  wrote outside out")


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, gapped_gemm, GemmCase().operands("cpu") | {"backend": kernel["backend"]})
    for mixture in mixtures(CHOICES, _CASES):
        GemmCase(**mixture).check(device, kernel["backend"])
    for mixture in mixtures(CHOICES | _DEEP_CHOICES, _DEEP_CASES):
        GemmCase(**mixture).check(device, kernel["backend"])
