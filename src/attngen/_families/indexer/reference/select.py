"""Selection as the top-k of the whole logits. It takes no budget."""

import torch
from torch import Tensor

from attngen._families.indexer.reference.formats import Pair
from attngen._families.indexer.reference.logits import Queries, evaluate, packed_call, paged_call
from attngen._families.indexer.reference.topk import topk


def select(
    q: Queries,
    keys: Pair,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    k: int,
    *,
    max_keys: int | None = None,
    logits_dtype: torch.dtype = torch.float32,
    relative: bool = False,
    nan_is_highest: bool = False,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
) -> Tensor:
    """As `attngen.indexer.select`."""
    call = packed_call(q, keys, weights, starts, ends, True, max_keys, logits_dtype)
    return topk(
        evaluate(**call, whole_ranges=True),
        k,
        starts=starts,
        compressed=max_keys is not None,
        relative=relative,
        nan_is_highest=nan_is_highest,
        page_table=page_table,
        page_size=page_size,
        sequences=sequences,
        out=out,
        counts_out=counts_out,
    )


def paged_select(
    q: Queries,
    cache: Tensor,
    weights: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    k: int,
    *,
    max_keys: int | None = None,
    logits_dtype: torch.dtype = torch.float32,
    slots: bool = False,
    indices: Tensor | None = None,
    out: Tensor | None = None,
    counts_out: Tensor | None = None,
) -> Tensor:
    """As `attngen.indexer.paged_select`."""
    call = paged_call(q, cache, weights, page_table, kv_lens, True, max_keys, logits_dtype)
    return topk(
        evaluate(**call, indices=indices, whole_ranges=True),
        k,
        page_table=page_table if slots else None,
        page_size=cache.shape[1] if slots else None,
        out=out,
        counts_out=counts_out,
    )
