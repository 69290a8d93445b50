"""Which keys a call's lists of blocks choose."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attngen._core.checks import LENGTH_LIMIT
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sequences import Group


@dataclass(frozen=True)
class ListedBlocks:
    listed: Tensor  # bool [sequences, kv_heads | 1, queries | 1, blocks]
    size: int

    def by_any_query(self, keys: Tensor) -> Tensor:
        """[sequences, kv_heads | 1, keys]"""
        return self.listed.any(2)[..., keys // self.size]

    def visible(self, heads: int, queries: Tensor, keys: Tensor) -> Tensor:
        """[sequences, heads | 1, queries | 1, keys]"""
        _, kv_heads, rows, _ = self.listed.shape
        listed = (self.listed if rows == 1 else self.listed[:, :, queries])[..., keys // self.size]
        return listed if kv_heads == 1 else listed.repeat_interleave(heads // kv_heads, dim=1)


def listed_blocks(problem: Problem, group: Group) -> ListedBlocks | None:
    """None for a call without lists. Refuses a block that is listed twice."""
    if problem.key_blocks is not None:
        name, lists = "key_blocks", problem.key_blocks[group.sequences, :, None]
    elif problem.query_key_blocks is not None:
        name, lists = "query_key_blocks", problem.query_key_blocks.flatten(0, -3)[group.rows].transpose(1, 2)
    else:
        return None
    assert problem.key_block_size
    size = min(problem.key_block_size, LENGTH_LIMIT)
    count = -(-group.kv_len // size)
    # Entries that are skipped go to one further column.
    lists = lists.long().masked_fill((lists < 0) | (lists >= count), count).sort().values
    repeated = lists[..., 1:][(lists.diff() == 0) & (lists[..., 1:] < count)]
    if len(repeated):
        raise ValueError(f"{name} lists block {int(repeated[0])} twice, but needs distinct blocks")
    listed = torch.zeros(*lists.shape[:-1], count + 1, dtype=torch.bool, device=lists.device)
    return ListedBlocks(listed.scatter_(-1, lists, True)[..., :count], size)


def keys_to_read(blocks: ListedBlocks | None, keys: Tensor) -> tuple[Tensor, Tensor | None]:
    """The keys that some list holds, and for which sequences and KV heads. None stands for all of them."""
    if blocks is None:
        return keys, None
    wanted = blocks.by_any_query(keys)
    anywhere = wanted.any(1).any(0)
    return keys[anywhere], wanted[..., anywhere]
