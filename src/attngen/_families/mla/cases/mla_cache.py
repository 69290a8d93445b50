"""Checks an mla_cache kernel. Appending and loading must leave exactly the reference's bytes."""

from dataclasses import dataclass
from typing import Any

import torch

from attngen import mla
from attngen._core.verifying.twins import Arena, expect_kernel, expect_same_bytes, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen._families.attention.cases.case import DTYPES
from attngen._families.cache.cases.append_kv import AppendCase
from attngen._families.mla.cache import LOAD
from attngen._families.mla.cases.accumulate import accumulate_cases
from attngen._families.mla.cases.calls import CACHE_DTYPES
from attngen._families.mla.reference import v4_rows
from attngen._families.mla.reference.cache import read
from attngen._families.mla.reference.rows import PACKED_BYTES, PACKED_LATENT, PACKED_ROPE, write_rows
from attngen._families.mla.reference.v4_rows import ScalesAfter, with_layout_unpacked
from attngen.reference import mla as reference

_APPEND_CASES, _LOAD_CASES = 40, 20
_V4_FORMATS: tuple[tuple[int, ScalesAfter], ...] = (
    (584, "page"),
    (528, "row"),
    (528, "page"),
    (288, "row"),
    (288, "page"),
)

_FORMATS: dict[str, tuple[Any, ...]] = {
    "kv_dtype": ("same", "fp8", "packed", "packed"),
    "widths": ((512, 64), (448, 64), (512, 0), (256, 64), (24, 8), (264, 248)),
    "page_size": (1, 3, 64),
    "scaled": (False, True),
    "v4_format": _V4_FORMATS,
}
APPEND_CHOICES = _FORMATS | {
    "lengths": ((1,), (5, 0, 19, 1), (0, 0, 2, 0), (1, 0, 2) * 12),
    "layout": ("batched", "padded", "ragged"),
    "addressing": ("table", "table", "slots32", "slots64"),
    "heads": ((1, 1), (16, 1), (21, 1)),
    "rotary_share": (0, 1, 1, 1, 0.27),
    "interleaved": (False, True),
    "tables": ("float32", "float32", "narrow", "paired"),
    "positions": (None, "int32", "int64"),
    "queries": (None, "in_place", "out"),
    "keys": (None, "in_place", "out"),
}
LOAD_CHOICES = _FORMATS | {
    "kv_lens": ((1,), (70, 0, 19, 1), (0, 0), (3, 0, 8) * 23, (5,) * 32),
    "start": (0, 0, 7, 75, 150),
    "count": (1, 4, 33, 300),
    "narrows": (True, False, True),
}


@dataclass(frozen=True)
class _Format:
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: str = "same"
    widths: tuple[int, int] = (512, 64)  # unless the format is packed, and cannot have them
    scaled: bool = False  # if the format is FP8
    v4_format: tuple[int, ScalesAfter] = (584, "page")  # if it is packed, with 512 channels

    @property
    def _widths(self) -> tuple[int, int]:
        is_unfit = self.kv_dtype == "packed" and self.widths not in ((512, 0), (448, 64))
        return (PACKED_LATENT, PACKED_ROPE) if is_unfit else self.widths

    def _cache(self, arena: Arena, pages: int, page_size: int) -> dict[str, Any]:
        width, dtype = sum(self._widths), CACHE_DTYPES.get(self.kv_dtype, self.dtype)
        if self.kv_dtype == "packed" and width == v4_rows.WIDTH:
            size, scales_after = self.v4_format
            gap = 16 * (scales_after == "row")  # else there may be gaps only between pages
            padded = arena.noise("cache", (pages, 2 * page_size, 1, size + gap), dtype)
            return {"cache": padded[:, :page_size, :, :size], "scales_after": scales_after}
        width = PACKED_BYTES if self.kv_dtype == "packed" else width
        padded = arena.noise("cache", (pages, page_size, 1, width + 16), dtype)
        is_scaled = self.scaled and self.kv_dtype == "fp8"
        scale = {"cache_scale": torch.tensor([0.3], device=arena.device)} if is_scaled else {}
        return {"cache": padded[..., :width]} | scale


