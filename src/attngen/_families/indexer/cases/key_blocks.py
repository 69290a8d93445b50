"""Checks block_maxima, logit_maxima and expand. Queries and keys are small integers, so sums are exact."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch

from attngen import indexer
from attngen._core.verifying.twins import Arena, expect_same_bytes, mixtures
from attngen.reference import indexer as reference

_MAXIMA_CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.bfloat16, torch.float16),
    "dim": (128, 32, 96, 64),
    "heads": (4, 1, 3, 40),
    "block_size": (128, 16, 64, 1, 50, 32, 128),
    "page_size": (16, 1, 128),
    "requests": (
        ((1, 700),),
        ((37, 300), (0, 9), (1, 129), (9, 4), (2, 0), (16, 16)),
        ((2, 128), (2, 33)) * 20,
        ((230, 900), (100, 100)),
    ),
    "ragged": (True, True, False),
    "forced": ((0, 0), (0, 1), (1, 2)),
}
_LOGIT_CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.float32, torch.bfloat16, torch.float16),
    "columns": (5000, 1, 67),
    "block_size": (8, 1, 3, 128),
    "ranges": ("both", "none", "ends", "compressed"),
    "forced": ((0, 1), (0, 0), (2, 3)),
}
_EXPAND_CHOICES: dict[str, tuple[Any, ...]] = {
    "ratio": (16, 1, 3),
    "k": (1, 40),
    "slots": (None, "even", "named"),
}


@dataclass(frozen=True)
class MaximaCase:
    dtype: torch.dtype = torch.bfloat16
    dim: int = 128
    heads: int = 4
    block_size: int = 16
    page_size: int = 16
    requests: tuple[tuple[int, int], ...] = ((9, 40), (1, 17))  # queries, and keys
    ragged: bool = True  # else all have as many queries as the first
    forced: tuple[int, int] = (0, 1)

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, indexer.block_maxima, reference.block_maxima, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        counts, lengths = zip(*self.requests, strict=True)
        offsets, width = list(accumulate(counts, initial=2)), max(lengths) // self.page_size + 1
        rows = (*((offsets[-1] + 2,) if self.ragged else (len(counts), counts[0])), self.heads)

        def odd_integers(*shape: int) -> torch.Tensor:
            padded = 2 * torch.randint(-4, 4, (*shape, self.dim + 8), generator=arena.generator) + 1
            return padded.to(arena.device, self.dtype)[..., : self.dim]

        return {
            "q": odd_integers(*rows),
            "cache": odd_integers(len(counts) * width, self.page_size, 1),
            "page_table": arena.page_table(len(counts), width, len(counts) * width),
            "kv_lens": arena.indices(lengths),
            "cu_seqlens_q": arena.indices(offsets) if self.ragged else None,
            "block_size": self.block_size,
            "first_blocks": self.forced[0],
            "last_blocks": self.forced[1],
            "out": arena.noise("out", (*rows, max(lengths) // self.block_size + 40), torch.float32)[..., :-3],
        }


@dataclass(frozen=True)
class LogitMaximaCase:
    dtype: torch.dtype = torch.float32
    columns: int = 67
    block_size: int = 8
    ranges: str = "both"
    forced: tuple[int, int] = (0, 1)

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, indexer.logit_maxima, reference.logit_maxima, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        columns, blocks = self.columns, -(-self.columns // self.block_size)
        scores = torch.randn(6, columns + 8, generator=arena.generator).to(self.dtype)
        scores[1, ::3], scores[2, :20], scores[:, columns:] = torch.nan, torch.nan, torch.inf
        starts, ends = (
            [0, 8, -4, 5, columns + 1, 16],
            [2**31 - 1, columns, columns // 2, columns - 2, 2 * columns, 3],
        )
        return {
            "scores": scores.to(arena.device)[:, :columns],
            "starts": arena.indices(starts) if self.ranges in ("both", "compressed") else None,
            "ends": None if self.ranges == "none" else arena.indices(ends),
            "compressed": self.ranges == "compressed",
            "block_size": self.block_size,
            "first_blocks": self.forced[0],
            "last_blocks": self.forced[1],
            "out": arena.noise("out", (6, blocks + 3), torch.float32)[:, :-3],
        }


@dataclass(frozen=True)
class ExpandCase:
    ratio: int = 4
    k: int = 3
    slots: str | None = "named"  # how rows find their row of the page table

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, indexer.expand, reference.expand, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        ratio = self.ratio
        arguments: dict[str, Any] = {
            "groups": arena.indices(torch.randint(-2, 9, (6, self.k), generator=arena.generator)),
            "lengths": arena.indices([8 * ratio - 1, 8 * ratio, 0, -5, 1, 5 * ratio + 1]),
            "ratio": ratio,
            "out": arena.noise("out", (6, (self.k + 1) * ratio + 2), torch.int32)[:, :-3],
        }
        if self.slots:
            arguments |= {"page_table": arena.page_table(3, ratio, 3 * ratio), "page_size": 8}
        return arguments | (
            {"sequences": arena.indices([2, 0, -1, 9, 1, 2])} if self.slots == "named" else {}
        )


def key_block_cases() -> list[MaximaCase | LogitMaximaCase | ExpandCase]:
    maxima = [MaximaCase(**mixture) for mixture in mixtures(_MAXIMA_CHOICES, 21)]
    of_logits = [LogitMaximaCase(**mixture) for mixture in mixtures(_LOGIT_CHOICES, 12)]
    return [*maxima, *of_logits, *(ExpandCase(**mixture) for mixture in mixtures(_EXPAND_CHOICES, 6))]
