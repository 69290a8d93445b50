"""Masks and biases for self-attention. Each gives its options, and which pairs they leave visible."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import attngen
from benchmarks import inputs

Pattern = tuple[dict[str, Any], Tensor]

_BLOCK = 128
_CHUNK = 2048
DOCUMENT = 1000
_PASSAGE = 64


def quarter_of_blocks(heads: int, tokens: int) -> Pattern:
    """Each row of blocks keeps a random quarter."""
    count = tokens // _BLOCK
    blocks = torch.rand(count, count, device=inputs.DEVICE).argsort() < count // 4
    mask = attngen.Mask.from_blocks(blocks[None, None], (_BLOCK, _BLOCK))
    return {"mask": mask}, blocks.repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)


def chunks(heads: int, tokens: int) -> Pattern:
    return {"chunk_size": _CHUNK}, _same_run(tokens, _CHUNK)


def documents(heads: int, tokens: int) -> Pattern:
    return _as_bits(_same_run(tokens, DOCUMENT))


def random_bits(heads: int, tokens: int) -> Pattern:
    """The worst case: no block is wholly hidden or wholly visible."""
    return _as_bits(torch.rand(tokens, tokens, device=inputs.DEVICE) < 0.5)


def dense_bias(heads: int, tokens: int) -> Pattern:
    return {"bias": inputs.normal(1, heads, tokens, tokens)}, _same_run(tokens, tokens)


def t5_bias(heads: int, tokens: int) -> Pattern:
    table = attngen.t5_bias(inputs.normal(32, heads), max_distance=128, bidirectional=True)
    return {"distance_bias": table}, _same_run(tokens, tokens)


def block_merits(batch: int, queries: int, kv_heads: int, keys: int, block_size: int) -> Tensor:
    """Scores [batch, queries, kv_heads, blocks] for a query's choice of blocks, shaped like an indexer's.

    The first block, the query's own and the one before it always win. Of the others, some are liked by all
    queries, some by a run of neighbours, and some by one query alone.
    """
    blocks = torch.arange(keys // block_size, device=inputs.DEVICE)
    positions = torch.arange(keys - queries, keys, device=inputs.DEVICE)
    merits = torch.zeros(batch, queries, kv_heads, len(blocks), device=inputs.DEVICE)
    for run, weight in ((queries, 1.0), (_PASSAGE, 1.0), (1, 0.5)):
        liking = torch.randn(batch, -(-queries // run), kv_heads, len(blocks), device=inputs.DEVICE)
        merits += weight * liking.repeat_interleave(run, 1)[:, :queries]
    behind = (positions[:, None] // block_size - blocks)[:, None]
    return merits.masked_fill((blocks == 0) | (behind <= 1), torch.inf).masked_fill(behind < 0, -torch.inf)


def _same_run(tokens: int, length: int) -> Tensor:
    runs = torch.arange(tokens, device=inputs.DEVICE) // length
    return runs[:, None] == runs


def _as_bits(visible: Tensor) -> Pattern:
    return {"mask": attngen.Mask.from_bool(visible[None, None])}, visible


PATTERNS: dict[str, Callable[[int, int], Pattern]] = {
    pattern.__name__: pattern
    for pattern in (quarter_of_blocks, chunks, documents, random_bits, dense_bias, t5_bias)
}
