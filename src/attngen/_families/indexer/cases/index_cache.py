"""Checks the kernel of the indexer's quantize, append and gather. It must give the reference's very bytes."""

import itertools
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.verifying.twins import Arena, expect_kernel, expect_same_bytes, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen._families.indexer.reference.formats import WIDE_DIM, Format, channels_per_byte
from attngen.reference import indexer as reference

_CASES = 40
_WIDTH = 6  # of the page table

CHOICES: dict[str, tuple[Any, ...]] = {
    "format": ("fp8", "fp4"),
    "dtype": (torch.float16, torch.bfloat16, torch.float32),
    "dim": (32, 64, 96, 128, 256),
    "page_size": (16, 32, 48, 64),
    "batch": (1, 3, 37),
    "tokens": (1, 2, 29),
    "is_ragged": (False, True),
    "slot_dtype": (None, None, torch.int32, torch.int64),
    "power_of_two": (False, False, True),
}


@dataclass(frozen=True)
class CacheCase:
    format: Format = "fp8"
    dtype: torch.dtype = torch.bfloat16
    dim: int = 128
    page_size: int = 64
    batch: int = 3
    tokens: int = 2
    is_ragged: bool = False
    slot_dtype: torch.dtype | None = None  # of a slot mapping
    power_of_two: bool = False

    def check(self, device: torch.device | str) -> None:
        ours, theirs = (partial(self._run, module) for module in (indexer, reference))
        expect_same_bytes(self, lambda arena: {"arena": arena}, ours, theirs, device)

    def _run(self, module: ModuleType, arena: Arena) -> None:
        def keep(name: str, pair: tuple[Tensor, Tensor]) -> None:
            arena.memory[f"{name} values"] = pair[0].view(torch.uint8).flatten()
            arena.memory[f"{name} scales"] = pair[1].flatten().view(torch.uint8)

        x = arena.normal("x", (self.batch, self.tokens, 3, self.dim + 8), self.dtype)[..., : self.dim]
        x[0, 0, 0] = 0
        x[0, 0, 1] = (torch.arange(self.dim) % 32 * 3 % 49 - 24) / 4  # every tie of FP4
        for rows in (x, x[0], x[:, 0, 1]):
            keep(
                f"{rows.ndim} axes'",
                module.quantize(rows, format=self.format, power_of_two=self.power_of_two),
            )

        pages, slot_bytes = self.batch * _WIDTH + 2, self.dim // channels_per_byte(self.format) + 4
        cache = arena.noise("cache", (pages, 2, self.page_size, 1, slot_bytes), torch.uint8)[:, 1]
        page_table = arena.page_table(self.batch, _WIDTH, pages)
        lengths = torch.randint(_WIDTH * self.page_size + 1, (self.batch,), generator=arena.generator)
        lengths[1::5] = self.tokens // 2  # some of the new tokens come before the first
        k = x[:, :, 1]
        placement = {"page_table": page_table, "kv_lens": arena.indices(lengths)}
        if self.is_ragged:
            counts = torch.randint(self.tokens + 1, (self.batch,), generator=arena.generator)
            k = x.flatten(0, 2)
            offsets = {"cu_seqlens_q": arena.indices(list(itertools.accumulate([1, *counts.tolist()])))}
        else:
            offsets = {}
        if self.slot_dtype:
            slots = torch.randperm(pages * self.page_size, generator=arena.generator)[: k.shape[:-1].numel()]
            slots[2::3] = -1
            placement = {"slot_mapping": arena.indices(slots.view(k.shape[:-1]), self.slot_dtype)}
        module.append(k, cache, **placement, **offsets, power_of_two=self.power_of_two)

        cu_seqlens_k = list(itertools.accumulate([2, *lengths.tolist()]))
        rows_wanted = cu_seqlens_k[-1] + 3
        keep(
            "gathered",
            module.gather(cache, page_table, arena.indices(cu_seqlens_k), rows_wanted, format=self.format),
        )


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, indexer.quantize, {"x": torch.ones(3, 128)})
    for mixture in mixtures(CHOICES, _CASES):
        if mixture["dim"] == WIDE_DIM:
            mixture["format"] = "fp8"
        CacheCase(**mixture).check(device)
