"""Where tokens are in a paged cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attngen._core.checks import expect_within

Slots = tuple[Tensor, Tensor]  # pages, and offsets within them


@dataclass(frozen=True)
class PageMap:
    page_table: Tensor
    kv_starts: Tensor | None
    kept_tokens: int
    ring_size: int
    pages: int
    page_size: int

    @classmethod
    def of(
        cls,
        cache: Tensor,
        page_table: Tensor,
        kv_starts: Tensor | None = None,
        kept_tokens: int | None = None,
        ring_size: int | None = None,
    ) -> "PageMap":
        """`cache` is [..., pages, page_size, heads, dim]. Refuses a ring that does not fit."""
        page_map = cls(page_table, kv_starts, kept_tokens or 0, ring_size or 0, *cache.shape[-4:-2])
        if ring_size and not page_map.kept_tokens < ring_size <= page_map.capacity:
            raise ValueError(
                f"ring_size must exceed kept_tokens, {page_map.kept_tokens}, and fit the page table's "
                f"{page_map.capacity} slots, got {ring_size}"
            )
        return page_map

    @property
    def capacity(self) -> int:
        return self.page_table.shape[1] * self.page_size

    @property
    def cycle(self) -> int:
        return self.ring_size - self.kept_tokens

    def expect_room(self, lengths: Tensor, source: str) -> None:
        """Refuses `lengths` [batch] that the sequences have no room for. Those of 0 or less are padding."""
        used = lengths > 0
        ends = lengths[used].long()
        if self.kv_starts is not None:
            expect_within("kv_starts", self.kv_starts[used], 0, self.capacity + 1)
            ends = ends + self.kv_starts[used]
        if not self.ring_size:
            expect_within(f"the slots given by {source}", ends - 1, 0, self.capacity)

    def slots(self, sequences: Tensor, tokens: Tensor, source: str) -> Slots:
        """Refuses a token outside the cache. `source` names the arguments that the tokens came from."""
        if self.ring_size:
            tokens = ring_slots(tokens, self.kept_tokens, self.ring_size)
        if self.kv_starts is not None:
            expect_within("kv_starts", self.kv_starts[sequences], 0, self.capacity + 1)
            tokens = tokens + self.kv_starts[sequences]
        expect_within(f"the slots given by {source}", tokens, 0, self.capacity)
        pages = self.page_table[sequences, tokens // self.page_size].long()
        expect_within("the pages in use in page_table", pages, 0, self.pages)
        return pages, tokens % self.page_size


def ring_slots(tokens: Tensor, kept: int, ring_size: int) -> Tensor:
    """The first `kept` tokens have their own slots, and the others cycle through the rest."""
    return torch.where(tokens < kept, tokens, kept + (tokens - kept) % (ring_size - kept))


def as_bytes(tensor: Tensor) -> Tensor:
    """PyTorch cannot index every one-byte dtype."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
