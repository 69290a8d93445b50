"""T5's relative-position buckets, as a distance bias."""

import math

import torch
from torch import Tensor

from attngen._core.checks import require_tensor


def t5_bias(table: Tensor, *, max_distance: int, bidirectional: bool) -> Tensor:
    """Spreads T5's learned table over distances. Build it once for a model, and pass it as `distance_bias`.

    Args:
        table: `[buckets, heads]`, the weight of a model's `relative_attention_bias`.
        max_distance: Keys this far from the query, or further, share the last bucket.
        bidirectional: True for an encoder, where half of the buckets are for keys after the query.

    Returns:
        float32 `[heads, 2 * max_distance + 1]`, on the table's device.
    """
    require_tensor("table", table)
    sides = 2 if bidirectional else 1
    if table.ndim != 2 or len(table) < 2 * sides:
        raise ValueError(
            f"table must be [buckets, heads] with at least {2 * sides} buckets, got {list(table.shape)}"
        )
    buckets = len(table) // sides
    exact = buckets // 2  # distances below this have a bucket each
    if not isinstance(max_distance, int) or max_distance <= exact:
        raise ValueError(
            f"max_distance must be an int above the {exact} exact distances, got {max_distance!r}"
        )

    ahead = torch.arange(-max_distance, max_distance + 1, device=table.device)
    distance = ahead.abs() if bidirectional else (-ahead).clamp(min=0)
    # In float32 and in this order: rounding decides the bucket of a distance that lies on an edge.
    fraction = (distance.clamp(min=exact).float() / exact).log() / math.log(max_distance / exact)
    far = (exact + (fraction * (buckets - exact)).long()).clamp(max=buckets - 1)
    bucket = torch.where(distance < exact, distance, far)
    if bidirectional:
        bucket = bucket + buckets * (ahead > 0)
    return table[bucket].T.float().contiguous()
