"""One attention call, whichever entry point it came through."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from attngen._core.formats import FP8, is_nvfp4
from attngen._families.attention.options import add_options
from attngen._families.attention.variant import BoundVariant
from attngen_families.attention.attention import Attention

_MOST_SOFTCAP = 2.0**60  # beyond which float32 shows no difference, until it overflows


class Problem(Attention):
    """It takes the operation's arguments, or the options of the public functions. `out` may be None."""

    checks_indices = True

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        out_dtype: torch.dtype | None = None,
        return_softmax: str | None = None,
        softmax_out: Tensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**add_options({"q": q, "k": k, "v": v}, options))
        self.out_dtype, self.return_softmax, self.softmax_out = out_dtype, return_softmax, softmax_out
        for name in ("q_scale", "k_scale", "v_scale", "out_scale"):
            if isinstance(scale := getattr(self, name), Tensor) and scale.numel() == 1:
                setattr(self, name, scale.reshape(()))

    def without_skipping(self) -> "Problem":
        exact = copy(self)
        exact.skip_prefill_factor = exact.skip_decode_factor = exact.skip_counts = None
        return exact

    def with_few_waits(self) -> "Problem":
        """For a call that is known to be valid. Each wait for a GPU is long if other processes use it too."""
        moved = copy(self)
        moved.checks_indices = not self.q.is_cuda
        for name in ("cu_seqlens_q", "cu_seqlens_k", "q_lens", "kv_starts", "kv_lens", "dropout_seed"):
            if (values := getattr(self, name)) is not None:
                setattr(moved, name, values.cpu())
        return moved

    @property
    def skip_factors(self) -> tuple[float, float]:
        """For prefill and for decode."""
        return self.skip_prefill_factor or 0, self.skip_decode_factor or 0

    @property
    def variant(self) -> BoundVariant | None:
        lists = self.variant_arrays or [], self.variant_ints or [], self.variant_floats or []
        return BoundVariant(self.variant_definition, *lists) if self.variant_name else None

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
    def cap(self) -> float:
        return min(max(self.softcap or 0, 1 / _MOST_SOFTCAP), _MOST_SOFTCAP)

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


def channels(tensor: Tensor) -> int:
    return tensor.shape[-1] * (2 if is_nvfp4(tensor.dtype) else 1)
