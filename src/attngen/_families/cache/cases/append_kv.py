"""Checks an append_kv kernel. It must leave exactly the bytes that the reference leaves."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen import reference, rope
from attngen._core.formats import FP8, NVFP4_BLOCK
from attngen._core.verifying.twins import Arena, expect_kernel, expect_same_bytes, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen._families.attention.cases.case import CHANNEL_STEPS, DTYPES
from attngen._families.cache.append_kv import append_kv

_KEPT, _RING = 2, 9
_STRAY_ROWS = 2  # before and after ragged sequences
_NARROW_DIMS = ((128, 128), (8, 8), (64, 64), (80, 80), (192, 128), (256, 256), (40, 136))
_WIDE_DIMS = ((512, 512), (264, 64), (72, 400))  # more than one load of a warp
_CASES = 50

CHOICES: dict[str, tuple[Any, ...]] = {
    "kv_dtype": tuple(CHANNEL_STEPS),
    "lengths": ((1,), (5, 0, 19, 1), (0, 0, 2, 0), (1, 0, 2) * 23),
    "layout": ("batched", "padded", "ragged"),
    "addressing": ("table", "starts", "ring", "slots32", "slots64"),
    "heads": ((1, 1), (8, 2), (32, 8), (21, 7), (9, 9)),
    "dims": (*_NARROW_DIMS, *_WIDE_DIMS),
    "page_size": (1, 3, 16),
    "cache_layout": ("token_major", "head_major", "halves"),
    "scales": (None, "one", "head", "sequence"),
    "rotary_share": (0, 1, 1, 0.5, 0.27, 0.01),
    "interleaved": (False, True),
    "tables": ("float32", "float32", "narrow", "paired"),
    "positions": (None, None, "int32", "int64", "mrope", "mrope_interleaved"),
    "queries": (None, "in_place", "out"),
    "norm": (None, None, None, "plain", "narrow", "float32"),
    "norm_v": (False, True),
}


@dataclass(frozen=True)
class AppendCase:
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: str = "same"
    lengths: tuple[int, ...] = (5, 0, 19, 1)
    layout: str = "ragged"
    addressing: str = "table"
    heads: tuple[int, int] = (8, 2)
    dims: tuple[int, int] = (128, 128)  # rounded up to what the cache format needs
    page_size: int = 16
    cache_layout: str = "token_major"
    scales: str | None = None
    rotary_share: float = 1
    interleaved: bool = False
    tables: str = "float32"
    positions: str | None = None
    queries: str | None = "in_place"
    norm: str | None = None  # "plain", or the dtype of its weights
    norm_v: bool = False  # if there is a norm

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, append_kv, reference.append_kv, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        (heads, kv_heads), (dim, dim_v) = self.heads, self._dims
        fused = arena.normal("qkv", (*self._token_shape, heads + 2 * kv_heads, max(dim, dim_v)), self.dtype)
        q, k, v = fused.tensor_split([heads, heads + kv_heads], dim=-2)
        arguments = {"k": k[..., :dim], "v": v[..., :dim_v]}
        arguments |= self._caches(arena) | self._scales(arena) | self._sequences(arena) | self._slots(arena)
        if self.rotary_share:
            arguments |= self._rotation(arena)
        if self.norm:
            arguments |= self._norm(arena)
        if self.queries and (self.rotary_share or self.norm):
            arguments["q"] = q[..., :dim]
            if self.queries == "out":
                arguments["q_out"] = arena.noise("q_out", arguments["q"].shape, self.dtype)
        return arguments

    @property
    def _dims(self) -> list[int]:
        multiple = CHANNEL_STEPS[self.kv_dtype]
        return [math.ceil(dim / multiple) * multiple for dim in self.dims]

    @property
    def _token_shape(self) -> tuple[int, ...]:
        if self.layout == "ragged":
            return (sum(self.lengths) + 2 * _STRAY_ROWS,)
        return len(self.lengths), max(self.lengths)

    @property
    def _capacity(self) -> int:
        """Room for the longest sequence, after the past and the start that `_slots` gives it."""
        return max(self.lengths) + 20

    @property
    def _table_width(self) -> int:
        return math.ceil(self._capacity / self.page_size)

    @property
    def _pages(self) -> int:
        return len(self.lengths) * self._table_width + 1

    def _caches(self, arena: Arena) -> dict[str, Any]:
        dtype, is_fp4 = DTYPES.get(self.kv_dtype, self.dtype), self.kv_dtype == "nvfp4"
        k, v = self._pair(arena, "cache", dtype, [dim // 2 if is_fp4 else dim for dim in self._dims])
        caches = {"k_cache": k, "v_cache": v}
        if is_fp4:
            k, v = self._pair(arena, "block_scales", FP8, [dim // NVFP4_BLOCK for dim in self._dims])
            caches |= {"k_block_scales": k, "v_block_scales": v}
        return caches

    def _pair(self, arena: Arena, name: str, dtype: torch.dtype, widths: list[int]) -> list[Tensor]:
        pages, heads = self._pages, self.heads[1]
        if self.cache_layout == "halves":
            both = arena.noise(name, (pages, heads, self.page_size, sum(widths)), dtype)
            return list(both.transpose(1, 2).tensor_split(widths[:1], dim=-1))
        head_major = self.cache_layout == "head_major"
        middle = (heads, self.page_size) if head_major else (self.page_size, heads)
        pair = [arena.noise(f"{'kv'[i]}_{name}", (pages, *middle, widths[i]), dtype) for i in range(2)]
        return [cache.transpose(1, 2) if head_major else cache for cache in pair]

    def _scales(self, arena: Arena) -> dict[str, Any]:
        kind = self.scales or ("one" if self.kv_dtype == "int8" else None)
        if kind is None:
            return {}
        heads = self.heads[1]
        shape = {"one": (1,), "head": (heads,), "sequence": (len(self.lengths), heads)}[kind]
        both = (0.05 + 2 * torch.rand((*shape, 2), generator=arena.generator)).to(arena.device)
        return {"k_scale": both[..., 0], "v_scale": both[..., 1]}

    def _sequences(self, arena: Arena) -> dict[str, Any]:
        if self.layout == "ragged":
            return {
                "cu_seqlens_q": arena.indices(list(itertools.accumulate(self.lengths, initial=_STRAY_ROWS)))
            }
        return {"q_lens": arena.indices(self.lengths)} if self.layout == "padded" else {}

    def _slots(self, arena: Arena) -> dict[str, Any]:
        if self.addressing in ("slots32", "slots64"):
            order = torch.randperm(self._pages * self.page_size, generator=arena.generator)
            slots = order[: math.prod(self._token_shape)].view(self._token_shape)
            dtype = torch.int32 if self.addressing == "slots32" else torch.int64
            return {"slot_mapping": arena.indices(slots.masked_fill(slots % 5 == 4, -1), dtype)}
        batch = len(self.lengths)
        # In a batch without q_lens, the shorter sequences have tokens before their first, which are skipped.
        lengths = [length + (7 * sequence + 13) % 15 for sequence, length in enumerate(self.lengths)]
        arguments: dict[str, Any] = {
            "page_table": arena.page_table(batch, self._table_width, self._pages),
            "kv_lens": arena.indices(lengths),
        }
        if self.addressing == "starts":
            arguments["kv_starts"] = arena.indices([(sequence + 5) % 6 for sequence in range(batch)])
        if self.addressing == "ring":
            arguments |= {"kept_tokens": _KEPT, "ring_size": _RING}
        return arguments

    def _norm(self, arena: Arena) -> dict[str, Any]:
        arguments: dict[str, Any] = {"norm_eps": 1e-6, "norm_v": self.norm_v}
        if self.norm != "plain":
            dtype = torch.float32 if self.norm == "float32" else self.dtype
            for name in "qk" if self.queries else "k":
                weight = torch.randn(self._dims[0], generator=arena.generator)
                arguments[f"{name}_norm_weight"] = weight.to(arena.device, dtype)
        return arguments

    def _rotation(self, arena: Arena) -> dict[str, Any]:
        frequencies = max(int(self._dims[0] * self.rotary_share / 2), 1)
        tables = torch.stack(
            rope.plain(2 * frequencies, self._capacity), -1 if self.tables == "paired" else 1
        )
        tables = tables.to(arena.device, self.dtype if self.tables == "narrow" else torch.float32)
        arguments: dict[str, Any] = {
            "rope": tables.unbind(-1 if self.tables == "paired" else 1),
            "rope_interleaved": self.interleaved,
        }
        if self.positions is None and not self.addressing.startswith("slots"):
            return arguments
        positions = torch.randint(self._capacity, (3, *self._token_shape), generator=arena.generator)
        positions = arena.indices(positions, torch.int32 if self.positions == "int32" else torch.int64)
        if self.positions not in ("mrope", "mrope_interleaved"):
            return arguments | {"positions": positions[0]}
        height, width = frequencies // 3, frequencies // 4
        return arguments | {
            "positions": positions,
            "mrope_sections": (frequencies - height - width, height, width),
            "mrope_interleaved": self.positions == "mrope_interleaved",
        }


def verify(kernel: Kernel, device: torch.device | str) -> None:
    dtype = DTYPES[kernel["examples"][0]["dtype"]]
    expect_kernel(kernel, append_kv, AppendCase(dtype).arguments(Arena("cpu")))
    cases = [AppendCase(dtype), *(AppendCase(dtype, **mixture) for mixture in mixtures(CHOICES, _CASES))]
    # With many tokens, one warp takes several of a token's groups of heads, and then all of them.
    cases += [
        AppendCase(dtype, kv_dtype, lengths=(tokens,), heads=(5, 1), dims=(144, 16), scales="head")
        for kv_dtype, tokens in (("fp8", 1700), ("same", 5000))
    ]
    # Rotated pairs that lie in both halves of a wide head, in whole chunks and across them.
    cases += [AppendCase(dtype, heads=(5, 3), dims=(512, 512), rotary_share=share) for share in (1, 0.77)]
    # Norms of heads that span two loads, of narrow ones that straddle them, and with no rotation.
    normed: dict[str, Any] = {"heads": (9, 3), "norm": "narrow", "norm_v": True}
    cases += [AppendCase(dtype, dims=dims, **normed) for dims in _WIDE_DIMS]
    cases += [AppendCase(dtype, dims=(80, 80), rotary_share=0, **normed)]
    for case in cases:
        case.check(device)
