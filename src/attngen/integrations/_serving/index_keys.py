"""DeepSeek-V4.1 makes an index key of each compressed row, as that is before its rotation."""

from torch import Tensor

from attngen import indexer, linear
from attngen._layer.compression import Tables, rotate_last


def append_index_keys(
    rows: Tensor,
    projection: Tensor,
    norm_weight: Tensor,
    eps: float,
    rope: Tables,
    cache: Tensor,
    slots: Tensor,
    positions: Tensor,
    ratio: int,
) -> None:
    """`rows` is the `out` of `compress_kv`. Only the last token of a group has a row there, and a slot."""
    if rows.is_meta:
        projection, norm_weight = projection.to("meta"), norm_weight.to("meta")
    keys = rows.to(projection.dtype) @ projection.data.T
    linear.gated_norm(keys, None, norm_weight.data, eps=eps, out=keys)
    rotate_last(keys[:, None], rope, positions if ratio == 1 else positions - positions % ratio)
    indexer.append(keys, cache, slot_mapping=slots, power_of_two=True)
