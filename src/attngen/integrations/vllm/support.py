"""Answers vLLM's questions about what is supported, by planning calls on the loaded library."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

import attngen
from attngen.integrations._serving.invariance import INVARIANT
from attngen.integrations._serving.planning import blank, has_kernels, require_kernels
from attngen.integrations.vllm.common import engine_device, stored_dtype

DTYPES = (torch.bfloat16, torch.float16)
HEAD_SIZES = range(8, 513, 8)


class Call(NamedTuple):
    """A call of ordinary attention, in the terms that vLLM asks in."""

    dtype: torch.dtype
    head_size: int
    head_size_v: int | None = None
    paged: bool = True
    cache_format: str | None = None
    causal: bool = True
    window: bool = False
    sinks: bool = False
    spans: bool = False
    scales_by_head: bool = False
    batch_invariant: bool = False

    def make(self, q: Tensor, softcap: bool = False, alibi: bool = False) -> None:
        tokens, heads = q.shape[:2]
        offsets, by_head = blank(2), blank(heads, dtype=torch.float32)
        options: dict[str, Any] = {
            "causal": self.causal and self.paged,
            "cu_seqlens_q": offsets,
            "window": (7, 0 if self.causal and self.paged else 7) if self.window else None,
            "softcap": 30.0 if softcap else None,
            "alibi_slopes": by_head if alibi else None,
            "sinks": by_head if self.sinks else None,
            "key_ranges": blank(tokens, 2) if self.spans else None,
            **(INVARIANT if self.batch_invariant else {}),
        }
        sizes = self.head_size, self.head_size_v or self.head_size
        if not self.paged:
            k, v = (blank(tokens, heads, size, dtype=self.dtype) for size in sizes)
            attngen.attention(q, k, v, cu_seqlens_k=offsets, **options)
            return
        k, v = (
            blank(64, 16, heads, size, dtype=stored_dtype(self.cache_format, self.dtype)) for size in sizes
        )
        scale = by_head if self.scales_by_head else None
        attngen.paged_attention(q, k, v, blank(1, 64), blank(1), k_scale=scale, v_scale=scale, **options)

    def prompt(self) -> Tensor:
        return blank(1024, 2, self.head_size, dtype=self.dtype)

    def has_kernel(self) -> bool:
        """vLLM does not say whether there is a softcap or ALiBi, and a library may have those compiled in."""
        changes: tuple[dict[str, bool], ...] = ({}, {"softcap": True}, {"alibi": True})
        return any(has_kernels(engine_device(), self.make, self.prompt(), **change) for change in changes)

    def require(self, purpose: str) -> None:
        if not self.has_kernel():
            require_kernels(purpose, engine_device(), self.make, self.prompt())


@functools.cache
def in_library(**given: Any) -> bool:
    """Whether any `Call` with these fields has a kernel. vLLM asks of one feature at a time."""
    forms = itertools.product(DTYPES, HEAD_SIZES, (True, False))
    calls = {Call(dtype, size, paged=paged)._replace(**given): None for dtype, size, paged in forms}
    return any(call.has_kernel() for call in calls)
