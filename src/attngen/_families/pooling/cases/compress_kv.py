"""Checks the compress_kv kernel over a few steps. Its state must have the reference's bits, its rows must lie
within their rounding of the reference's, and a quantised cache must hold those very rows.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import attngen
from attngen._core.declared import checked
from attngen._core.verifying.twins import Arena, expect_close, expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.mla.reference.v4_rows import ScalesAfter
from attngen._families.pooling.reference import compress_kv as reference
from attngen_families.pooling.compress_kv import CompressKv

_CASES, _PAGE_SIZE, _STRAY_ROWS = 36, 16, 2
_GROUP_STEPS = ((2.5, 0.25, 1), (0, 1, 0.5), (1.25, 3, 0))  # new tokens of each step and sequence, in groups

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.bfloat16, torch.float32, torch.float16),
    "ratio": (4, 128, 1, 2, 16, 21),
    "overlap": (False, True),
    "gates": ("biased", "plain", None),
    "row": (
        (512, 584),
        (512, 528),
        (512, 288),
        (128, 132),
        (128, 68),
        (256, 260),
        (96, 100),
        (32, 20),
        (264, 0),
        (8, 0),
    ),
    "scales_after": ("row", "page"),
    "power_of_two": (False, True),
    "ragged": (True, True, False),
    "rewind": (0, 3),
    "norm": ("weighted", "plain", None),
    "rope": ("last pairs", "first halves", None),
    "has_out": (True, False),
}


@dataclass(frozen=True)
class CompressCase:
    dtype: torch.dtype = torch.bfloat16
    ratio: int = 4
    overlap: bool = True
    gates: str | None = "biased"
    row: tuple[int, int] = (512, 584)  # its channels, and its bytes if it is quantised
    scales_after: ScalesAfter = "page"  # where there is a choice
    power_of_two: bool = False  # likewise
    ragged: bool = True
    rewind: int = 0  # so many tokens are taken back after each step
    norm: str | None = "weighted"
    rope: str | None = "last pairs"
    has_out: bool = False

    def check(self, device: torch.device | str) -> None:
        plain, found, expected = replace(self, row=(self.row[0], 0)), Arena(device), Arena("cpu")
        steps, wanted = plain.steps(found), plain.steps(expected)
        for step, twin in zip(steps, wanted, strict=True):
            attngen.compress_kv(**step)
            reference.compress_kv(**twin)
            for name in ("cache", "out")[: 1 + self.has_out]:
                # Float32 sums differ by a few of their last places, which may decide a rounding.
                tolerances = {"rtol": torch.finfo(step[name].dtype).eps, "atol": 2e-5}
                expect_close(self, name, step[name], twin[name], equal_nan=True, **tolerances)
                twin[name].copy_(step[name])
            self._expect_same_bytes(found, expected)
        if self.row[1]:
            self._check_quantised(device, steps[-1]["cache"][:, :, 0].cpu())

    def steps(self, arena: Arena) -> list[dict[str, Any]]:
        dim, batch = self.row[0], len(_GROUP_STEPS[0])
        width, lengths = dim << self.overlap, [0] * batch
        fixed, steps = self._options(arena, dim, width) | self._pools(arena, batch, dim, width), []
        for number, shares in enumerate(_GROUP_STEPS):
            counts = [int(share * self.ratio) + bool(share) for share in shares]
            counts = counts if self.ragged else [counts[0] + 1] * batch
            offsets = list(accumulate(counts, initial=_STRAY_ROWS))
            tokens = (offsets[-1] + _STRAY_ROWS,) if self.ragged else (batch, counts[0])
            padding = [0, 0, 0] if self.ragged or number else [0, 1, counts[0] + 5]  # before a prompt
            lengths = [
                max(length, 0) + count - less
                for length, count, less in zip(lengths, counts, padding, strict=True)
            ]
            both = self._normal(arena, *tokens, 2 * width).to(self.dtype)
            step = {"values": both[..., :width], "gates": 3 * both[..., width:] if self.gates else None}
            step["kv_lens"] = arena.indices(lengths)
            if self.ragged:
                step["cu_seqlens_q"] = arena.indices(offsets)
            if self.has_out:
                step["out"] = arena.noise(f"out {number}", (*tokens, dim), self.dtype).fill_(torch.nan)
            steps.append(fixed | step)
            lengths = [
                length - self.rewind * (count > self.rewind)
                for length, count in zip(lengths, counts, strict=True)
            ]
        return steps

    def _check_quantised(self, device: torch.device | str, rows: Tensor) -> None:
        """`rows` is the bfloat16 cache of the same steps, with NaN where none was written."""
        found, expected = Arena(device), Arena("cpu")
        steps, twins = (self.steps(arena) for arena in (found, expected))
        for step in steps:
            attngen.compress_kv(**step)
        pages, offsets = rows[..., 0].isfinite().nonzero(as_tuple=True)
        call = checked(CompressKv, reference.as_declared(twins[0]))
        reference.write_rows(call, (pages, offsets), rows[pages, offsets])
        if not len(pages) or not torch.equal(found.memory["cache"].cpu(), expected.memory["cache"]):
            raise Mismatch(f"{self}\n  the cache does not hold the quantised rows")

    def _expect_same_bytes(self, found: Arena, expected: Arena) -> None:
        for name, memory in found.memory.items():
            if not torch.equal(memory.cpu(), expected.memory[name]):
                raise Mismatch(f"{self}\n  {name}, or the memory around it, differs")

    @staticmethod
    def _normal(arena: Arena, *shape: int) -> Tensor:
        return torch.randn(shape, generator=arena.generator).to(arena.device)

    def _options(self, arena: Arena, dim: int, width: int) -> dict[str, Any]:
        options: dict[str, Any] = {"ratio": self.ratio, "overlap": self.overlap, "rewind": self.rewind}
        if self.gates == "biased":
            options["gate_bias"] = self._normal(arena, self.ratio, width)
        if self.norm:
            options |= {
                "norm_eps": 1e-6,
                "norm_weight": self._normal(arena, dim) if self.norm == "weighted" else None,
            }
        if self.rope:
            is_last = self.rope == "last pairs"
            frequencies = min(dim // 4, 32) if is_last else dim // 2 - 1
            angles = 3 * torch.randn(_PAGE_SIZE * self.ratio, frequencies, generator=arena.generator)
            options["rope"] = angles.cos().to(arena.device), angles.sin().to(arena.device)
            options |= {"rope_interleaved": is_last, "rope_start": (dim - 2 * frequencies) * is_last}
        return options

    def _pools(self, arena: Arena, batch: int, dim: int, width: int) -> dict[str, Any]:
        """The state is as small as it may be. The cache draws no random number, so that every format has the
        same steps.
        """
        ring, size = max((self.ratio << self.overlap) - 1 + self.rewind, 1), self.row[1]
        pages, page_size = (1, ring) if self.rewind else (ring, 1)
        shape = batch * pages + 1, page_size, 1, width << bool(self.gates)
        pools: dict[str, Any] = {
            "state": arena.noise("state", shape, torch.float32).fill_(torch.nan),
            "state_page_table": arena.page_table(batch, pages, shape[0]),
            "page_table": arena.page_table(batch, 1, batch + 1),
        }
        apart, shape = Arena(arena.device), (batch + 1, _PAGE_SIZE, 1, size or dim)
        narrow = torch.float16 if dim == 264 else torch.bfloat16
        pools["cache"] = apart.noise("cache", shape, torch.uint8 if size else narrow)
        arena.memory |= apart.memory
        if not size:
            pools["cache"].fill_(torch.nan)
        elif size in (528, 288):
            pools["scales_after"] = self.scales_after
        elif dim < 512:
            pools["power_of_two"] = self.power_of_two
        return pools


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, attngen.compress_kv, CompressCase().steps(Arena("cpu"))[0])
    for case in [CompressCase(), *(CompressCase(**mixture) for mixture in mixtures(CHOICES, _CASES))]:
        case.check(device)
