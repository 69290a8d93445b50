"""Gives a case the masks, biases and key lists that its variant names, in awkward forms."""

import math
from typing import Any

from attngen._core.verifying.decks import Decks
from attngen._families.attention.cases.case import Case

PATTERNS = ("chunks", "key_ranges", "custom_mask", "bias", "distance_bias", "token_sinks", "key_blocks")

_AXES = ("bhq", "bhq", "bq", "hq", "q", "bh", "b", "")
_MASK_BLOCKS = ((1, 1), (128, 128), (16, 16), (7, 5), (64, 33), (3, 200), (1000, 48))
_FINE_BLOCKS = ((64, 64), (128, 64), (64, 192))
_BIASES: tuple[dict[str, Any], ...] = (
    {"bias": "same", "aligned_bias": True},
    {"bias": "same"},
    {"bias": "fp32"},
    {"bias": "same", "bias_extent": 150},
    {"bias": "fp32", "bias_extent": 5},
)
_KEY_BLOCKS = (4, 8, 12, 16, 48, 128, 256)
_MOST_DECODED_TOKENS = 127  # beyond which lists for each query may go to their own family
_MOST_ENTRIES = 1 << 24
_SMALL_BATCH = 8


def with_patterns(case: Case, variant: dict[str, Any], key_tile: int, decks: Decks) -> Case:
    options: dict[str, Any] = {}
    if variant.get("chunks"):
        options["chunk_size"] = decks.deal("chunk", (1, 7, key_tile, key_tile + 1, 100, 1000, 2**30))
    if variant.get("key_ranges"):
        options["key_ranges"] = decks.deal("key_ranges", ("spans", "scattered"))
    if variant.get("custom_mask"):
        options["mask"] = decks.deal("mask", ("blocks", "bits", "bool"))
        options["mask_block"] = decks.deal("mask_block", _MASK_BLOCKS)
        options |= {name: _axes(case, decks, name) for name in ("mask_axes", "bits_axes")}
    if variant.get("fine_mask"):
        options |= {"mask": "blocks", "mask_block": decks.deal("fine_block", _FINE_BLOCKS)}
    if variant.get("bias"):
        options |= decks.deal("bias", _BIASES) | {"bias_axes": _axes(case, decks, "bias_axes")}
        if case.tree_words:
            options["bias_extent"] = None
    if variant.get("custom_mask") or variant.get("bias"):
        options["far_edges"] = decks.deal("far_edges", (False, True))
    if variant.get("distance_bias"):
        options["distance_reach"] = decks.deal("distance_reach", (0, 3, 128, 5000))
    if variant.get("key_blocks"):
        options |= _key_lists(case, variant.get("rows"), decks)
    return case.but(token_sinks=variant["token_sinks"], **options)


def _axes(case: Case, decks: Decks, deck: str) -> str:
    """Those along which a tensor varies. A huge one is broadcast along more."""
    axes, sizes = decks.deal(deck, _AXES), {"b": case.batch, "h": case.heads, "q": case.longest_query}
    while axes and case.longest_keys * math.prod(sizes[axis] for axis in axes) > _MOST_ENTRIES:
        axes = axes[1:]
    return axes


def _key_lists(case: Case, decode_rows: int | None, decks: Decks) -> dict[str, Any]:
    options: dict[str, Any] = {
        "key_lists": decks.deal("key_lists", ("sequence", "query")) if decode_rows else "sequence",
        "key_block_size": decks.deal("key_block_size", _KEY_BLOCKS),
        "lists_by_head": decks.deal("lists_by_head", (True, True, False)),
    }
    if options["key_lists"] == "sequence":
        return options
    if decode_rows != 16:  # a tile holds one token, so only a large group of heads makes it wide
        options["heads"] = case.kv_heads * decks.deal("wide group", (17, 32, 40))
    if case.batch <= _SMALL_BATCH and decks.deal("many queries", (False, True)):
        options["lengths"] = tuple(
            (min(7 * queries, _MOST_DECODED_TOKENS), keys) for queries, keys in case.lengths
        )
    return options
