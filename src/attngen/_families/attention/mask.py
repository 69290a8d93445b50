"""Custom masks, in the form that lets kernels skip what is hidden."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._core.checks import LENGTH_LIMIT, require_tensor

HIDDEN, VISIBLE, BY_BITS = range(3)
WORD_BITS = 32

_BLOCK = 16  # tokens and keys: the keys of a block are half a word
_ALL = LENGTH_LIMIT - 1
_PACKED_AT_ONCE = 1 << 26


class Mask(NamedTuple):
    """Which keys each query may see, by sequence, query head, query i and key j.

    It must cover the queries and keys of every sequence that it is used for.

    Attributes:
        blocks: uint8 `[batch | 1, heads | 1, query blocks, key blocks]`. 0 hides a block, 1 shows it, and 2
            leaves it to `bits`.
        block_size: A block's `(tokens, keys)`.
        bits: int32 `[batch | 1, heads | 1, tokens | 1, words]`. Bit j % 32 of word j // 32 shows key j.
        keys: How many keys it was made for, if its last block or word has room for more.
    """

    blocks: Tensor
    block_size: tuple[int, int]
    bits: Tensor | None = None
    keys: int | None = None

    @staticmethod
    def from_bool(dense: Tensor) -> "Mask":
        """Packs a bool `[batch | 1, heads | 1, tokens | 1, keys | 1]`, in which True is visible."""
        _require_bools("dense", dense, "tokens, keys")
        *_, tokens, keys = dense.shape
        return Mask.from_blocks(dense, (_ALL if tokens == 1 else 1, _ALL)) if keys == 1 else in_bits(dense)

    @staticmethod
    def from_blocks(blocks: Tensor, block_size: tuple[int, int]) -> "Mask":
        """A block-sparse mask, from a bool `[batch | 1, heads | 1, query blocks, key blocks]`."""
        _require_bools("blocks", blocks, "query blocks, key blocks")
        stored = blocks.to(torch.uint8, memory_format=torch.contiguous_format)
        return Mask(stored, _checked_block_size(block_size))


def in_bits(dense: Tensor) -> Mask:
    """`Mask.from_bool`, but a single key is not broadcast, so there always are bits."""
    batch, heads, tokens, keys = dense.shape
    rows = max(1, _PACKED_AT_ONCE // max(1, batch * heads * keys))
    bits = torch.cat([_packed(slab) for slab in torch.split(dense, rows, dim=2)], dim=2)
    if tokens == 1:
        return Mask(_summary(bits, 1), (_ALL, _BLOCK), bits, keys)
    return Mask(_summary(bits, _BLOCK), (_BLOCK, _BLOCK), bits, keys)


def mask_arguments(mask: Mask) -> dict[str, object]:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask must be an attngen.Mask, such as Mask.from_bool makes, got {type(mask).__name__}"
        )
    if not isinstance(mask.blocks, Tensor):
        raise TypeError(f"mask.blocks must be a tensor, got {type(mask.blocks).__name__}")
    tokens, keys = _checked_block_size(mask.block_size)
    sizes = {"mask_block_tokens": tokens, "mask_block_keys": keys, "mask_keys": mask.keys}
    return {"mask_blocks": mask.blocks, "mask_bits": mask.bits, **sizes}


def _checked_block_size(size: tuple[int, int]) -> tuple[int, int]:
    if not isinstance(size, (tuple, list)) or len(size) != 2 or not all(map(_is_count, size)):
        raise ValueError(f"block_size must be a pair (tokens, keys) of ints of at least 1, got {size!r}")
    return size[0], size[1]


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _require_bools(name: str, tensor: Tensor, last_axes: str) -> None:
    if require_tensor(name, tensor).dtype != torch.bool or tensor.ndim != 4:
        raise ValueError(
            f"{name} must be bool [batch, heads, {last_axes}], got {tensor.dtype} {list(tensor.shape)}"
        )


def _packed(dense: Tensor) -> Tensor:
    *leading, keys = dense.shape
    words = -(-keys // WORD_BITS)
    padded = pad(dense, (0, words * WORD_BITS - keys)).reshape(-1, 8).to(torch.uint8)
    shifts = torch.arange(8, dtype=torch.uint8, device=dense.device)
    return (padded << shifts).sum(-1, dtype=torch.uint8).view(torch.int32).view(*leading, words)


def _summary(bits: Tensor, block_tokens: int) -> Tensor:
    """Blocks that reach past an edge count as mixed, unless they are hidden."""
    batch, heads, tokens, words = bits.shape
    query_blocks = -(-tokens // block_tokens)
    halves = pad(bits, (0, 0, 0, query_blocks * block_tokens - tokens)).flatten().view(torch.int16)
    halves = halves.view(batch, heads, query_blocks, block_tokens, 2 * words)
    some, every = (halves != 0).any(-2), (halves == -1).all(-2)
    return torch.where(every, VISIBLE, some.to(torch.uint8) * BY_BITS)
