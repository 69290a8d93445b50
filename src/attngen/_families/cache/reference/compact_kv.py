"""Compacts a cache to the tokens that each head keeps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._core.checks import expect_within
from attngen._core.declared import checked
from attngen._core.page_map import PageMap
from attngen._families.cache.reference.move_kv import checked_caches, copy_within
from attngen_families.cache.move_kv import CompactKv

Places = tuple[Tensor, Tensor, Tensor]  # pages, offsets within them, and heads


def compact_kv(
    caches: Tensor | Sequence[Tensor], page_table: Tensor, chosen: Tensor, *, kv_starts: Tensor | None = None
) -> None:
    """`attngen.compact_kv` in plain PyTorch."""
    checked(CompactKv, locals())
    caches = checked_caches(caches, page_table)
    heads, *others = sorted({cache.shape[-2] for cache in caches})
    if others:
        raise ValueError(f"caches have {[heads, *others]} heads, but each needs the same number")
    if (lists := chosen.shape[1]) not in (heads, 1):
        raise ValueError(
            f"chosen must have a list for each of the {heads} heads, or one for all, got {lists}"
        )
    page_map = PageMap.of(caches[0], page_table, kv_starts)
    copy_within(caches, *_moves(page_map, chosen.expand(-1, heads, -1).long()))


def _moves(page_map: PageMap, chosen: Tensor) -> tuple[Places, Places]:
    """The sources and destinations of the tokens that move. Refuses any outside the cache."""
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
        (*page_map.slots(sequences, chosen[moves], "chosen"), heads),
        (*page_map.slots(sequences, ranks, "chosen"), heads),
    )
