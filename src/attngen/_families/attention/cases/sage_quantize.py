"""Checks the Sage quantiser against its twin: bit for bit, unless a mean's rounding comes into it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen._core.declared import checked
from attngen._core.formats import FP8
from attngen._core.page_map import as_bytes
from attngen._core.verifying.twins import expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.reference import sage_quantize as twin
from attngen._families.attention.reference.sage_quantize import new_arguments
from attngen._families.attention.reference.sage_usage import usage
from attngen._families.attention.sage_quantize import sage_quantize
from attngen_families.attention.sage_quantize import SageQuantize

_CASES = 24
_MEAN_ROUNDING = 1e-4  # of a scale
_MOST_FLIPPED = 0.02  # of the codes, each to a neighbour

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.int8, FP8),
    "block_size": ((64, 64), (1, 1), (128, 16), (7, 100), (33, 257), (2**30, 3)),
    "smooth_k": (False, True),
    "source": ("fp16", "bf16"),
    "dims": ((128, 128), (16, 48), (64, 64), (192, 128), (256, 256), (80, 208)),
    "lengths": (((70, 1300),), ((5, 1), (0, 0), (129, 700), (64, 64), (1, 0)), ((3, 9), (2, 2)) * 20),
    "ragged": ((False, False), (True, True), (True, True), (True, False), (False, True)),
    "padded": (False, True),
    "strided": (False, True),
}


@dataclass(frozen=True)
class SageCase:
    dtype: torch.dtype = torch.int8
    block_size: tuple[int, int] = (64, 64)
    smooth_k: bool = False
    source: str = "bf16"
    dims: tuple[int, int] = (128, 128)
    lengths: tuple[tuple[int, int], ...] = ((70, 130),)
    ragged: tuple[bool, bool] = (False, False)
    padded: bool = False
    strided: bool = False

    def call(self, device: torch.device | str) -> Call:
        """An attention call with NaN in unused tokens, a mean in its keys, and a head and a channel of 0."""
        shape = Case(self.lengths, dtype=self.source, heads=4, dim=self.dims[0], dim_v=self.dims[1])
        layout = {"ragged_q": self.ragged[0], "ragged_kv": self.ragged[1]}
        call = Call(shape.but(padded=self.padded, strided=self.strided, **layout), device)
        call.k += torch.linspace(-4, 4, self.dims[0], device=device)
        call.q[..., 1, :] *= 0
        call.v[..., 3] *= 0
        return call

    def arguments(self, call: Call) -> dict[str, Any]:
        names = ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_starts", "kv_lens")
        own = {"dtype": self.dtype, "block_size": self.block_size, "smooth_k": self.smooth_k}
        return (
            {"q": call.q, "k": call.k, "v": call.v} | own | {name: call.options.get(name) for name in names}
        )

    def check(self, device: torch.device | str) -> None:
        call = self.call(device)
        *found, found_scales = sage_quantize(**self.arguments(call))
        *expected, expected_scales = twin.sage_quantize(**self.arguments(call))
        queries, keys = usage(checked(SageQuantize, new_arguments(**self.arguments(call))))
        for index, (name, tokens) in enumerate(zip("qkv", (queries, keys, keys), strict=True)):
            if as_bytes(found[index])[~tokens.used].any():
                raise Mismatch(f"{self}\n  {name}: tokens that are not in use are not 0")
            is_smoothed = name == "k" and self.smooth_k
            scales = getattr(found_scales, name), getattr(expected_scales, name)
            if not torch.allclose(*scales, rtol=_MEAN_ROUNDING * is_smoothed, atol=0):
                raise Mismatch(
                    f"{self}\n  sage.{name} is up to {(scales[0] / scales[1] - 1).abs().max():.3g} off"
                )
            distance = (_ranks(found[index]) - _ranks(expected[index]))[tokens.used].abs()
            if (distance > is_smoothed).any() or distance.sum() > _MOST_FLIPPED * distance.numel():
                raise Mismatch(
                    f"{self}\n  {name}: {int(distance.count_nonzero())} of {distance.numel()} codes differ, "
                    f"by up to {int(distance.max())}"
                )


def _ranks(codes: Tensor) -> Tensor:
    """Neighbouring values differ by 1."""
    if codes.dtype == torch.int8:
        return codes.int()
    bits = as_bytes(codes).int()
    return torch.where(bits < 128, bits, 128 - bits)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, sage_quantize, SageCase().arguments(SageCase().call("cpu")))
    for mixture in mixtures(CHOICES, _CASES):
        SageCase(**mixture).check(device)
