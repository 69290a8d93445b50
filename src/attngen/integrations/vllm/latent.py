"""Dense MLA: absorbed queries for decodes and drafts, and projected keys for prompts."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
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
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import layers_named, logger
from attngen.integrations.vllm.latent_cache import LatentCache, LatentCacheBackend
from attngen.integrations.vllm.sharing import PrefixFinder, may_share_prefixes, planned_prefixes
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.support import Call
from attngen.integrations.vllm.workspace import Workspace
from attngen_vllm import NAME

_ROUND_TOKENS = 8192  # of the prompts' prefixes, that are projected at once


@dataclass
class Decodes(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    schedule: Tensor
    shared_prefixes: Tensor | None


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1
        limits = Limits.of(vllm_config, self.page_size)
        self._schedule = torch.zeros(limits.requests + 1, dtype=torch.int32, device=device)
        self._no_keys = None
        if envs.VLLM_BATCH_INVARIANT:  # projected keys round otherwise, so prompts are absorbed too
            self.reorder_batch_threshold = limits.tokens
            self._no_keys = self._schedule.new_zeros(limits.requests)
        self._finder = PrefixFinder(self.page_size, device) if may_share_prefixes(vllm_config) else None
        log_bad_values(logger)
        for layer in layers_named(layer_names, vllm_config):
            layer.impl.prepare(limits, self.reorder_batch_threshold)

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
        max_seq_len: int,
        query_start_loc_device: Tensor,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: Any,
    ) -> Decodes:
        pages, groups = (block_table_tensor, seq_lens_device), None
        if self._finder is not None:
            groups = self._finder.find_if_it_may_pay(*pages, len(seq_lens_device), max_seq_len)
        derived = query_start_loc_device, max_query_len, self._scheduled(seq_lens_device), groups
        return Decodes(*pages, dcp_tot_seq_lens_device, *derived)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        self._scheduled(metadata.decode.seq_lens)
        if self._finder is not None and metadata.decode.shared_prefixes is not None:
            self._finder.find(metadata.decode.block_table, metadata.decode.seq_lens)

    def _scheduled(self, seq_lens: Tensor) -> Tensor:
        if self._no_keys is not None:  # a schedule for empty requests splits none, and serves any lengths
            seq_lens = self._no_keys[: len(seq_lens)].zero_()
        return attngen.mla.schedule(seq_lens, out=self._schedule[: len(seq_lens) + 1])


class LatentImpl(LatentCache, MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self._config, self._dtype = get_current_vllm_config(), torch.get_default_dtype()
        self._workspace, self._prompt_workspace = Workspace(), Workspace()
        if envs.VLLM_BATCH_INVARIANT and self._config.parallel_config.decode_context_parallel_size > 1:
            raise ValueError("attngen cannot serve VLLM_BATCH_INVARIANT with decode context parallelism")
        choices = self._config.attention_config
        choices.mla_prefill_backend = choices.mla_prefill_backend or MLAPrefillBackendEnum[NAME]

    def reserve_workspace(self) -> None:
        if not self._workspace.size:
            limits = Limits.of(self._config, self._config.cache_config.block_size)
            self.prepare(limits, limits.tokens if envs.VLLM_BATCH_INVARIANT else limits.decode_len)

    def prepare(self, limits: Limits, longest_absorbed: int) -> None:
        """Plans the layer's calls, and reserves their scratch memory."""
        heads = self.num_heads * self.dcp_world_size
        widths = self.kv_lora_rank, self.qk_rope_head_dim, self.qk_nope_head_dim, self.v_head_dim
        form = self.num_heads, heads, *widths, self._dtype, self.kv_cache_dtype
        is_shared = may_share_prefixes(self._config)
        decodes = partial(self._rehearse_decodes, limits, longest_absorbed, is_shared)
        size = plan("MLA's decodes", ("decodes", longest_absorbed, is_shared, form), limits, decodes)
        if longest_absorbed < limits.tokens:
            prompts = partial(self._rehearse_prompts, limits)
            self._prompt_workspace.reserve(
                plan("MLA's prompts", ("prompts", form), limits, prompts, Limits.extremes)
            )
        tokens = min(limits.requests * longest_absorbed, limits.tokens)
        self._workspace.reserve(size, *self.absorbed_layouts(tokens, heads))

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        q, out, lse = self.joined_with_out(q)
        cache = self.cache_arguments(kv_c_and_k_pe_cache, layer._k_scale)
        # The rows that pad a graph's batch are not written, and go on to the experts' router.
        return self._decode(q, cache, attn_metadata.decode, out.zero_(), lse)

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
        prefix: dict[str, Any] = {}
        if (context := prompts.chunked_context) is not None:
            prefix = self.cache_arguments(kv_c_and_k_pe_cache, k_scale) | {
                "page_table": prompts.block_table,
                "kv_lens": attn_metadata.prefill_seq_lens,
                "budget": min(len(context.workspace), _ROUND_TOKENS),  # vLLM has left room to project them
                "max_prefix_tokens": sum(context.context_lens_list),
            }
        self._prompt_workspace.run(
            attngen.mla.prefill,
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

    def _rehearse_decodes(self, limits: Limits, longest: int, is_shared: bool, step: Step) -> None:
        cache = self.rehearse_append(limits, step)
        if step.max_query_len <= longest:
            q = blank(step.tokens, self.num_heads * self.dcp_world_size, self.head_size, dtype=self._dtype)
            derived = step.query_start_loc, step.max_query_len, attngen.mla.schedule(step.seq_lens)
            for groups in planned_prefixes(step, is_shared):
                self._decode(q, cache, Decodes(step.block_table, step.seq_lens, None, *derived, groups))

    def _rehearse_prompts(self, limits: Limits, step: Step) -> None:
        dtype, cache = self._dtype, self.rehearse_append(limits, step)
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
            budget=_ROUND_TOKENS,
            max_prefix_tokens=2 * _ROUND_TOKENS,
            out=blank(step.tokens, self.num_heads, self.v_head_dim, dtype=dtype),
            **cache,
        )

    def _decode(
        self,
        q: Tensor,
        cache: dict[str, Any],
        decodes: Decodes,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        result = self._workspace.run(
            attngen.mla.decode,
            q,
            page_table=decodes.block_table,
            kv_lens=decodes.seq_lens,
            scale=self.scale,
            causal=True,
            rope_dim=self.qk_rope_head_dim,
            schedule=decodes.schedule,
            shared_prefixes=decodes.shared_prefixes,
            cu_seqlens_q=decodes.query_start_loc,
            max_seqlen_q=decodes.max_query_len,
            return_softmax="lse" if self.need_to_return_lse_for_decode else None,
            out=out,
            softmax_out=lse if self.need_to_return_lse_for_decode else None,
            **cache,
        )
        return (result, None) if isinstance(result, Tensor) else result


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
        lse = _new_lse(q) if return_softmax_lse else None
        out = self._attend(q, k, v, prompts, prompts.query_start_loc, True, out, lse)
        return out if lse is None else (out, lse)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        lse = _new_lse(q)
        return self._attend(q, k, v, chunk, chunk.cu_seq_lens, False, out, lse), lse

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        queries: Any,
        key_offsets: Tensor,
        causal: bool,
        out: Tensor | None,
        lse: Tensor | None,
    ) -> Tensor:
        result = attngen.attention(
            q,
            k,
            v,
            causal=causal,
            scale=self.scale,
            cu_seqlens_q=queries.query_start_loc,
            cu_seqlens_k=key_offsets,
            max_seqlen_q=queries.max_query_len,
            return_softmax=None if lse is None else "lse",
            out=out,
            softmax_out=None if lse is None else lse.T,
        )
        return result if isinstance(result, Tensor) else result[0]


def _new_lse(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[1], len(q), dtype=torch.float32)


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
