"""The fine scales that go with 8-bit queries, keys and values in the style of SageAttention."""

from typing import NamedTuple

from torch import Tensor


class SageScales(NamedTuple):
    """float32 scales, where real = stored * scale. Any of the three may be None.

    Blocks run along a tensor's token axis, so in a ragged one a block may span sequences.

    Attributes:
        q: `[batch, heads, blocks]`, or `[heads, blocks]` for ragged queries.
        k: Likewise, by KV head.
        v: `[kv_heads, dim_v]` or `[batch, kv_heads, dim_v]`.
        block_size: The tokens in a block of `q`, and in a block of `k`.
    """

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    block_size: tuple[int, int]


def unpack(sage: SageScales) -> tuple[Tensor | None, Tensor | None, Tensor | None, int | None, int | None]:
    """The scales and then the block sizes, as the binding takes them."""
    if not isinstance(sage, SageScales):
        raise TypeError(f"sage must be an attngen.SageScales, got {type(sage).__name__}")
    q_block, k_block = block_sizes("sage.block_size", sage.block_size)
    return sage.q, sage.k, sage.v, None if sage.q is None else q_block, None if sage.k is None else k_block


def block_sizes(name: str, sizes: tuple[int, int]) -> tuple[int, int]:
    is_pair = isinstance(sizes, (tuple, list)) and len(sizes) == 2
    if not is_pair or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError(f"{name} must be a pair of positive ints (queries, keys), got {sizes!r}")
    return sizes
