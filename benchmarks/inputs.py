"""Random inputs for the workloads."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen._core.formats import FP8, quantize

DEVICE = "cuda"
PAGE_SIZE = 16
CACHE_DTYPES = {"bf16": torch.bfloat16, "fp8": FP8, "int8": torch.int8, "nvfp4": torch.uint8}


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def indices(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def offsets(lengths: Sequence[int]) -> Tensor:
    return indices([0, *itertools.accumulate(lengths)])


def lengths(batch: int, longest: int, ragged: bool) -> list[int]:
    """Ragged lengths fall off as 1 / rank, with the ranks in a fixed, scattered order."""
    ranks = (1 + 7 * sequence % batch if ragged else 1 for sequence in range(batch))
    return [max(16, longest // rank) for rank in ranks]


def shuffled_pages(kv_lens: Sequence[int], page_size: int) -> tuple[Tensor, int]:
    """A page table, and how many pages it names."""
    counts = [math.ceil(length / page_size) for length in kv_lens]
    in_use = torch.arange(max(counts), device=DEVICE) < indices(counts)[:, None]
    pages = torch.randperm(sum(counts), dtype=torch.int32, device=DEVICE)
    return torch.zeros_like(in_use, dtype=torch.int32).masked_scatter(in_use, pages), len(pages)


class Reservoir:
    """Normal values that workloads share, one after another, so that none has to make its own."""

    def __init__(self) -> None:
        self._values: dict[torch.dtype, Tensor] = {}

    def view(self, *shape: int, dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if dtype not in self._values or len(self._values[dtype]) < count:
            self._values.pop(dtype, None)  # first, to make room
            self._values[dtype] = normal(count).to(dtype)
        return self._values[dtype][:count].view(shape)


@dataclass(frozen=True)
class Cache:
    """K and V stacked in one pool of shuffled pages."""

    pool: Tensor  # [pages, 2, page_size, kv_heads, dim]
    page_table: Tensor
    kv_lens: Tensor
    scales: dict[str, Any]  # options of paged_attention

    @classmethod
    def random(cls, kv_lens: Sequence[int], kv_heads: int, dim: int, page_size: int = PAGE_SIZE) -> "Cache":
        table, pages = shuffled_pages(kv_lens, page_size)
        return cls(normal(pages, 2, page_size, kv_heads, dim), table, indices(kv_lens), {})

    def stored_as(self, name: str) -> "Cache":
        scale = torch.full((1,), 1 / 32, device=DEVICE) if name == "int8" else None
        pool, block_scales = quantize(self.pool, CACHE_DTYPES[name], scale)
        scales = {} if scale is None else {"k_scale": scale, "v_scale": scale}
        if block_scales is not None:
            scales |= {"k_block_scales": block_scales[:, 0], "v_block_scales": block_scales[:, 1]}
        return Cache(pool, self.page_table, self.kv_lens, scales)

    def arguments(self, sequences: slice = slice(None)) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """k_cache, v_cache, page_table and kv_lens."""
        return self.pool[:, 0], self.pool[:, 1], self.page_table[sequences], self.kv_lens[sequences]

    @property
    def bytes_per_token(self) -> int:
        block_scales: int = sum(
            scales[0, 0].nbytes for name, scales in self.scales.items() if "block" in name
        )
        return self.pool[0, :, 0].nbytes + block_scales
