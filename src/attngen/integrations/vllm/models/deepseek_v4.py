"""DeepSeek-V4's attention between its projections. Each layer has its own compressors and indexer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.models.deepseek_v4.compressor import CompressorBackend
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend

import attngen
from attngen._layer.compression import Compressor, Paged, compress
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.indexer import Indexer, IndexerBuilder
from attngen.integrations.vllm.models.compressed_caches import CompressedBuilder, Invariant, WindowBackend
from attngen.integrations.vllm.models.compressed_layer import (
    Caches,
    CompressedLayer,
    Form,
    Projected,
    unserved_formats,
)
from attngen.integrations.vllm.models.pages import refuse

require_parameters(
    DeepseekV4FlashMLAAttention._prepare_and_attn,
    "hidden_states qr kv qr_scale kv_score indexer_kv_score indexer_weights positions o_padded",
)


class CompressedBackend(Invariant, DeepseekV4SparseMLABackend):
    builder = CompressedBuilder


class IndexBackend(Invariant, DeepseekV4IndexerBackend):
    builder = IndexerBuilder


class StateBackend(Invariant, CompressorBackend):
    pass


class _IndexerWeights(DeepseekV4Indexer):
    def _get_attn_cls(self) -> Callable[..., None]:
        return lambda *args, **options: None  # vLLM's scorer would ask for DeepGEMM


class Attention(CompressedLayer, DeepseekV4FlashMLAAttention):
    backend_cls, swa_backend_cls, block_size = CompressedBackend, WindowBackend, 256

    def __init__(self, vllm_config: Any, *args: Any, **options: Any) -> None:
        has_images = getattr(vllm_config.model_config.hf_config, "vision_n_layers", 0)
        refuse("DeepSeek-V4", vllm_config, unserved_formats(vllm_config) | {"image spans": has_images})
        super().__init__(vllm_config, *args, **options)
        for compressor in self._compressors():
            compressor.norm.float()
            compressor.state_cache.get_attn_backend = lambda: StateBackend
        if (indexer := self.indexer) is not None:
            indexer.k_cache.get_attn_backend = lambda: IndexBackend
            sizes, self.picks = (indexer.n_head, indexer.head_dim), indexer.topk_tokens
            indexer.k_cache.attngen_indexer = Indexer(*sizes, self.picks, torch.float32, self.compress_ratio)

    def _get_indexer_cls(self, vllm_config: Any) -> type[DeepseekV4Indexer]:
        return _IndexerWeights

    @property
    def _rows(self) -> Any:
        return None if self.compressor is None else self

    def _compressors(self) -> list[Any]:
        return [x for x in (self.compressor, self.indexer and self.indexer.compressor) if x is not None]

    def _prepare_and_attn(
        self,
        hidden_states: Tensor,
        qr: Tensor,
        kv: Tensor,
        qr_scale: None,
        kv_score: Tensor | None,
        indexer_kv_score: Tensor | None,
        indexer_weights: Tensor | None,
        positions: Tensor,
        o_padded: Tensor,
    ) -> None:
        q = self._wq_b_proj(qr).view_as(o_padded)
        attngen.linear.gated_norm(q, eps=self.eps, out=q)
        new = Projected(q, kv, positions, o_padded, kv_score, indexer_kv_score)
        self._serve(*self._with_index_queries(new, qr, indexer_weights))

    def _compress(self, new: Projected, caches: Caches) -> None:
        for compressor, projected in zip(self._compressors(), (new.pooled, new.index_pooled), strict=False):
            assert projected is not None
            is_index, step = compressor is not self.compressor, caches.step(compressor.state_cache)
            state = Paged(caches.memory(compressor.state_cache), step.block_table)
            target = self.indexer.k_cache if is_index else self
            # Every token's state is kept, as any block may be found in the prefix cache.
            spare = state.table.shape[1] * state.cache.shape[1] - compressor.coff * self.compress_ratio + 1
            weights = compressor.ape.data, compressor.norm.weight.data
            compress(
                Compressor(self.compress_ratio, compressor.overlap, *weights, min(step.max_query_len, spare)),
                projected,
                Paged(caches.memory(target), caches.step(target).block_table),
                state,
                step.seq_lens,
                self._rope,
                cu_seqlens_q=step.query_start_loc,
                norm_eps=self.eps,
                power_of_two=is_index,
            )

    def _blank_pooled(self, tokens: int, forms: dict[Any, Form]) -> list[Tensor]:
        states = [compressor.state_cache for compressor in self._compressors()]
        forms |= {x: Form(x.block_size, x.block_size, x.state_dim, x.dtype) for x in states}
        return [blank(tokens, state.state_dim, dtype=torch.float32) for state in states]
