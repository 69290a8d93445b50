"""What DeepSeek-V4 adds to sparse attention: ranges of keys, and the output's inverse rotation."""

import torch
from torch import Tensor

from attngen._core.checks import expect_within
from attngen._core.page_map import PageMap
from attngen._core.ragged_rows import unrolled
from attngen_families.mla.mla import Mla

_MOST_FREQUENCIES = 32


def listed(call: Mla, cache: Tensor, bounds: Tensor, table: Tensor | None, longest: int | None) -> Tensor:
    """The slots of each query's range, and then -1."""
    assert table is not None
    if cache.ndim != 4:
        raise ValueError(f"a cache with ranges must be [pages, page_size, 1, row], got {list(cache.shape)}")
    sequences, batch = call.sequences, len(bounds) if bounds.ndim == 3 else 1
    if sequences is None:
        if len(table) != batch:
            raise ValueError(
                f"the ranges' page_table must have a row for each of q's {batch} sequences, "
                f"unless `sequences` is given, got {len(table)}"
            )
        sequences = torch.arange(batch, device=bounds.device)[:, None].expand(batch, bounds.shape[-2])
    page_map, starts = PageMap.of(cache, table), bounds[..., 0].flatten().clamp(min=0).long()
    counts, sequences = (bounds[..., 1].flatten() - starts).clamp(min=0), sequences.flatten()
    expect_within("the ranges' lengths, which longest bounds,", counts, 0, (longest or 0) + 1)
    expect_within("sequences", sequences[counts > 0], 0, len(table))
    expect_within("the ends of bounds", (starts + counts)[counts > 0], 0, page_map.capacity + 1)

    most = int(counts.max()) if len(counts) else 0
    queries, keys = unrolled(counts)
    pages, offsets = page_map.slots(sequences[queries].long(), starts[queries] + keys, "bounds")
    slots = bounds.new_full((len(counts), most), -1)
    slots[queries, keys] = (pages * page_map.page_size + offsets).int()
    return slots.view(*bounds.shape[:-1], most)


def turned_back(call: Mla, values: Tensor, has_keys: Tensor) -> Tensor:
    """`values` is `[queries, 1, heads, channels]`. A query without keys may have any position."""
    cos, sin, positions = call.inverse_cos, call.inverse_sin, call.positions
    assert cos is not None and sin is not None and positions is not None
    if not cos.numel() or cos.shape[1] > _MOST_FREQUENCIES or 2 * cos.shape[1] > values.shape[-1]:
        raise ValueError(
            f"inverse_rope's cos must have a position and from 1 to {_MOST_FREQUENCIES} frequencies, "
            f"got shape {list(cos.shape)}"
        )
    positions = positions.flatten() * has_keys
    expect_within("positions", positions, 0, len(cos))
    cos, sin = (table[positions][:, None, None].to(values.dtype) for table in (cos, sin))
    kept, rotated = values.tensor_split([-2 * cos.shape[-1]], -1)
    x, y = rotated[..., ::2], rotated[..., 1::2]
    return torch.cat([kept, torch.stack([x * cos + y * sin, y * cos - x * sin], -1).flatten(-2)], -1)
