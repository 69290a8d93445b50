"""Masks and biases that come as tensors. Results broadcast against [sequences, heads, queries, keys]."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._core.checks import LENGTH_LIMIT
from attngen._families.attention.mask import BY_BITS, VISIBLE, WORD_BITS
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sequences import Group


def in_key_ranges(key_ranges: Tensor, group: Group, queries: Tensor, keys: Tensor) -> Tensor:
    ranges = key_ranges.flatten(0, -2)[group.rows[:, None, queries]]
    return (ranges[..., :1] <= keys) & (keys < ranges[..., 1:])


def shown_by_mask(problem: Problem, group: Group, queries: Tensor, keys: Tensor) -> Tensor:
    assert problem.mask_blocks is not None and problem.mask_block_tokens and problem.mask_block_keys
    block_tokens, block_keys = (
        min(size, LENGTH_LIMIT) for size in (problem.mask_block_tokens, problem.mask_block_keys)
    )
    blocks = _pick(problem.mask_blocks, group, queries // block_tokens, keys // block_keys)
    if problem.checks_indices and (blocks > BY_BITS).any():
        raise ValueError(f"mask.blocks holds {int(blocks.max())}, but needs 0, 1 or 2 in every entry in use")
    if problem.mask_bits is None:
        return blocks == VISIBLE
    words = by_token(problem.mask_bits, group, queries, keys // WORD_BITS)
    bits = (words >> (keys % WORD_BITS).int()) & 1
    return (blocks == VISIBLE) | ((blocks == BY_BITS) & bits.bool())


def by_distance(table: Tensor, ahead: Tensor) -> Tensor:
    """`ahead` is [queries, keys]: how far each key lies after each query."""
    reach = table.shape[1] // 2
    return table[:, reach + ahead.clamp(-reach, reach)]


def by_query_and_distance(tables: Tensor, rows: Tensor, ahead: Tensor) -> Tensor:
    """`rows` is [sequences, queries], among all of q's tokens."""
    extent = tables.shape[-1]
    own = pad(tables.flatten(0, -3)[rows].transpose(1, 2), (0, 1))
    columns = (-ahead).masked_fill((ahead > 0) | (ahead <= -extent), extent)
    return own.gather(-1, columns.expand(*own.shape[:2], -1, -1))


def of_bias(bias: Tensor, group: Group, queries: Tensor, keys: Tensor) -> Tensor:
    return by_token(bias, group, queries, keys.new_zeros(1) if bias.shape[3] == 1 else keys)


def by_token(matrices: Tensor, group: Group, queries: Tensor, columns: Tensor) -> Tensor:
    """Entries of matrices with a row for each query token, or one row for all."""
    return _pick(matrices, group, queries.new_zeros(1) if matrices.shape[2] == 1 else queries, columns)


def _pick(matrices: Tensor, group: Group, rows: Tensor, columns: Tensor) -> Tensor:
    """Entries of [batch | 1, heads | 1, :, :]."""
    batch, heads, _, _ = matrices.shape
    sequences = group.sequences if batch > 1 else group.sequences.new_zeros(1)
    return matrices[
        sequences[:, None, None, None],
        torch.arange(heads, device=rows.device)[:, None, None],
        rows[:, None],
        columns,
    ]
