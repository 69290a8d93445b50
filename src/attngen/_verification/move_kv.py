"""Checks a move_kv kernel. It must leave exactly the bytes that the reference leaves."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen import reference
from attngen._move_kv import move_kv
from attngen.reference._quantize import FP8

from .sampling import Kernel
from .twins import Arena, expect_kernel, expect_same_bytes, mixtures

_KEPT = 3
_CASES = 24

CHOICES: dict[str, tuple[Any, ...]] = {
    # Rows of 16-byte, 4-byte and 1-byte units: plain values, and NVFP4 values with their block scales.
    "rows": (
        ((torch.bfloat16, 128),),
        ((torch.int8, 48),),
        ((torch.uint8, 64), (FP8, 8)),
        ((torch.uint8, 48), (FP8, 6)),
    ),
    "storage": ("separate", "stacked", "head_major", "shared"),
    "drafts": (2, 7, 70),
    "order": ("path", "shuffled"),
    "addressing": ("table", "starts", "ring"),
    "page_size": (1, 3, 16),
    "heads": (1, 3, 8),
}


@dataclass(frozen=True)
class MoveCase:
    rows: tuple[tuple[torch.dtype, int], ...] = ((torch.bfloat16, 128),)  # the dtype and width of each cache
    storage: str = "separate"
    drafts: int = 7
    order: str = "path"
    addressing: str = "table"
    page_size: int = 16
    heads: int = 2
    layers: int = 2
    batch: int = 3

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, move_kv, reference.move_kv, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        width = math.ceil((self.drafts + 20) / self.page_size)
        pages = self.batch * width + 1
        prefixes = torch.randint(
            1000 if self.addressing == "ring" else 15, (self.batch,), generator=arena.generator
        )
        arguments: dict[str, Any] = {
            "caches": [cache for kind in range(len(self.rows)) for cache in self._caches(arena, kind, pages)],
            "page_table": arena.page_table(self.batch, width, pages),
            "prefix_lens": arena.indices(prefixes),
            "accepted": arena.indices(torch.stack([self._accepted(arena, row) for row in range(self.batch)])),
        }
        if self.addressing == "starts":
            arguments["kv_starts"] = arena.indices([(sequence + 5) % 6 for sequence in range(self.batch)])
        if self.addressing == "ring":
            arguments |= {"kept_tokens": _KEPT, "ring_size": _KEPT + self.drafts + 1}
        return arguments

    def _caches(self, arena: Arena, kind: int, pages: int) -> list[Tensor]:
        dtype, width = self.rows[kind]
        name = f"caches of {width} {dtype}"
        if self.storage == "head_major":
            stack = arena.noise(name, (self.layers, pages, 2, self.heads, self.page_size, width), dtype)
            return list(stack.permute(0, 2, 1, 4, 3, 5))
        stack = arena.noise(name, (self.layers, 2, pages, self.page_size, self.heads, width), dtype)
        if self.storage == "stacked":
            return [stack]
        return list(stack.flatten(0, 1)) * (2 if self.storage == "shared" else 1)

    def _accepted(self, arena: Arena, sequence: int) -> Tensor:
        """Nearly all of the first sequence's drafts, so that ranges overlap, and fewer of each later one."""
        drafts = torch.randperm(self.drafts, generator=arena.generator)
        if self.order == "shuffled":
            return drafts.masked_fill(drafts < sequence, -1)
        count = (self.drafts - 1) // (1 + 3 * sequence)
        return torch.cat([drafts[:count].sort().values, torch.full((self.drafts - count,), -1)])


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, move_kv, MoveCase().arguments(Arena("cpu")))
    widest = MoveCase(((torch.int8, 48),), drafts=1024, order="shuffled", layers=1)
    for case in (widest, *(MoveCase(**mixture) for mixture in mixtures(CHOICES, _CASES))):
        case.check(device)
