"""Checks the joining of a prefill's rounds against float64. All of them together round only once."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch

from attngen._core.verifying.memory import Guarded, guards_hold
from attngen._core.verifying.twins import expect_close, mixtures
from attngen._core.verifying.verdicts import Mismatch
from attngen._families.attention.reference.merge import merge
from attngen._families.mla.prefix import ACCUMULATE

_CASES = 12
_FLOAT32_STEPS = 8  # roundings allowed for each round
_STRAY_ROWS = 2  # before and after the sequences' own

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.float16, torch.bfloat16),
    "prefix_lens": ((70,), (30, 0, 1, 65, 32), (3, 0, 1) * 23),
    "count": (16, 32, 200),
    "heads": (1, 5, 33, 130),
    "dim": (128, 8, 40, 264),
    "has_out": (False, True),
}


@dataclass(frozen=True)
class AccumulateCase:
    latent_dtype: torch.dtype
    dtype: torch.dtype
    prefix_lens: tuple[int, ...]
    count: int
    heads: int
    dim: int
    has_out: bool

    def check(self, device: torch.device | str) -> None:
        offsets = list(accumulate((1 + i % 2 for i in range(len(self.prefix_lens))), initial=_STRAY_ROWS))
        starts, rows = range(0, sum(self.prefix_lens), self.count), (offsets[-1] + _STRAY_ROWS, self.heads)
        generator, shape = torch.Generator().manual_seed(0), (1 + len(starts), *rows)
        parts = torch.randn((*shape, self.dim), generator=generator).to(self.dtype)
        stats = 1 + 5 * torch.rand((*shape, 2), generator=generator)
        is_met = torch.zeros(shape[:2], dtype=torch.bool)
        is_met[0] = True
        for (first, last), (begin, end) in zip(
            pairwise(offsets), pairwise(accumulate(self.prefix_lens, initial=0)), strict=True
        ):
            is_met[1 + begin // self.count : 2 + (end - 1) // self.count, first:last] = begin < end
        expected, expected_stats = merge(parts.double(), stats.double() * is_met[..., None, None])
        largest = float(parts.abs().max())
        parts[~is_met] = stats[~is_met] = math.nan

        dtypes = {"running": self.dtype, "wide": torch.float32, "out": self.dtype}
        guarded = {
            name: Guarded((*rows, self.dim), dtype, torch.device(device), gaps=True)
            for name, dtype in dtypes.items()
        }
        parts, stats = parts.to(device), stats.to(device)
        given: dict[str, Any] = {
            "latent": parts.new_empty(1, dtype=self.latent_dtype),
            "prefix_lens": parts.new_tensor(self.prefix_lens, dtype=torch.int32),
            "cu_seqlens_q": parts.new_tensor(offsets, dtype=torch.int32),
            "count": self.count,
            "running": guarded["running"].tensor.copy_(parts[0]),
            "stats": stats[0].clone(),
            "wide": guarded["wide"].tensor,
        }
        for start, part, part_stats in zip(starts, parts[1:], stats[1:], strict=True):
            if self.has_out and start == starts[-1]:
                given["out"] = guarded["out"].tensor
            ACCUMULATE.run({"part": part, "part_stats": part_stats, "start": start} | given)

        if not guards_hold(guarded.values()):
            raise Mismatch(f"{self}\n  bytes around a result were written")
        noise = _FLOAT32_STEPS * len(parts) * torch.finfo(torch.float32).eps
        found, rounding = given.get("out", given["running"]).double(), torch.finfo(self.dtype).eps / 2
        expect_close(self, "out", found, expected, rtol=rounding, atol=noise * largest)
        expect_close(self, "stats", given["stats"].double(), expected_stats, rtol=noise, atol=noise)


def accumulate_cases(latent_dtype: torch.dtype) -> list[AccumulateCase]:
    return [AccumulateCase(latent_dtype, **mixture) for mixture in mixtures(CHOICES, _CASES)]
