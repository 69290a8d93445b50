"""The keys that each query token sees, for masks that no kernel takes as options."""

from dataclasses import replace

import torch
from torch import Tensor

from attngen._core.checks import LENGTH_LIMIT, require_tensor
from attngen.compat._flash.options import Options
from attngen.compat._flash.sequences import Tokens, per_sequence
from attngen.compat._flash.tensors import indices


def visible_keys(queries: Tokens, keys: Tokens, options: Options) -> tuple[Tensor, Tensor]:
    """Each token's first key and its number of keys, as int32 in the leading shape of the queries.

    A token of no sequence gets none. One of a sequence whose queries leave their rows gets too many, for a
    kernel to report.
    """
    counts, lengths = per_sequence(queries.lengths(), queries), per_sequence(keys.lengths(), queries)
    shard = options.shard
    totals = None if shard is None else indices("cp_tot_seqused_k", shard.total_lengths, queries.batch)
    number = queries.positions(torch.ones_like(counts))  # from 1
    own = queries.spread((lengths if totals is None else totals).long() - counts) + number - 1
    first, stop = torch.zeros_like(own), queries.spread(lengths).long()
    if (right := 0 if options.causal else options.right) is not None:
        last = own + right if shard is None else (own + right - shard.rank) // shard.ranks
        stop = stop.minimum(last + 1)
    if options.left is not None:
        first = first.maximum(own - options.left)
    if options.chunk_size is not None:
        chunk = own - own % options.chunk_size
        first, stop = first.maximum(chunk), stop.minimum(chunk + options.chunk_size)
    seen = (stop - first).clamp(min=0) * (number <= queries.spread(counts))
    seen = seen.masked_fill(queries.spread(queries.trespasses()), LENGTH_LIMIT) * (number > 0)
    return first.clamp(max=LENGTH_LIMIT).int(), seen.int()


def bidirectional_ranges(queries: Tokens, keys: Tokens, options: Options) -> Tensor:
    """`key_ranges` that open a causal mask to the right, in the sequences whose `dynamic_causal` is 0."""
    flags = require_tensor("dynamic_causal", options.dynamic_causal)
    if flags.shape != (queries.batch,):
        raise ValueError(f"dynamic_causal must have shape [{queries.batch}], got {list(flags.shape)}")
    right = 0 if options.causal else options.right
    if options.left is None and right == 0:  # a causal mask is lifted, and a window stays
        right = None
    first, seen = visible_keys(queries, keys, replace(options, causal=False, right=right))
    return torch.stack([first, first + seen * queries.spread(flags == 0)], -1)


def listed_slots(queries: Tokens, keys: Tokens, options: Options) -> Tensor:
    """`gather_kv_indices` as rows of ragged keys, with -1 for those that a token does not see."""
    assert options.lists is not None
    listed = require_tensor("gather_kv_indices", options.lists.indices)
    if queries.offsets is None or keys.offsets is None or keys.heads.shape[1] != 1:
        raise NotImplementedError("gather_kv_indices needs ragged queries, and ragged keys of one head")
    if listed.dtype != torch.int32 or listed.shape[:-1] != queries.heads.shape[:1]:
        got = f"{listed.dtype} {list(listed.shape)}"
        raise ValueError(f"gather_kv_indices must be int32 [{len(queries.heads)}, n], got {got}")
    first, seen = (edge.unsqueeze(1) for edge in visible_keys(queries, keys, options))
    is_seen = (first <= listed) & (listed < first + seen)
    return torch.where(is_seen, listed + queries.spread(keys.offsets[:-1]).unsqueeze(1), -1)