@dataclass(frozen=True)
class LatentAppendCase(_Format, AppendCase):
    """Takes its sequences, slots and angles from append_kv's case."""

    keys: str | None = None  # where the rotated k_pe goes besides the cache

    def check(self, device: torch.device | str) -> None:
        expect_same_bytes(self, self.arguments, mla.append, reference.append, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        (latent_dim, rope_dim), tokens = self._widths, self._token_shape
        rows = arena.normal("rows", (*tokens, latent_dim + rope_dim), self.dtype)
        rows[..., :1, :128] = 0
        arguments = {"latent": rows[..., :latent_dim], "k_pe": rows[..., latent_dim:] if rope_dim else None}
        arguments |= (
            self._cache(arena, self._pages, self.page_size) | self._sequences(arena) | self._slots(arena)
        )
        if not (self.rotary_share and rope_dim):
            return arguments
        if self.queries:
            arguments["q_pe"] = arena.normal("q", (*tokens, self.heads[0], 8 + rope_dim), self.dtype)[..., 8:]
        if self.queries == "out":
            arguments["q_pe_out"] = arena.noise("q_pe_out", (*tokens, self.heads[0], rope_dim), self.dtype)
        if self.keys:
            apart = arena.noise("k_pe_out", (*tokens, rope_dim), self.dtype)
            arguments["k_pe_out"] = apart if self.keys == "out" else arguments["k_pe"]
        return arguments | self._rotation(arena)

    @property
    def _dims(self) -> list[int]:
        return list(reversed(self._widths))


@dataclass(frozen=True)
class LoadCase(_Format):
    page_size: int = 64
    kv_lens: tuple[int, ...] = (70, 0, 19, 1)
    start: int = 0
    count: int = 100
    narrows: bool = False  # the offsets of queries

    def check(self, device: torch.device | str) -> None:
        def arguments(arena: Arena) -> dict[str, Any]:
            names = ["cu_seqlens", *["cu_seqlens_q", "narrowed_q"] * self.narrows]
            given = with_layout_unpacked(self.arguments(arena))
            del given["count"]
            return given | {name: arena.noise(name, (len(self.kv_lens) + 1,), torch.int32) for name in names}

        expect_same_bytes(self, arguments, lambda **given: LOAD.run(given), read, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        batch, table_width, width = (
            len(self.kv_lens),
            max(self.kv_lens) // self.page_size + 1,
            sum(self._widths),
        )
        arguments: dict[str, Any] = self._cache(arena, batch * table_width, self.page_size)
        cache = arguments["cache"]
        real = torch.randn((*cache.shape[:-1], width), generator=arena.generator)
        real *= torch.randint(-8, 8, (width,), generator=arena.generator).exp2()
        place = torch.unravel_index(
            torch.arange(cache.shape[:2].numel(), device=cache.device), cache.shape[:2]
        )
        write_rows(cache, place, real.flatten(0, 2).to(cache.device), None, arguments.get("scales_after"))
        return arguments | {
            "page_table": arena.page_table(batch, table_width, len(cache)),
            "kv_lens": arena.indices(self.kv_lens),
            "start": self.start,
            "count": self.count,
            "out": arena.noise("out", (self.count, width + 8), self.dtype)[:, :width],
        }


def verify(kernel: Kernel, device: torch.device | str) -> None:
    dtype = DTYPES[kernel["examples"][0]["dtype"]]
    append, load = LatentAppendCase(dtype), LoadCase(dtype)
    expect_kernel(kernel, mla.append, append.arguments(Arena("cpu")))
    expect_kernel(kernel, mla.load, load.arguments(Arena("cpu")))
    cases: list[LatentAppendCase | LoadCase] = [append, load]
    cases += [LatentAppendCase(dtype, **mixture) for mixture in mixtures(APPEND_CHOICES, _APPEND_CASES)]
    # With many tokens, one warp takes several of a token's groups of heads.
    cases += [LatentAppendCase(dtype, "packed", lengths=(2200,), heads=(40, 1), interleaved=True)]
    for v4 in _V4_FORMATS:
        cases += [
            LatentAppendCase(dtype, kv_dtype="packed", widths=(448, 64), v4_format=v4),
            LoadCase(dtype, "packed", (512, 0), v4_format=v4),
        ]
    cases += [LoadCase(dtype, **mixture) for mixture in mixtures(LOAD_CHOICES, _LOAD_CASES)]
    for case in cases:
        case.check(device)
    for rounds in accumulate_cases(dtype):
        rounds.check(device)
