"""Compacts a cache to the tokens that each head keeps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from attngen._core.checks import INDEX, expect, expect_device, expect_tensors, expect_within, tensor_list
from attngen._core.page_map import PageMap
from attngen._families.cache.reference.move_kv import copy_within, expect_caches

Places = tuple[Tensor, Tensor, Tensor]  # pages, offsets within them, and heads


def compact_kv(
    caches: Tensor | Sequence[Tensor], page_table: Tensor, chosen: Tensor, *, kv_starts: Tensor | None = None
) -> None:
    """`attngen.compact_kv` in plain PyTorch."""
    problem = CompactProblem(tensor_list("caches", caches), page_table, chosen, kv_starts)
    problem.check()
    copy_within(problem.caches, *problem.place())


@dataclass(frozen=True)
class CompactProblem:
    caches: Sequence[Tensor]
    page_table: Tensor
    chosen: Tensor
    kv_starts: Tensor | None

    @property
    def page_map(self) -> PageMap:
        return PageMap(self.page_table, self.kv_starts, 0, 0, *self.caches[0].shape[-4:-2])

    @property
    def heads(self) -> int:
        return self.caches[0].shape[-2]

    def check(self) -> None:
        """Reads no tensor's values."""
        expect_tensors(page_table=self.page_table, chosen=self.chosen)
        expect_device(self.caches[0].device, **vars(self))
        expect_caches(self.caches)
        if len(counts := {cache.shape[-2] for cache in self.caches}) > 1:
            raise ValueError(f"caches have {sorted(counts)} heads, but each needs the same number")
        lists = 1 if self.chosen.shape[1:2] == (1,) else self.heads
        expect("chosen", self.chosen, INDEX, ("batch", lists, "tokens"))
        self.page_map.check(len(self.chosen))

    def place(self) -> tuple[Places, Places]:
        """The sources and destinations of the tokens that move. Refuses any outside the cache."""
        chosen = self.chosen.expand(-1, self.heads, -1).long()
        expect_within("chosen", chosen, -1)
        earlier, later = chosen[..., :-1], chosen[..., 1:]
        if len(unordered := ((later >= 0) & ((later <= earlier) | (earlier < 0))).nonzero()):
            sequence, head, rank = unordered[0].tolist()
            raise ValueError(
                f"chosen[{sequence}, {head}] has {chosen[sequence, head, rank : rank + 2].tolist()} at index "
                f"{rank}, but needs to ascend, with any -1 at its end"
            )
        moves = chosen > torch.arange(chosen.shape[-1], device=chosen.device)
        sequences, heads, ranks = moves.nonzero(as_tuple=True)
        return (
            (*self.page_map.slots(sequences, chosen[moves], "chosen"), heads),
            (*self.page_map.slots(sequences, ranks, "chosen"), heads),
        )
