"""A run of rows for each query, which `mla.sparse` takes in place of a list."""

from typing import Any, NamedTuple

from torch import Tensor

from attngen._core.checks import require_tensor


class Ranges(NamedTuple):
    """For each query, a run of the rows that its sequence's pages hold. It needs a `rope_dim` of 0.

    Attributes:
        page_table: int32 `[sequences, pages]`. Only the pages within a range are read.
        bounds: int32 `[..., 2]`, with q's leading shape: each query's first row, and the one after its last.
            A start below 0 counts as 0, and a range that ends where it starts, or earlier, is empty.
        longest: An upper bound on the ranges' lengths, by which the work is shared out.
    """

    page_table: Tensor
    bounds: Tensor
    longest: int


def keys_of(chosen: Tensor | Ranges, pool: str = "") -> dict[str, Any]:
    """`indices`, or with a `pool` of "extra_" `extra_indices`, as the operation declares it."""
    if not isinstance(chosen, Ranges):
        return {f"{pool}indices": require_tensor(f"{pool}indices", chosen)}
    return {
        f"{pool}ranges": require_tensor("the ranges' bounds", chosen.bounds),
        f"{pool}range_table": chosen.page_table,
        f"{pool}longest_range": chosen.longest,
    }
