"""DeepSeek-V4.1's attention between its projections.

Only some layers compress or choose. The others attend the rows and picks of the nearest one below.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.models.deepseek_v41.attention import DeepseekV4Indexer
from vllm.models.deepseek_v41.compressor import CompressorBackend
from vllm.models.deepseek_v41.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v41.nvidia.model import DeepseekV41LLMForCausalLM
from vllm.models.deepseek_v41.nvidia.model_state import DeepseekV41ModelState
from vllm.models.deepseek_v41.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV41IndexerBackend

from attngen._layer.compression import Compressor, Paged, compress
from attngen.integrations._serving.candidates import Candidates, leaves_enough_keys
from attngen.integrations._serving.index_keys import append_index_keys
from attngen.integrations._serving.interface import require_members, require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.indexer import Indexer, IndexerBuilder
from attngen.integrations.vllm.models.compressed_caches import Invariant, SlottingBuilder, WindowBackend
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
    "hidden_states qr kv qr_scale kv_score indexer_weights positions attn_out",
)
require_members(DeepseekV41LLMForCausalLM, "get_model_state_cls")


class CompressedBackend(Invariant, DeepseekV4SparseMLABackend):
    builder = SlottingBuilder


class IndexBackend(Invariant, DeepseekV41IndexerBackend):
    builder = IndexerBuilder


class StateBackend(Invariant, CompressorBackend):
    pass


class _IndexerWeights(DeepseekV4Indexer):
    attn_cls = staticmethod(lambda *args, **options: None)  # vLLM's scorer would ask for DeepGEMM


class Attention(CompressedLayer, DeepseekV4FlashMLAAttention):
    backend_cls, swa_backend_cls = CompressedBackend, WindowBackend
    (block_size,) = CompressedBackend.get_supported_kernel_block_sizes()

    def __init__(self, vllm_config: Any, *args: Any, candidate_block_buffer: Any = None, **options: Any):
        model = vllm_config.model_config.hf_config
        unserved = {
            "pipeline parallelism": vllm_config.parallel_config.pipeline_parallel_size > 1,
            "fewer candidates than picks": not leaves_enough_keys(model),
        }
        refuse("DeepSeek-V4.1", vllm_config, unserved_formats(vllm_config) | unserved)
        # On by default on a GPU, it would ask for vLLM's own kernels. Ours score candidates alone anyway.
        vllm_config.attention_config.indexer_sparse_logits = False
        # A replay would write rows that requests share, and the other states record vLLM's own builders.
        vllm_config.cache_config.swa_bounded_replay = False
        DeepseekV41LLMForCausalLM.get_model_state_cls = lambda _: DeepseekV41ModelState
        super().__init__(vllm_config, *args, **options)
        self.picks = model.index_topk if self.compress_ratio else 0
        self._layout = {"scales_after": "row"} if self.kv_mxfp8 and self._uses_fp8_ds_mla_layout() else {}
        if self.compressor is not None:
            self.compressor.norm.float()
            if (state := self.compressor.state_cache) is not None:
                state.get_attn_backend = lambda: StateBackend
        if (indexer := self.indexer) is None:
            return
        indexer.k_cache.get_attn_backend = lambda: IndexBackend
        sizes = indexer.n_head, indexer.head_dim, self.picks
        indexer.k_cache.attngen_indexer = Indexer(*sizes, torch.float32, self.compress_ratio)
        if candidate_block_buffer is not None and self.layer_id >= self.candidate_source_layer:
            nominates = self.layer_id == self.candidate_source_layer
            self._candidates = Candidates(candidate_block_buffer, self.candidate_block_size, nominates)

    def _indexer_cls(self, k_cache: Any) -> type[DeepseekV4Indexer]:
        return _IndexerWeights

    @property
    def _rows(self) -> Any:
        return self._static_forward_context.get(self.compressed_cache_prefix)

    @property
    def _row_bytes(self) -> int:
        return int(self.swa_bytes_per_token)

    def _prepare_and_attn(
        self,
        hidden_states: Tensor,
        qr: Any,
        kv: Tensor,
        qr_scale: None,
        kv_score: Tensor | None,
        indexer_weights: Tensor | None,
        positions: Tensor,
        attn_out: Tensor,
    ) -> None:
        new = Projected(self._wq_b_proj(qr).view_as(attn_out), kv, positions, attn_out, kv_score)
        self._serve(*self._with_index_queries(new, qr, indexer_weights))

    def _compress(self, new: Projected, caches: Caches) -> None:
        if (compressor := self.compressor) is None:
            return
        assert new.pooled is not None
        step, ring, state = caches.step(self), compressor.state_cache, None
        if ring is not None:
            state = Paged(caches.memory(ring), caches.step(ring).block_table[:, :1])
        drafts, rows = self._config.num_speculative_tokens, new.pooled.new_empty(new.kv.shape)
        compress(
            Compressor(self.compress_ratio, norm_weight=compressor.norm.weight.data, rewind=drafts),
            new.pooled,
            Paged(caches.memory(self), step.block_table),
            state,
            step.seq_lens,
            self._rope,
            cu_seqlens_q=step.query_start_loc,
            norm_eps=self.eps,
            out=rows,
            **self._layout,
        )
        if (indexer := self.indexer) is not None:
            placement = caches.memory(indexer.k_cache), step.row_slots, new.positions, self.compress_ratio
            append_index_keys(
                rows, indexer.wk.weight, indexer.k_norm.weight, self.eps, self._rope, *placement
            )

    def _blank_pooled(self, tokens: int, forms: dict[Any, Form]) -> list[Tensor]:
        if self.compressor is None:
            return []
        if (ring := self.compressor.state_cache) is not None:
            forms[ring] = Form(ring.block_size, ring.block_size, ring.state_dim, ring.dtype)
        return [blank(tokens, self.head_dim if ring is None else ring.state_dim, dtype=torch.float32)]
