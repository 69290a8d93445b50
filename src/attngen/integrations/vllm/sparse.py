"""Sparse MLA: every token, of a prompt too, attends the slots that the indexer has chosen for it."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)

import attngen
from attngen.integrations._serving.bad_values import log_bad_values, poll_bad_values
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import layers_named, logger
from attngen.integrations.vllm.indexer import IndexerMetadata, take_over
from attngen.integrations.vllm.latent_cache import LatentCache, LatentCacheBackend
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.workspace import Workspace


@dataclass
class SparseMetadata:
    """To vLLM's layer, which splits a step into decodes and prompts, all are decodes."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    block_table: Tensor
    num_prefills: int = 0
    prefill: None = None
    decode: None = None
    shardq: None = None


class SparseBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        log_bad_values(logger)
        for layer in layers_named(layer_names, vllm_config):
            layer.impl.prepare(Limits.of(vllm_config, kv_cache_spec.block_size))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SparseMetadata:
        poll_bad_values()
        step = common_attn_metadata
        if step.causal is not True:
            raise NotImplementedError("attngen's sparse MLA is causal only")
        tokens = step.num_actual_tokens
        return SparseMetadata(tokens, tokens, step.num_reqs, step.block_table_tensor)

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        """Nothing depends on the lengths."""


class SparseImpl(LatentCache, MLAAttentionImpl):
    is_sparse = True
    supports_dense_mha_prefill = False
    supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        qk_rope_head_dim: int,
        topk_indices_buffer: Tensor,
        indexer: Any = None,
        **layer: Any,
    ) -> None:
        if layer.get("sinks") is not None:
            raise ValueError("attngen's back end cannot serve sinks in sparse MLA")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.kv_cache_dtype, self.kv_lora_rank = kv_cache_dtype, kv_lora_rank
        self.qk_rope_head_dim, self.topk_indices_buffer = qk_rope_head_dim, topk_indices_buffer
        self._shares_blocks, self._dtype, self._workspace = False, torch.get_default_dtype(), Workspace()
        self._is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._reserve(0)  # here, as some models do not call their attention while vLLM measures memory
        if indexer is not None:  # a layer without one takes the choice of an earlier layer
            take_over(indexer)

    def record_logical_topk_ready(self) -> None:
        """The choice is made on the stream that reads it."""

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: SparseMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        if not self._shares_blocks:
            self._require_shared_blocks(attn_metadata)
        q, out, _ = self.joined_with_out(q)
        cache = self.cache_arguments(kv_c_and_k_pe_cache, layer._k_scale)
        return self._attend(q, cache, self.topk_indices_buffer[: len(q)], out), None

    def prepare(self, limits: Limits) -> None:
        """Plans the layer's calls, and reserves their scratch memory."""
        sizes = self.num_heads, self.kv_lora_rank, self.qk_rope_head_dim, self.topk_indices_buffer.shape[1]
        form = "sparse", *sizes, self._dtype, self.kv_cache_dtype, self._is_invariant
        self._reserve(plan("sparse MLA", form, limits, partial(self._rehearse, limits)))

    def _reserve(self, size: int) -> None:
        self._workspace.reserve(size, *self.absorbed_layouts(len(self.topk_indices_buffer), self.num_heads))

    def _rehearse(self, limits: Limits, step: Step) -> None:
        """Makes the layer's calls for a step on tensors without memory."""
        q = blank(step.tokens, self.num_heads, self.head_size, dtype=self._dtype)
        slots = blank(step.tokens, self.topk_indices_buffer.shape[1])
        self._attend(q, self.rehearse_append(limits, step), slots, None)

    def _attend(self, q: Tensor, cache: dict[str, Any], slots: Tensor, out: Tensor | None) -> Any:
        options = {"scale": self.scale, "rope_dim": self.qk_rope_head_dim, "out": out}
        options["batch_invariant"] = self._is_invariant
        return self._workspace.run(attngen.mla.sparse, q, indices=slots, **options, **cache)

    def _require_shared_blocks(self, step: SparseMetadata) -> None:
        """The indexer's slots are used as they are. The first step, which shows that, is of the warm-up."""
        groups = get_forward_context().attn_metadata.values()
        tables = {group.block_table.data_ptr() for group in groups if isinstance(group, IndexerMetadata)}
        if tables != {step.block_table.data_ptr()}:
            raise ValueError("attngen's sparse MLA needs its own indexer, with a cache in the same group")
        self._shares_blocks = True


class SparseBackend(LatentCacheBackend):
    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
