"""Calls of MLA. Every byte of a cache that they must not use is NaN, and guards surround the results."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attngen import mla
from attngen._core.arguments import Arguments
from attngen._core.declared import checked
from attngen._core.formats import FP8
from attngen._core.verifying.memory import MARKER, Guarded, guard_faults
from attngen._core.verifying.verdicts import Mismatch
from attngen._families.attention.cases.comparison import Comparison
from attngen._families.attention.reference.problem import Problem
from attngen._families.mla.operation import MLA
from attngen._families.mla.reference.attend import as_paged_attention, is_sparse
from attngen._families.mla.reference.rows import PACKED, PACKED_BYTES, write_rows
from attngen._families.mla.reference.v4_rows import (
    FP4_BYTES,
    FP8_BYTES,
    MIXED_BYTES,
    ScalesAfter,
    with_layout_unpacked,
)
from attngen_families.mla.mla import Mla

CACHE_DTYPES = {"fp8": FP8, "packed": PACKED, "packed_v4": PACKED, "packed_v41": PACKED}
PACKED_ROW_BYTES = {"packed": PACKED_BYTES, "packed_v4": MIXED_BYTES, "packed_v41": FP8_BYTES}

_CACHE_SCALE = 0.3
_STRAY_ROWS = 2  # before and after ragged queries


class Maker:
    def __init__(self, seed: int, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device)

    def below(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, device=self.device, dtype=torch.int32)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device=self.device, dtype=torch.int32)

    def indices(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class LatentCase:
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: str = "same"
    latent_dim: int = 512
    rope_dim: int = 64
    backend: str | None = None
    heads: int = 16
    page_size: int = 64
    softcap: float | None = None
    sinks: bool = False
    softmax: str | None = "lse"
    q_apart: bool = False  # its latent and rope channels are two tensors
    cache_apart: bool = False  # likewise, where the format allows
    sharpness: float = 1  # the spread of the scores
    scales_after: ScalesAfter = "row"  # in packed_v41
    has_fp4: tuple[bool, bool] = (False, True)  # likewise, for each pool
    seed: int = 0

    def check(self, device: torch.device | str) -> None:
        arguments, guarded = self.arguments(torch.device(device))
        MLA.run(arguments, backend=self.backend)
        faults = guard_faults(guarded)
        call = checked(Mla, arguments)
        out, softmax = call.out, call.lse if call.stats is None else call.stats
        if is_sparse(call):
            last = out.ndim - 3
            out = out.flatten(0, last)[:, None]
            softmax = None if softmax is None else softmax.flatten(0, last)[:, None]
        tensors, options = as_paged_attention(call)
        problem = Problem(*tensors, **options, return_softmax=self.softmax, out=out)
        if faults := faults + list(Comparison(problem, rounds_weights=False).faults(out, softmax)):
            raise Mismatch("\n  ".join([repr(self), *faults]))

    def arguments(self, device: torch.device) -> tuple[Arguments, dict[str, Guarded]]:
        make, width = Maker(self.seed, device), self.latent_dim + self.rope_dim
        rows = (*self._token_shape, self.heads)
        guarded = {"out": Guarded((*rows, self.latent_dim), self.dtype, device, gaps=True)}
        if self.softmax:
            guarded[self.softmax] = Guarded(rows + (2,) * (self.softmax == "stats"), torch.float32, device)
        given: dict[str, Any] = {name: result.tensor for name, result in guarded.items()} | self._keys(make)
        given["q"] = make.normal(*rows, width + 8).to(self.dtype)[..., :width]
        given["scale"] = self.sharpness / math.sqrt(width)
        given["softcap"] = self.softcap
        if self.kv_dtype == "fp8":
            given["cache_scale"] = torch.tensor([_CACHE_SCALE], device=device)
        if self.sinks:
            given["sinks"] = 3 * make.normal(self.heads)
        if self.q_apart and self.rope_dim:
            given["q"], given["q_rope"] = self._apart(given["q"])
        if self.cache_apart and self.rope_dim and self.kv_dtype != "packed" and "extra_cache" not in given:
            given["cache"], given["cache_rope"] = self._apart(given["cache"])
        return with_layout_unpacked(given | {"scales_after": self._layout}), guarded

    @property
    def _layout(self) -> ScalesAfter | None:
        layouts: dict[str, ScalesAfter] = {"packed_v4": "page", "packed_v41": self.scales_after}
        return layouts.get(self.kv_dtype)

    @property
    def _token_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _keys(self, make: Maker) -> dict[str, Any]:
        raise NotImplementedError

    def _apart(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows[..., : self.latent_dim], rows[..., self.latent_dim :].contiguous()

    def _cache(self, make: Maker, pages: int, page_size: int, slots: Tensor, pool: int = 0) -> Tensor:
        """Random rows at `slots`, in pages with gaps between them."""
        width, dtype = self.latent_dim + self.rope_dim, CACHE_DTYPES.get(self.kv_dtype, self.dtype)
        real, row_bytes = make.normal(len(slots), width), width * dtype.itemsize
        if dtype == PACKED:  # so that a row's groups have different scales
            real *= real.new_tensor([2, 2, 1, 1 / 2, 1 / 4, 1 / 8, 1, 1, 1]).repeat_interleave(64)[:width]
            real[:, 32:48] /= 4
            is_fp4 = self.kv_dtype == "packed_v41" and self.has_fp4[pool]
            row_bytes = FP4_BYTES if is_fp4 else PACKED_ROW_BYTES[self.kv_dtype]
        page_bytes = page_size * row_bytes
        memory = torch.full((pages, 2 * page_bytes + 16), MARKER, dtype=torch.uint8, device=make.device)
        cache = memory[:, 16 : 16 + page_bytes].view(pages, page_size, 1, row_bytes).view(dtype)
        write_rows(
            cache, (slots // page_size, slots % page_size), real, real.new_tensor(_CACHE_SCALE), self._layout
        )
        return cache


@dataclass(frozen=True)
class DenseCase(LatentCase):
    kv_lens: tuple[int, ...] = (200, 64)
    tokens: int = 1  # the most, if ragged
    causal: bool = True
    ragged: bool = False
    schedule: str | None = None  # "fresh", or "stale": made for other lengths
    prefixes: tuple[int, ...] = ()  # the requests take turns to start with each, if they are long enough
    claims_too_much: bool = False  # every third request claims a prefix that ends in another page

    @property
    def _offsets(self) -> list[int]:
        lengths = (self.tokens - sequence % (self.tokens + 1) for sequence in range(len(self.kv_lens)))
        return list(accumulate(lengths, initial=_STRAY_ROWS))

    @property
    def _token_shape(self) -> tuple[int, ...]:
        return (self._offsets[-1] + _STRAY_ROWS,) if self.ragged else (len(self.kv_lens), self.tokens)

    def _keys(self, make: Maker) -> dict[str, Any]:
        batch, size, kv_lens = len(self.kv_lens), self.page_size, make.indices(self.kv_lens)
        width = max(self.kv_lens) // size + 2
        table, tokens = make.order(batch * width).view(batch, width), torch.arange(width * size).to(kv_lens)
        claims = make.indices(self._share_pages(table)) if self.prefixes else None
        in_use = tokens < kv_lens[:, None]
        slots = torch.unique((table[:, tokens // size] * size + tokens % size)[in_use])
        keys = {
            "cache": self._cache(make, batch * width, size, slots),
            "page_table": table.masked_fill(~in_use[:, ::size], -(1 << 30)),
            "kv_lens": kv_lens,
            "causal": self.causal,
            "shared_prefixes": claims,
        }
        if self.ragged:
            keys |= {"cu_seqlens_q": make.indices(self._offsets), "max_seqlen_q": self.tokens}
        if self.schedule:
            keys["schedule"] = mla.schedule(kv_lens if self.schedule == "fresh" else kv_lens.flip(0) // 2)
        return keys

    def _share_pages(self, table: Tensor) -> list[tuple[int, int]]:
        """Gives the members of each group the same first pages, and returns their claims."""
        own, claims = table.clone(), []
        for request, length in enumerate(self.kv_lens):
            group = request % len(self.prefixes)
            pages = self.prefixes[group] // self.page_size
            is_member = length >= pages * self.page_size
            if is_member:
                common = pages - (self.claims_too_much and request % 3 == 2)
                table[request, :common] = own[group, :common]
            claims.append((group, pages * self.page_size) if is_member else (-1, 0))
        return claims
