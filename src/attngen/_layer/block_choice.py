"""How a token of MiniMax-M3 chooses the blocks of keys that it attends."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.room import Room

_BUDGET = 256 << 20  # bytes of scores at any time


class BlockIndexer(NamedTuple):
    """Has each token attend, for each KV head, only its `topk` best blocks of keys.

    Attributes:
        head_dim: Of a token's index key, and of its index query for each KV head.
        block_size: Keys in a block.
        topk: How many blocks are attended, the forced ones included.
        first_blocks: So many leading blocks are always attended.
        last_blocks: Likewise, the last blocks up to the token's own.
        q_norm_weight: `[head_dim]`, for the index queries' norm.
        k_norm_weight: float32 `[head_dim]`, for the index keys'.
    """

    head_dim: int
    block_size: int
    topk: int
    first_blocks: int = 0
    last_blocks: int = 1
    q_norm_weight: Tensor | None = None
    k_norm_weight: Tensor | None = None

    def takes_all(self, keys: int) -> bool:
        return keys <= self.topk * self.block_size


def choose_blocks(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor,
    settings: BlockIndexer,
    *,
    max_keys: int,
    out: Tensor,
    workspace: Tensor | None = None,
) -> None:
    """Fills `out`, `[tokens, heads, topk]`, for as many ragged tokens at a time as there is room for."""
    tokens, heads = q.shape[:2]
    blocks, room = max(-(-max_keys // settings.block_size), 1), Room(workspace, q=q, out=out)
    budget = _BUDGET if workspace is None else min(_BUDGET, len(workspace))
    at_once = max(min(budget // (heads * blocks * torch.float32.itemsize), tokens), 1)
    dtype = torch.promote_types(q.dtype, torch.float32)
    scores = room.new(q, at_once, heads, blocks, dtype=dtype)
    forced: dict[str, Any] = {"first_blocks": settings.first_blocks, "last_blocks": settings.last_blocks}
    for first in range(0, tokens, at_once):
        part, count = slice(first, first + at_once), min(at_once, tokens - first)
        offsets, lengths = cu_seqlens_q, kv_lens
        if count < tokens:  # a sequence that goes on in the next part ends earlier in this one
            offsets = (cu_seqlens_q - first).clamp(0, count)
            lengths = kv_lens - (cu_seqlens_q[1:] - first - count).clamp(min=0)
        paging = cache, page_table, lengths
        indexer.block_maxima(
            q[part],
            *paging,
            block_size=settings.block_size,
            cu_seqlens_q=offsets,
            out=scores[:count],
            **forced,
        )
        chosen = out[part].view(-1, settings.topk)
        # A bad page's blocks are chosen, so that attention finds it too.
        indexer.topk(scores[:count].flatten(0, 1), settings.topk, nan_is_highest=True, out=chosen)
