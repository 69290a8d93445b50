"""Picks the highest scores of each row."""

from typing import Any

from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.operation import Operator
from attngen._core.signatures import implemented_by
from attngen._families.indexer.reference import topk as reference
from attngen_families.indexer.topk import TopK

TOPK = Operator(TopK, on_cpu=reference.choose)


def _topk(scores: Tensor, k: int, *, out: Tensor | None = None, **options: Any) -> Tensor:
    if require_tensor("scores", scores).ndim != 2:
        raise ValueError(f"scores must have shape [rows, columns], got {list(scores.shape)}")
    out = reference.result_for(scores, scores.shape[0], k, out)
    TOPK.run({"scores": scores, "out": out, **options})
    return out


@implemented_by(_topk)
def topk(
    scores: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    compressed: bool = False,
    relative: bool = False,
    nan_is_highest: bool = False,
    blocks: Tensor | None = None,
    block_size: int | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
) -> Tensor:
    """Finds the keys with the `k` highest scores of each row, exactly.

    Of equal scores the lower key wins. NaN and -inf are not chosen. Nothing outside a range is read.

    Args:
        scores: float32, bfloat16 or float16 `[rows, columns]`, with any row stride. Column j holds key j.
        k: How many to choose. It may exceed the number of columns.
        starts: int32 `[rows]`: each row's first key. By default, or if negative, 0.
        ends: int32 `[rows]`: one past each row's last key. The columns limit it too.
        compressed: Column 0 of a row holds its first key, as in logits made with `max_keys`.
        relative: Count the results from the row's first key.
        nan_is_highest: NaN counts as +inf. The keys of a bad page are then chosen, for attention to fail on.
        blocks: int32 `[rows, n]`, for logits that were made with it. A chosen column is then reported as its
            key, counted from the row's first, in the order of the columns. `ends` counts columns.
        block_size: The keys in such a block.
        page_table: int32 `[batch, pages]`. The results are then cache slots, `page * page_size + offset`,
            taking a row's first key as token 0 of its sequence.
        page_size: The tokens in a page.
        sequences: int32 `[rows]`: each row's row of `page_table`. By default they are shared out evenly.
        out: Where to write the result.
        counts_out: int32 `[rows]`, which receives how many keys each row chose.

    Returns:
        int32 `[rows, k]`: the chosen keys from first to last, and then -1.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
