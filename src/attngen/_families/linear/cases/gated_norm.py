"""Checks the kernel of the gated norm against float64."""

from dataclasses import dataclass
from typing import Any

import torch

from attngen._core.verifying.twins import Arena, expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen._families.linear.cases.layouts import LAYOUTS, expect_same_outcome, laid_out
from attngen._families.linear.norm import gated_norm
from attngen._families.linear.reference import norm as reference

_CASES = 36
_REALS = (torch.bfloat16, torch.float16, torch.float32)

# These leave the kernel on its code for the usual formats.
_USUAL_CHOICES: dict[str, tuple[Any, ...]] = {
    "rows": ((1,), (5,), (3, 2), (2, 1, 3)),
    "group_size": (4, 64, 128, 192, 512, 516, 960, 5120, 16384),
    "groups": (1, 1, 3),
    "dtype": (torch.bfloat16, torch.float16),
    "weight_dtype": (*_REALS, None),
    "gating": ("silu", "sigmoid", "silu first", "sigmoid first", None),
    "eps": (1e-6, 0.5),
    "x_layout": ("dense", "projection"),
    "gate_layout": ("dense", "projection"),
    "out": (None, "projection", "x"),
}
CHOICES = _USUAL_CHOICES | {
    "rows": ((1,), (37,), (3, 2), (2, 3, 2)),
    "group_size": (1, 7, 17, 80, 128, 130, 513, 1024, 2051),
    "dtype": _REALS,
    "gate_dtype": (None, *_REALS),
    "x_layout": LAYOUTS,
    "gate_layout": LAYOUTS,
    "weight_layout": ("dense", "misaligned"),
    "out": (None, "x", "gate", *LAYOUTS),
}


@dataclass(frozen=True)
class NormCase:
    rows: tuple[int, ...] = (3, 2)
    group_size: int = 128
    groups: int = 1
    dtype: torch.dtype = torch.bfloat16
    gate_dtype: torch.dtype | None = None  # None: that of x
    weight_dtype: torch.dtype | None = torch.bfloat16  # None: there is no weight
    gating: str | None = "silu"
    eps: float = 1e-6
    x_layout: str = "dense"
    gate_layout: str = "projection"
    weight_layout: str = "dense"
    out: str | None = None  # a layout, or the argument that is overwritten; None: the call allocates it

    def arguments(self, arena: Arena) -> dict[str, Any]:
        shape = (*self.rows, self.groups * self.group_size)
        given: dict[str, Any] = {"x": laid_out(arena, "x", shape, self.dtype, self.x_layout), "eps": self.eps}
        if self.gating:
            dtype = self.dtype if self.out == "gate" else self.gate_dtype or self.dtype
            given["gate"] = laid_out(arena, "gate", shape, dtype, self.gate_layout)
            given["activation"], given["gates_first"] = self.gating.split()[0], self.gating.endswith("first")
        if self.weight_dtype:
            given["weight"] = laid_out(arena, "weight", shape[-1:], self.weight_dtype, self.weight_layout)
        if self.groups > 1:
            given["group_size"] = self.group_size
        if self.out in LAYOUTS:
            given["out"] = laid_out(arena, "out", shape, self.dtype, self.out)
        elif self.out:
            given["out"] = given.get(self.out)
        return given

    def check(self, device: torch.device | str) -> None:
        expect_same_outcome(self, self.arguments, gated_norm, reference.gated_norm, device)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, gated_norm, NormCase().arguments(Arena("cpu")))
    for choices in (_USUAL_CHOICES, CHOICES):
        for mixture in mixtures(choices, _CASES):
            NormCase(**mixture).check(device)
