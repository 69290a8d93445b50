"""What dense and sparse MLA share: the cache, and the questions that vLLM asks of both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

import attngen
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import CACHES, FP8, PACKED_CACHE, SCALED_CACHES, stored_dtype
from attngen.integrations.vllm.steps import Limits, Step
from attngen.integrations.vllm.workspace import Layout, Workspace
from attngen_vllm import NAME


class LatentCacheBackend(AttentionBackend):
    """vLLM does not tell a row's two widths here, so the library is asked when the layers are planned."""

    supported_kv_cache_dtypes = [*(name for name in CACHES if name != "fp8_e5m2"), PACKED_CACHE]

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True  # with the kernels that any decode takes

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]


class LatentCache:
    """The part of a layer's implementation that reads and writes vLLM's `[blocks, tokens, row]`."""

    kv_cache_dtype: str
    kv_lora_rank: int
    qk_rope_head_dim: int
    get_fp8_ds_mla_row_bytes: Callable[[], int]
    _dtype: torch.dtype
    _workspace: Workspace

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not kv_cache.numel():
            return
        slots = slot_mapping.flatten()
        tokens, cache = slots.shape[0], self.cache_arguments(kv_cache, k_scale)
        attngen.mla.append(kv_c_normed[:tokens], self.rotated(k_pe[:tokens]), slot_mapping=slots, **cache)

    def cache_arguments(self, kv_cache: Tensor, scale: Tensor) -> dict[str, Any]:
        if self.kv_cache_dtype in SCALED_CACHES:
            return {"cache": kv_cache.view(FP8).unsqueeze(2), "cache_scale": scale}
        return {"cache": kv_cache.unsqueeze(2)}

    def rotated(self, k_pe: Tensor) -> Tensor | None:
        return k_pe.flatten(1) if self.qk_rope_head_dim else None

    def absorbed_layouts(self, tokens: int, heads: int) -> list[Layout]:
        """Of the queries, the results and their LSE."""
        widths = self.kv_lora_rank + self.qk_rope_head_dim, self.kv_lora_rank
        return [
            *(((tokens, heads, width), self._dtype) for width in widths),
            ((tokens, heads), torch.float32),
        ]

    def joined_with_out(self, q: Tensor | tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """The whole queries, and room for their results and LSE, which vLLM uses before the next layer."""
        first = q[0] if isinstance(q, tuple) else q
        whole, out, lse = self._workspace.tensors(first, *self.absorbed_layouts(*first.shape[:2]))
        return torch.cat(q, dim=-1, out=whole) if isinstance(q, tuple) else q, out, lse

    def rehearse_append(self, limits: Limits, step: Step) -> dict[str, Any]:
        """Plans the write for a step. Returns the arguments of a cache without memory, to plan the reads."""
        widths = self.kv_lora_rank, self.qk_rope_head_dim
        latent, k_pe = (blank(step.tokens, width, dtype=self._dtype) for width in widths)
        row = self.get_fp8_ds_mla_row_bytes() if self.kv_cache_dtype == PACKED_CACHE else sum(widths)
        cache = blank(
            limits.blocks, limits.block_size, row, dtype=stored_dtype(self.kv_cache_dtype, self._dtype)
        )
        scale = blank(dtype=torch.float32)
        self.do_kv_cache_update(latent, k_pe, cache, step.slot_mapping, self.kv_cache_dtype, scale)
        return self.cache_arguments(cache, scale)
