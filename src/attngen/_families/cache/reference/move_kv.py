"""Moves accepted draft tokens into place."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from attngen._core.cache_checks import expect_ints
from attngen._core.checks import (
    INDEX,
    LARGEST_INT,
    REAL,
    expect,
    expect_device,
    expect_tensors,
    expect_within,
    tensor_list,
)
from attngen._core.formats import is_quantized
from attngen._core.overlap import is_same_view, overlap, require_writable
from attngen._core.page_map import PageMap, Slots, as_bytes


def move_kv(
    caches: Tensor | Sequence[Tensor],
    page_table: Tensor,
    prefix_lens: Tensor,
    accepted: Tensor,
    *,
    kv_starts: Tensor | None = None,
    kept_tokens: int | None = None,
    ring_size: int | None = None,
) -> None:
    """`attngen.move_kv` in plain PyTorch."""
    problem = MoveProblem(
        tensor_list("caches", caches), page_table, prefix_lens, accepted, kv_starts, kept_tokens, ring_size
    )
    problem.check()
    copy_within(problem.caches, *problem.place())


def expect_caches(caches: Sequence[Tensor]) -> None:
    first = caches[0]
    for cache in caches:
        expect_device(first.device, caches=cache)
        if not 4 <= cache.ndim <= 6 or cache.shape[-4:-2] != first.shape[-4:-2] or cache.shape[-3] == 0:
            raise ValueError(
                f"one of caches has shape {list(cache.shape)}, but each needs [..., pages, page_size, "
                "heads, dim], with the same pages and the same positive page_size, and up to two leading axes"
            )
        if cache.dtype not in REAL and not is_quantized(cache.dtype):
            raise ValueError(f"one of caches has dtype {cache.dtype}, which is no cache's format")
        require_writable("each of caches", cache)
    for earlier, later in pairwise(sorted(filter(Tensor.numel, caches), key=Tensor.data_ptr)):
        if not is_same_view(earlier, later) and overlap(earlier, later):
            raise ValueError(
                "caches are written, so two of them must not overlap unless they are the same tensor"
            )


def copy_within(
    caches: Sequence[Tensor], sources: tuple[Tensor, ...], destinations: tuple[Tensor, ...]
) -> None:
    """The indices are pages, offsets and, unless whole tokens move, heads."""
    by_slot = [as_bytes(cache).movedim((-4, -3, -2), (0, 1, 2)) for cache in caches]
    moved = [cache[sources] for cache in by_slot]  # all first, since layers may share a cache
    for cache, tokens in zip(by_slot, moved, strict=True):
        cache[destinations] = tokens


@dataclass(frozen=True)
class MoveProblem:
    caches: Sequence[Tensor]
    page_table: Tensor
    prefix_lens: Tensor
    accepted: Tensor
    kv_starts: Tensor | None
    kept_tokens: int | None
    ring_size: int | None

    @property
    def page_map(self) -> PageMap:
        ring = self.kept_tokens or 0, self.ring_size or 0
        return PageMap(self.page_table, self.kv_starts, *ring, *self.caches[0].shape[-4:-2])

    def check(self) -> None:
        """Reads no tensor's values."""
        expect_tensors(page_table=self.page_table, prefix_lens=self.prefix_lens, accepted=self.accepted)
        expect_device(self.caches[0].device, **vars(self))
        expect_caches(self.caches)
        expect("accepted", self.accepted, INDEX, ("batch", "tokens"))
        batch, width = self.accepted.shape
        expect("prefix_lens", self.prefix_lens, INDEX, (batch,))
        expect_ints(kept_tokens=self.kept_tokens, ring_size=self.ring_size)
        self.page_map.check(batch)
        if self.ring_size and width > self.page_map.cycle:
            raise ValueError(
                f"accepted has {width} columns, but the ring cycles through {self.page_map.cycle} slots"
            )

    def place(self) -> tuple[Slots, Slots]:
        """The sources and destinations of the tokens that move. Refuses any outside the cache."""
        expect_within("accepted", self.accepted, -1)
        ranks = torch.arange(self.accepted.shape[1], device=self.accepted.device)
        sequences, ranks = ((self.accepted >= 0) & (self.accepted != ranks)).nonzero(as_tuple=True)
        prefixes = self.prefix_lens[sequences].long()
        expect_within("prefix_lens", prefixes, 0)
        sources = prefixes + self.accepted[sequences, ranks]
        if self.ring_size:
            laps = sources - prefixes.clamp(min=self.page_map.kept_tokens) >= self.page_map.cycle
            for draft in (sources - prefixes)[laps].tolist():
                raise ValueError(
                    f"accepted names draft {draft}, but the ring cycles through {self.page_map.cycle} slots"
                )
        expect_within(
            "the tokens given by prefix_lens and accepted", sources.maximum(prefixes + ranks), 0, LARGEST_INT
        )
        return (
            self.page_map.slots(sequences, sources, "prefix_lens and accepted"),
            self.page_map.slots(sequences, prefixes + ranks, "prefix_lens"),
        )
