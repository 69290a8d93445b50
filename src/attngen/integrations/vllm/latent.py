"""Dense MLA: absorbed queries for decodes and drafts, and projected keys for prompts."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import attngen
from attngen.integrations._serving.bad_values import log_bad_values, poll_bad_values
from attngen.integrations._serving.planning import blank, require_kernels
from attngen.integrations.vllm.common import Step, extreme_steps, layers_named, logger
from attngen.integrations.vllm.latent_cache import LatentCache, LatentCacheBackend, joined
from attngen.integrations.vllm.support import Call
from attngen_vllm import NAME


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    schedule: Tensor


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1
        requests = vllm_config.scheduler_config.max_num_seqs
        self._schedule = torch.zeros(requests + 1, dtype=torch.int32, device=device)
        log_bad_values(logger)
        for layer in layers_named(layer_names, vllm_config):
            for step in extreme_steps(vllm_config, self.page_size):
                arguments = layer, step, self.page_size, step.max_query_len <= self.reorder_batch_threshold
                require_kernels(f"layer {layer.layer_name}", device, layer.impl.rehearse, *arguments)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Any:
        poll_bad_values()
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        metadata.prefill_seq_lens = common_attn_metadata.seq_lens[metadata.num_decodes :]
        return metadata

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: Any,
    ) -> Decodes:
        schedule = attngen.mla.schedule(seq_lens_device, out=self._schedule[: len(seq_lens_device) + 1])
        inherited = block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device
        return Decodes(*inherited, query_start_loc_device, max_query_len, schedule)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        attngen.mla.schedule(metadata.decode.seq_lens, out=metadata.decode.schedule)


class LatentImpl(LatentCache, MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.supports_quant_query_input = False
        choices = get_current_vllm_config().attention_config
        choices.mla_prefill_backend = choices.mla_prefill_backend or MLAPrefillBackendEnum[NAME]

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        return self._decode(
            joined(q), self.cache_arguments(kv_c_and_k_pe_cache, layer._k_scale), attn_metadata.decode
        )

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        prompts = attn_metadata.prefill
        if self.dcp_world_size > 1 or prompts.prefill_backend.get_name() != NAME:
            # vLLM gathers the prefix itself, and hands each chunk to the prefill back end.
            super().forward_mha(
                q, kv_c_normed, k_pe, kv_c_and_k_pe_cache, attn_metadata, k_scale, output, output_scale
            )
            return
        prefix = {}
        if (context := prompts.chunked_context) is not None:
            prefix = self.cache_arguments(kv_c_and_k_pe_cache, k_scale) | {
                "page_table": prompts.block_table,
                "kv_lens": attn_metadata.prefill_seq_lens,
                "budget": len(context.workspace),  # for which vLLM has left room
                "max_prefix_tokens": sum(context.context_lens_list),
            }
        attngen.mla.prefill(
            q,
            kv_c_normed,
            self.rotated(k_pe),
            lambda latent: self.kv_b_proj(latent)[0],
            scale=self.scale,
            cu_seqlens_q=prompts.query_start_loc,
            max_seqlen_q=prompts.max_query_len,
            out=output.view(-1, self.num_heads, self.v_head_dim),
            **prefix,
        )

    def rehearse(self, layer: Any, step: Step, block_size: int, decodes: bool) -> None:
        """Makes the layer's calls for a step on tensors without memory, to plan them."""
        dtype = layer.act_dtype
        cache = self.cache_arguments(self.rehearse_append(layer, step, block_size), layer._k_scale.to("meta"))
        if decodes:
            q = blank(step.tokens, self.num_heads * self.dcp_world_size, self.head_size, dtype=dtype)
            derived = step.query_start_loc, step.max_query_len, attngen.mla.schedule(step.seq_lens)
            self._decode(q, cache, Decodes(step.block_table, step.seq_lens, None, *derived))
            return
        projected = self.num_heads * (self.qk_nope_head_dim + self.v_head_dim)
        attngen.mla.prefill(
            blank(step.tokens, self.num_heads, self.qk_head_dim, dtype=dtype),
            blank(step.tokens, self.kv_lora_rank, dtype=dtype),
            self.rotated(blank(step.tokens, self.qk_rope_head_dim, dtype=dtype)),
            lambda latent: latent.new_empty(len(latent), projected),
            scale=self.scale,
            cu_seqlens_q=step.query_start_loc,
            page_table=step.block_table,
            kv_lens=step.seq_lens,
            budget=block_size,
            max_prefix_tokens=2 * block_size,
            **cache,
        )

    def _decode(self, q: Tensor, cache: dict[str, Any], decodes: Decodes) -> Any:
        result = attngen.mla.decode(
            q,
            page_table=decodes.block_table,
            kv_lens=decodes.seq_lens,
            scale=self.scale,
            causal=True,
            rope_dim=self.qk_rope_head_dim,
            schedule=decodes.schedule,
            cu_seqlens_q=decodes.query_start_loc,
            max_seqlen_q=decodes.max_query_len,
            return_softmax="lse" if self.need_to_return_lse_for_decode else None,
            **cache,
        )
        return result if self.need_to_return_lse_for_decode else (result, None)


class LatentPrefill(MLAPrefillBackend):
    """Attention over keys that vLLM has projected itself. It takes an LSE as `[heads, tokens]`."""

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        sizes = self.qk_nope_head_dim + self.qk_rope_head_dim, self.v_head_dim
        Call(self.vllm_config.model_config.dtype, *sizes, paged=False).require("MLA's prompts")

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,  # only given to a back end that supports_quant_output
    ) -> Tensor | tuple[Tensor, Tensor]:
        prompts = self._prefill_metadata
        result = self._attend(q, k, v, prompts, prompts.query_start_loc, True, out)
        return result if return_softmax_lse else result[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self._attend(q, k, v, chunk, chunk.cu_seq_lens, False, out)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        queries: Any,
        key_offsets: Tensor,
        causal: bool,
        out: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        out, lse = attngen.attention(
            q,
            k,
            v,
            causal=causal,
            scale=self.scale,
            cu_seqlens_q=queries.query_start_loc,
            cu_seqlens_k=key_offsets,
            max_seqlen_q=queries.max_query_len,
            return_softmax="lse",
            out=out,
        )
        return out, lse.T.contiguous()


class LatentBackend(LatentCacheBackend):
    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False
