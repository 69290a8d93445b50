"""One attention call, whichever entry point it came through."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attngen._core.formats import FP8, is_nvfp4
from attngen._families.attention.mask import Mask
from attngen._families.attention.sage_scales import SageScales
from attngen._families.attention.variant import BoundVariant

Window = tuple[int | None, int | None]
Factors = float | tuple[float | None, float | None]


@dataclass(frozen=True, eq=False)
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool = False
    scale: float | None = None
    window: Window | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | None = None
    q_lens: Tensor | None = None
    kv_starts: Tensor | None = None
    kv_lens: Tensor | None = None
    return_softmax: str | None = None
    batch_invariant: bool = False
    out: Tensor | None = None
    page_table: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_block_scales: Tensor | None = None
    v_block_scales: Tensor | None = None
    out_dtype: torch.dtype | None = None
    out_scale: Tensor | None = None
    out_block_scales: Tensor | None = None
    tree_mask: Tensor | None = None
    cache_indirection: Tensor | None = None
    kept_tokens: int | None = None
    ring_size: int | None = None
    chunk_size: int | None = None
    key_ranges: Tensor | None = None
    mask: Mask | None = None
    bias: Tensor | None = None
    distance_bias: Tensor | None = None
    variant: BoundVariant | None = None
    key_blocks: Tensor | None = None
    query_key_blocks: Tensor | None = None
    key_block_size: int | None = None
    q_scale: Tensor | None = None
    sage: SageScales | None = None
    fast_fp8: bool = False
    skip_softmax: Factors | None = None
    skip_counts: Tensor | None = None

    def without_skipping(self) -> "Problem":
        return replace(self, skip_softmax=None, skip_counts=None)

    @property
    def batch(self) -> int:
        return len(self.q) if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[-2]

    @property
    def dim_v(self) -> int:
        return channels(self.v)

    @property
    def longest_query(self) -> int:
        """An upper bound that needs no look at the lengths."""
        tokens = self.q.shape[-3]
        return min(self.max_seqlen_q or tokens, tokens) if self.cu_seqlens_q is not None else tokens

    @property
    def window_left(self) -> int | None:
        return None if self.window is None else self.window[0]

    @property
    def window_right(self) -> int | None:
        if self.causal:
            return 0
        return None if self.window is None else self.window[1]

    @property
    def chunk(self) -> int | None:
        """No sequence is longer than the limit here, and a huge size would overflow."""
        return min(self.chunk_size, 1 << 31) if self.chunk_size else None

    @property
    def has_8_bit_queries(self) -> bool:
        return self.q.dtype in (FP8, torch.int8)

    @property
    def result_dtype(self) -> torch.dtype:
        usual = torch.bfloat16 if self.has_8_bit_queries else self.q.dtype
        return self.out_dtype or (usual if self.out is None else self.out.dtype)

    @property
    def wide_dtype(self) -> torch.dtype:
        """Of the result before it is quantised."""
        if not self.has_8_bit_queries:
            return self.q.dtype
        return torch.bfloat16 if self.result_dtype.itemsize == 1 else self.result_dtype


def factor_pair(factors: Factors | None) -> tuple[float | None, float | None]:
    """Skip-softmax's factors for prefill and for decode."""
    if not isinstance(factors, (tuple, list)):
        return factors, factors
    if len(factors) != 2:
        raise ValueError(f"skip_softmax must be a factor or a pair (prefill, decode), got {factors!r}")
    return factors


def channels(tensor: Tensor) -> int:
    return tensor.shape[-1] * (2 if is_nvfp4(tensor.dtype) else 1)
