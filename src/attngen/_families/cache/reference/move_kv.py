"""Moves accepted draft tokens into place."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT, REAL, expect_within, tensor_list
from attngen._core.declared import checked, require_one_device
from attngen._core.formats import is_quantized
from attngen._core.overlap import is_same_view, overlap, require_writable
from attngen._core.page_map import PageMap, Slots, as_bytes
from attngen_families.cache.move_kv import MoveKv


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
    call = checked(MoveKv, locals())
    caches = checked_caches(caches, page_table)
    page_map = PageMap.of(caches[0], page_table, kv_starts, kept_tokens, ring_size)
    if ring_size and call.size.tokens > page_map.cycle:
        raise ValueError(
            f"accepted has {call.size.tokens} columns, but the ring cycles through {page_map.cycle} slots"
        )
    copy_within(caches, *_moves(page_map, prefix_lens, accepted))


def checked_caches(given: Tensor | Sequence[Tensor], page_table: Tensor) -> list[Tensor]:
    first, *_ = caches = tensor_list("caches", given)
    require_one_device([*(("caches", cache) for cache in caches), ("page_table", page_table)])
    for cache in caches:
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
    return caches


def copy_within(
    caches: Sequence[Tensor], sources: tuple[Tensor, ...], destinations: tuple[Tensor, ...]
) -> None:
    """The indices are pages, offsets and, unless whole tokens move, heads."""
    by_slot = [as_bytes(cache).movedim((-4, -3, -2), (0, 1, 2)) for cache in caches]
    moved = [cache[sources] for cache in by_slot]  # all first, since layers may share a cache
    for cache, tokens in zip(by_slot, moved, strict=True):
        cache[destinations] = tokens


def _moves(page_map: PageMap, prefix_lens: Tensor, accepted: Tensor) -> tuple[Slots, Slots]:
    """The sources and destinations of the tokens that move. Refuses any outside the cache."""
    expect_within("accepted", accepted, -1)
    ranks = torch.arange(accepted.shape[1], device=accepted.device)
    sequences, ranks = ((accepted >= 0) & (accepted != ranks)).nonzero(as_tuple=True)
    prefixes = prefix_lens[sequences].long()
    expect_within("prefix_lens", prefixes, 0)
    sources = prefixes + accepted[sequences, ranks]
    if page_map.ring_size:
        laps = sources - prefixes.clamp(min=page_map.kept_tokens) >= page_map.cycle
        for draft in (sources - prefixes)[laps].tolist():
            raise ValueError(
                f"accepted names draft {draft}, but the ring cycles through {page_map.cycle} slots"
            )
    expect_within(
        "the tokens given by prefix_lens and accepted", sources.maximum(prefixes + ranks), 0, LARGEST_INT
    )
    return (
        page_map.slots(sequences, sources, "prefix_lens and accepted"),
        page_map.slots(sequences, prefixes + ranks, "prefix_lens"),
    )
