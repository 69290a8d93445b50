"""The types of attention's options, and the flat forms in which the binding takes them."""

from typing import Literal, TypedDict

from torch import Tensor

from attngen._families.attention.mask import Mask, unpack
from attngen._families.attention.reference.problem import Factors
from attngen._families.attention.sage_scales import SageScales
from attngen._families.attention.variant import BoundVariant

Window = tuple[int | None, int | None]
Softmax = Literal["lse", "stats"]
Backend = Literal["blackwell", "hopper", "portable"]

NO_SAGE = (None, None, None, None, None)
_NO_MASK = (None, None, None, None, None)


class Options(TypedDict, total=False):
    """Those that the packed forms pass on."""

    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    chunk_size: int | None
    key_ranges: Tensor | None
    mask: Mask | None
    bias: Tensor | None
    distance_bias: Tensor | None
    variant: BoundVariant | None
    max_seqlen_q: int | None
    q_lens: Tensor | None
    kv_starts: Tensor | None
    kv_lens: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    sage: SageScales | None
    out_scale: Tensor | None
    out_block_scales: Tensor | None
    fast_fp8: bool
    skip_softmax: Factors | None
    skip_counts: Tensor | None
    return_softmax: Softmax | None
    batch_invariant: bool
    workspace: Tensor | None
    backend: Backend | None


def mask_parts(mask: Mask | None) -> tuple[object, ...]:
    return _NO_MASK if mask is None else unpack(mask)


def window_sides(window: Window) -> Window:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise ValueError(f"window must be a pair (left, right), got {window!r}")
    return window
