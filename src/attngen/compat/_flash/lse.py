"""The log-sum-exp as FlashAttention returns it."""

import math

from torch import Tensor

from attngen.compat._flash.options import Options
from attngen.compat._flash.sequences import Tokens, per_sequence


def flash_lse(lse: Tensor, queries: Tokens, keys: Tokens, options: Options) -> Tensor:
    """Turns attngen's `[..., tokens, heads]` into a contiguous `[..., heads, tokens]`, as a rule."""
    if options.version == 4 and options.qv is not None:
        return lse
    if options.version == 2 and options.alibi_slopes is not None and _is_plain_causal(keys, options):
        lse = lse + _alibi_shift(options.alibi_slopes, queries, keys)
    if options.version == 2 or (options.version == 3 and keys.heads.shape[:-1].numel() == 0):
        lse = lse.masked_fill(lse.isneginf(), math.inf)
    return lse.transpose(-1, -2).contiguous()


def _is_plain_causal(keys: Tokens, options: Options) -> bool:
    """Version 2 drops a left side that no sequence can reach before it picks a kernel."""
    longest = keys.heads.shape[-3] if keys.longest is None else keys.longest
    is_local = options.chunk_size is not None or (options.left is not None and options.left < longest)
    return (options.causal or options.right == 0) and not is_local


def _alibi_shift(slopes: Tensor, queries: Tokens, keys: Tokens) -> Tensor:
    """Version 2's causal kernel adds slope * j where the others add slope * (j - p)."""
    positions = queries.positions(per_sequence(keys.lengths() - queries.lengths(), queries))
    return positions.unsqueeze(-1) * (slopes if slopes.ndim == 1 else queries.spread(slopes))
