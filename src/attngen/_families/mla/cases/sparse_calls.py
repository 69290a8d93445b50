"""Sparse calls of MLA, with lists or ranges."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen._core.declared import checked
from attngen._core.verifying.verdicts import Mismatch
from attngen._families.mla.cases.calls import LatentCase, Maker
from attngen._families.mla.operation import MLA
from attngen._families.mla.ranges import Ranges, keys_of
from attngen._families.mla.reference.v4_options import turned_back
from attngen_families.mla.mla import Mla

_POOL_ROWS = 700  # that queries choose from
_MOST_PAIRS = 1 << 15  # of a query token and a key, which the reference takes its time over
_POSITIONS = 50


@dataclass(frozen=True)
class SparseCase(LatentCase):
    tokens: tuple[int, ...] = (3,)
    topk: int = 128
    holes: bool = False  # some indices are outside the cache
    counts: bool = False  # the indices after a count name rows of NaN
    extra_topk: int = 0
    flat: bool = False
    ranged: tuple[bool, bool] = (False, False)  # for each pool, if there are no RoPE channels
    frequencies: int = 0  # of the inverse rotation, likewise

    def check(self, device: torch.device | str) -> None:
        super().check(device)
        if self.frequencies and not self.rope_dim:
            self._check_rotation(torch.device(device))

    def _check_rotation(self, device: torch.device) -> None:
        """Against the same call without it, which `check` has judged. Each result is rounded once."""
        (plain, _), make = self.arguments(device), Maker(self.seed, device)
        angles, positions = (
            3 * make.normal(_POSITIONS, self.frequencies),
            make.below(_POSITIONS, *self._token_shape),
        )
        rotating = plain | {
            "out": torch.empty_like(plain["out"]),
            "inverse_cos": angles.cos(),
            "inverse_sin": angles.sin(),
        }
        rotating["positions"] = positions.long() if self.seed % 2 else positions
        for arguments in (plain, rotating):
            MLA.run(arguments, backend=self.backend)
        before, found = (x["out"].flatten(0, -3)[:, None].double() for x in (plain, rotating))
        expected = turned_back(checked(Mla, rotating), before, positions.flatten() >= 0)
        lengths = before.unflatten(-1, (-1, 2)).norm(dim=-1).repeat_interleave(2, -1)
        allowed = torch.finfo(self.dtype).eps * (lengths + torch.finfo(self.dtype).smallest_normal)
        allowed[..., : -2 * self.frequencies] = 0
        if not ((found - expected).abs() <= allowed).all():
            raise Mismatch(f"{self!r}\n  the inverse rotation is wrong")

    @property
    def _token_shape(self) -> tuple[int, ...]:
        return (*self.tokens[:-1], min(self.tokens[-1], _MOST_PAIRS // self.topk))

    def _keys(self, make: Maker) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        if any(self.ranged[: 1 + bool(self.extra_topk)]) and not self.rope_dim and len(self.tokens) == 1:
            keys["sequences"] = make.below(self._sequences, *self._token_shape)
        for pool, (page_size, topk) in enumerate([(self.page_size, self.topk), (2, self.extra_topk)]):
            prefix = "extra_" * pool
            if topk and self.ranged[pool] and not self.rope_dim:
                keys[f"{prefix}cache"], ranges = self._ranges(
                    make, page_size, topk, pool, keys.get("sequences")
                )
                keys |= keys_of(ranges, prefix)
            elif topk:
                keys |= {prefix + name: x for name, x in self._lists(make, page_size, topk, pool).items()}
        return keys

    @property
    def _sequences(self) -> int:
        return self.tokens[0] if len(self.tokens) == 2 else 3

    def _ranges(
        self, make: Maker, page_size: int, longest: int, pool: int, sequences: Tensor | None
    ) -> tuple[Tensor, Ranges]:
        """Pages and rows that no range holds are bad."""
        shape, width = self._token_shape, (longest + 70) // page_size + 1
        table = make.order(self._sequences * width).view(-1, width)
        ends = make.below(width * page_size + 1, *shape)
        lengths = make.below(longest + 3, *shape) - 2 if self.counts else longest
        bounds = torch.stack([ends - lengths, ends], -1)

        rows = torch.arange(width * page_size).to(table)
        owners = torch.arange(len(table)).to(table)[:, None].expand(shape) if sequences is None else sequences
        holds = ((bounds[..., :1] <= rows) & (rows < bounds[..., 1:])).flatten(0, -2)
        in_use = table.new_zeros(len(table), len(rows)).index_add(0, owners.flatten(), holds.int()) > 0
        slots = (table[:, rows // page_size] * page_size + rows % page_size)[in_use]
        cache = self._cache(make, table.numel(), page_size, slots, pool)
        return cache, Ranges(
            table.masked_fill(~in_use.view(*table.shape, -1).any(-1), -(1 << 30)), bounds, longest
        )

    def _lists(self, make: Maker, page_size: int, topk: int, pool: int) -> dict[str, Any]:
        is_flat = self.flat and self._layout != "page"
        page_size = 1 if self.flat else page_size
        pages = 2 * _POOL_ROWS // page_size + 1
        order, shape = make.order(pages * page_size), (*self._token_shape, topk)
        slots = order[order != 0]  # slot 0 is where a kernel is likeliest to look for a skipped index
        cache = self._cache(make, pages, page_size, slots[:_POOL_ROWS], pool)
        indices, counts = slots[make.below(_POOL_ROWS, *shape)], None
        if self.holes:
            outside = make.indices([-1, -1, -1, -(1 << 31), len(order), (1 << 31) - 1])
            indices = torch.where(make.below(3, *shape) == 0, outside[make.below(6, *shape)], indices)
            indices.view(-1, topk)[1::4, : topk // 2 + 1] = -1
        if self.counts:
            counts = make.below(topk + 1, *self._token_shape)
            counts.view(-1)[1::5], counts.view(-1)[2::5] = 0, topk
            indices = torch.where(torch.arange(topk).to(counts) < counts[..., None], indices, slots[-1])
        return {"cache": cache[:, 0] if is_flat else cache, "indices": indices, "counts": counts}
