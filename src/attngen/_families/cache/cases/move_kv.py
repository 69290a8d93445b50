"""Checks the kernel of move_kv and compact_kv. It must leave exactly the bytes that the reference leaves."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen import reference
from attngen._core.formats import E5M2, FP8
from attngen._core.verifying.twins import Arena, expect_kernel, expect_same_bytes, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen._families.cache.compact_kv import compact_kv
from attngen._families.cache.move_kv import move_kv

_KEPT = 3
_LAST_START = 5
_PREFIXES = 15  # are shorter than this, except in a ring
_CASES = 24

_CACHE_CHOICES: dict[str, tuple[Any, ...]] = {
    # Rows of 16-byte, 4-byte and 1-byte units: plain values, and NVFP4 values with their block scales.
    "rows": (
        ((torch.bfloat16, 128),),
        ((torch.bfloat16, 512),),
        ((torch.int8, 48),),
        ((E5M2, 64),),
        ((torch.uint8, 64), (FP8, 8)),
        ((torch.uint8, 48), (FP8, 6)),
    ),
    "storage": ("separate", "stacked", "head_major", "shared"),
    "page_size": (1, 3, 16),
    "heads": (1, 3, 8),
}
CHOICES = _CACHE_CHOICES | {
    "drafts": (2, 7, 70),
    "order": ("path", "shuffled"),
    "addressing": ("table", "starts", "ring"),
}
COMPACT_CHOICES = _CACHE_CHOICES | {
    "tokens": (2, 37, 150),
    "by_head": (True, True, False),
    "starts": (False, True),
}


@dataclass(frozen=True)
class _Caches:
    rows: tuple[tuple[torch.dtype, int], ...] = ((torch.bfloat16, 128),)  # the dtype and width of each cache
    storage: str = "separate"
    page_size: int = 16
    heads: int = 2
    layers: int = 2
    batch: int = 3

    def _paging(self, arena: Arena, tokens: int, starts: bool) -> dict[str, Any]:
        width = math.ceil((tokens + _LAST_START) / self.page_size)
        pages = self.batch * width + 1
        arguments: dict[str, Any] = {
            "caches": [cache for kind in range(len(self.rows)) for cache in self._caches(arena, kind, pages)],
            "page_table": arena.page_table(self.batch, width, pages),
        }
        if starts:
            arguments["kv_starts"] = arena.indices((torch.arange(self.batch) - 1) % (_LAST_START + 1))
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


@dataclass(frozen=True)
class MoveCase(_Caches):
    drafts: int = 7
    order: str = "path"
    addressing: str = "table"

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, move_kv, reference.move_kv, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        prefixes = 1000 if self.addressing == "ring" else _PREFIXES
        arguments = self._paging(arena, self.drafts + _PREFIXES, self.addressing == "starts") | {
            "prefix_lens": arena.indices(torch.randint(prefixes, (self.batch,), generator=arena.generator)),
            "accepted": arena.indices(torch.stack([self._accepted(arena, row) for row in range(self.batch)])),
        }
        if self.addressing == "ring":
            arguments |= {"kept_tokens": _KEPT, "ring_size": _KEPT + self.drafts + 1}
        return arguments

    def _accepted(self, arena: Arena, sequence: int) -> Tensor:
        """Nearly all of the first sequence's drafts, so that ranges overlap, and fewer of each later one."""
        drafts = torch.randperm(self.drafts, generator=arena.generator)
        if self.order == "shuffled":
            return drafts.masked_fill(drafts < sequence, -1)
        count = (self.drafts - 1) // (1 + 3 * sequence)
        return torch.cat([drafts[:count].sort().values, torch.full((self.drafts - count,), -1)])


@dataclass(frozen=True)
class CompactCase(_Caches):
    tokens: int = 37
    by_head: bool = True
    starts: bool = False

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, compact_kv, reference.compact_kv, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        """One list drops only the first token, so that all others move by one. Others keep any share."""
        shape = self.batch, self.heads if self.by_head else 1, self.tokens
        shares = 1.2 * torch.rand((*shape[:2], 1), generator=arena.generator) - 0.1
        dropped = torch.rand(shape, generator=arena.generator) < shares
        dropped[0, -1] = torch.arange(self.tokens) == 0
        dropped, chosen = dropped.sort(stable=True)
        lists = arena.indices(chosen.masked_fill(dropped, -1))[..., :-1]
        return self._paging(arena, self.tokens, self.starts) | {"chosen": lists}


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, move_kv, MoveCase().arguments(Arena("cpu")))
    expect_kernel(kernel, compact_kv, CompactCase().arguments(Arena("cpu")))
    cases: list[MoveCase | CompactCase] = [
        MoveCase(((torch.int8, 48),), drafts=1024, order="shuffled", layers=1),
        *(MoveCase(**mixture) for mixture in mixtures(CHOICES, _CASES)),
        CompactCase(((torch.uint8, 48), (FP8, 6)), tokens=5000, layers=1),
        *(CompactCase(**mixture) for mixture in mixtures(COMPACT_CHOICES, _CASES)),
    ]
    for case in cases:
        case.check(device)
