"""Checks a merge kernel against float64. It computes in float32, and rounds once to the output's dtype."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen import reference
from attngen._core.verifying.memory import Guarded
from attngen._core.verifying.twins import expect_close, expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.attention.merge import merge

_FLOAT32_STEPS = 8  # roundings allowed for each part
_CASES = 30

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.float16, torch.bfloat16, torch.float32),
    "rows": ((1, 1), (37, 3), (2, 5, 7)),
    "dim": (8, 40, 128, 256, 520),
    "parts": (1, 2, 3, 16, 40),
    "stats": (False, True),
    "stacked": (False, True),
    "target": ("new", "in_place", torch.float16, torch.bfloat16, torch.float32),
}


@dataclass(frozen=True)
class MergeCase:
    dtype: torch.dtype = torch.bfloat16
    rows: tuple[int, ...] = (37, 3)
    dim: int = 128
    parts: int = 2
    stats: bool = False
    stacked: bool = False
    target: str | torch.dtype = "new"  # or the dtype of an `out` to fill

    def parts_on(self, device: torch.device | str) -> tuple[Tensor, Tensor]:
        """A third of the rows are empty, with NaN for output. The softmaxes are head-major."""
        generator, shape = torch.Generator().manual_seed(0), (self.parts, *self.rows)
        outs = torch.randn((*shape, self.dim + 8), generator=generator).to(self.dtype)
        maxima = 3 * torch.randn(shape, generator=generator) + 300 * torch.randn(
            self.rows, generator=generator
        )
        sums = 1 + 100 * torch.rand(shape, generator=generator)
        empty = torch.rand(shape, generator=generator) < 1 / 3
        outs[empty], maxima[empty], sums[empty] = math.nan, -math.inf, 0
        softmaxes = torch.stack([maxima, sums], -1) if self.stats else maxima
        return outs.to(device)[..., : self.dim], softmaxes.mT.contiguous().to(device).mT

    def check(self, device: torch.device | str) -> None:
        outs, softmaxes = self.parts_on(device)
        largest = float(outs.nan_to_num(0).abs().max())
        expected = reference.merge(outs.cpu().double(), softmaxes.cpu().double())
        targets, guarded = {}, None
        if self.target == "in_place":
            targets = {"out": outs[-1], "softmax_out": softmaxes[-1]}
        elif isinstance(self.target, torch.dtype):
            guarded = Guarded(outs.shape[1:], self.target, torch.device(device), gaps=True)
            targets = {"out": guarded.tensor}
        found = merge(outs, softmaxes, **targets) if self.stacked else merge([*outs], [*softmaxes], **targets)

        if guarded and not guarded.guards_hold():
            raise Mismatch(f"{self}\n  bytes around out were written")
        noise = _FLOAT32_STEPS * self.parts * torch.finfo(torch.float32).eps
        rounding = torch.finfo(found[0].dtype).eps / 2
        expect_close(self, "out", found[0].double(), expected[0], rtol=rounding, atol=noise * largest)
        expect_close(self, "softmax", found[1].double(), expected[1], rtol=noise, atol=noise)


def _check_running_result(stats: bool, device: torch.device | str) -> None:
    """A float32 result takes in a 16-bit part, in place."""
    case = MergeCase(stats=stats)
    outs, softmaxes = case.parts_on(device)
    running = outs[0].float()
    expected = reference.merge(outs.cpu().double(), softmaxes.cpu().double())
    found = merge([running, outs[1]], [*softmaxes], out=running, softmax_out=softmaxes[0])
    noise = _FLOAT32_STEPS * case.parts * torch.finfo(torch.float32).eps
    largest = float(outs.nan_to_num(0).abs().max())
    expect_close(case, "running out", found[0].double(), expected[0], rtol=noise, atol=noise * largest)
    expect_close(case, "running softmax", found[1].double(), expected[1], rtol=noise, atol=noise)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    outs, softmaxes = MergeCase().parts_on("cpu")
    expect_kernel(kernel, merge, {"outs": outs, "softmaxes": softmaxes})
    for mixture in mixtures(CHOICES, _CASES):
        MergeCase(**mixture).check(device)
    for stats in (False, True):
        _check_running_result(stats, device)
