"""The fine scales that go with 8-bit queries, keys and values in the style of SageAttention."""

from typing import NamedTuple

from torch import Tensor
from torch.compiler import is_compiling

from attngen._families.attention.variant import BoundVariant

CODES_MARK = "_attngen_needs_sage"  # an attribute of the q that sage_quantize returns


class SageScales(NamedTuple):
    """float32 scales, where real = stored * scale. Any of the three may be None.

    Blocks run along a tensor's token axis. For a ragged one, `sage_quantize` gives blocks of one token.

    Attributes:
        q: `[batch, heads, blocks]`, or `[heads, blocks]` for ragged queries.
        k: Likewise, by KV head.
        v: `[kv_heads, dim_v]` or `[batch, kv_heads, dim_v]`.
        block_size: The tokens in a block of `q`, and in a block of `k`.
        smooth_k: The keys lack their mean, so options that need the true scores are refused.
    """

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    block_size: tuple[int, int]
    smooth_k: bool = False


def sage_arguments(sage: SageScales) -> dict[str, object]:
    if not isinstance(sage, SageScales):
        raise TypeError(f"sage must be an attngen.SageScales, got {type(sage).__name__}")
    q_block, k_block = block_sizes("sage.block_size", sage.block_size)
    return {
        "q_token_scales": sage.q,
        "k_token_scales": sage.k,
        "v_channel_scales": sage.v,
        "q_token_block": None if sage.q is None else q_block,
        "k_token_block": None if sage.k is None else k_block,
    }


def mark_as_codes(q: Tensor) -> None:
    """Nothing else tells FP8 codes, which fill their range, from FP8 values."""
    if not is_compiling():
        setattr(q, CODES_MARK, True)


def require_scales(*scales: object) -> None:
    if all(scale is None for scale in scales):
        raise ValueError(
            "q comes from sage_quantize, so the call needs the scales that came with it, as sage"
        )


def require_true_scores(sage: SageScales, softcap: object, sinks: object, variant: object) -> None:
    """Smoothing moves all scores of a query alike, which only a plain softmax ignores."""
    if not sage.smooth_k:
        return
    # A traced graph can search the variant's text, but not parse it.
    transforms = isinstance(variant, BoundVariant) and '"score": null' not in variant._text
    for name, is_given in (
        ("softcap", bool(softcap)),
        ("sinks", sinks is not None),
        ("this variant", transforms),
    ):
        if is_given:
            raise ValueError(
                f"{name} needs the true scores, but sage is of keys that were quantised with smooth_k"
            )


def block_sizes(name: str, sizes: tuple[int, int]) -> tuple[int, int]:
    is_pair = isinstance(sizes, (tuple, list)) and len(sizes) == 2
    if not is_pair or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError(f"{name} must be a pair of positive ints (queries, keys), got {sizes!r}")
    return sizes
