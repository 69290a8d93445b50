"""Ordinary attention in one layer: over the paged cache, or for an encoder over the step's own keys."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionImpl, AttentionType
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

import attngen
from attngen.integrations._serving.fusion import Preparation
from attngen.integrations._serving.invariance import INVARIANT
from attngen.integrations._serving.planning import blank, has_kernels
from attngen.integrations.vllm import fusion
from attngen.integrations.vllm.common import CACHES, FP8, SCALED_CACHES, engine_device, stored_dtype
from attngen.integrations.vllm.metadata import Metadata, span_window
from attngen.integrations.vllm.sharing import may_share_prefixes, planned_prefixes
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.windows import TokenWindows
from attngen.integrations.vllm.workspace import Layout, Workspace


def has_no_cache(attn_type: str) -> bool:
    return attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class Impl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if kv_cache_dtype not in CACHES:  # a model may take the class without having it validated
            raise ValueError(f"attngen has no cache format {kv_cache_dtype}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.sinks, self._is_encoder = sinks, has_no_cache(attn_type)
        self._reach = None if sliding_window is None else sliding_window - 1
        self._config = config = get_current_vllm_config()
        self._workspace = Workspace()
        self.caller: Any = None  # the module whose layer this is
        self._preparation: Preparation | fusion.TokenRotation | None = None
        fusion.note_callers()
        passes = config.compilation_config.pass_config
        self._may_quantise = (
            bool(passes.fuse_attn_quant) and not self._is_encoder and self.dcp_world_size == 1
        )
        self._combine = (
            dcp_a2a_lse_reduce if config.parallel_config.dcp_comm_backend == "a2a" else cp_lse_ag_out_rs
        )

        # Only those in use, as each argument costs a call time.
        self._options: dict[str, Any] = {"scale": self.scale}
        if logits_soft_cap:
            self._options["softcap"] = logits_soft_cap
        if alibi_slopes is not None:
            self._options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)
        if sinks is not None:
            self._options["sinks"] = torch.full_like(sinks, torch.nan, dtype=torch.float32)  # until loaded
        self.invariant_window = 0  # or the window that each token attends as a sequence of its own
        if envs.VLLM_BATCH_INVARIANT:
            self._options |= INVARIANT
            if sliding_window is not None and not self._is_encoder:
                self.invariant_window = sliding_window
        if self.invariant_window and config.model_config.is_mm_prefix_lm:
            raise ValueError("attngen cannot serve VLLM_BATCH_INVARIANT with image spans in a sliding window")
        is_plain = attn_type == AttentionType.DECODER and sliding_window is None and alibi_slopes is None
        self.shares_prefixes = is_plain and may_share_prefixes(config)

        unshardable = {
            "a sliding window": sliding_window is not None,
            "ALiBi": alibi_slopes is not None,
            "cross attention": attn_type == AttentionType.ENCODER_DECODER,
            "shared KV layers": kv_sharing_target_layer_name is not None,
            "image spans": config.model_config.is_mm_prefix_lm,
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
        for feature, is_used in unshardable.items():
            if is_used and self.dcp_world_size > 1 and not self._is_encoder:
                raise ValueError(f"attngen cannot serve {feature} with decode context parallelism")

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.sinks is not None:  # in place, for graphs that outlive a reload
            self._options["sinks"].copy_(self.sinks.detach())
        if self._preparation is None and not self._is_encoder and self.dcp_world_size == 1:
            self._preparation = fusion.preparation_of(self.caller, self._config)
            if self._preparation is not None and self._can_prepare(self.caller.attn):
                fusion.take_over(self.caller, self._preparation, self._config)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return self._may_quantise and quant_key == kFp8StaticTensorSym

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._is_encoder or not kv_cache.numel():
            return
        if (tokens := slot_mapping.shape[0]) != key.shape[0]:
            key, value = key[:tokens], value[:tokens]
        k_cache, v_cache, scales = self._caches(layer, kv_cache)
        attngen.append_kv(key, value, k_cache, v_cache, slot_mapping=slot_mapping, **scales)

    def prepare_and_append(
        self,
        layer: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        angles: list[Tensor],
        q_out: Tensor,
        kv_cache: Tensor,
        slots: Tensor,
    ) -> None:
        """Takes the heads as they were projected."""
        assert self._preparation is not None
        if (tokens := slots.shape[0]) != q.shape[0]:
            q, k, v, q_out, *angles = (x[:tokens] for x in (q, k, v, q_out, *angles))
        k_cache, v_cache, scales = self._caches(layer, kv_cache)
        options = self._preparation.options(q, *angles)
        attngen.append_kv(k, v, k_cache, v_cache, slot_mapping=slots, q_out=q_out, **options, **scales)

    def _can_prepare(self, layer: Any) -> bool:
        q, k = (
            blank(1, heads, self.head_size, dtype=layer.dtype)
            for heads in (self.num_heads, self.num_kv_heads)
        )
        stored = stored_dtype(self.kv_cache_dtype, layer.dtype)
        cache = blank(1, self.num_kv_heads, 16, 2 * self.head_size, dtype=stored)
        assert self._preparation is not None
        call = q, k, k, self._preparation.blank_angles(q), torch.empty_like(q), cache
        return has_kernels(
            engine_device(), self.prepare_and_append, layer, *call, blank(1, dtype=torch.int64)
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_block_scale is not None or (output_scale is not None and not self._may_quantise):
            raise ValueError(
                f"attngen cannot quantise the output of {layer.layer_name}: turn fuse_attn_quant off"
            )
        if attn_metadata is None:  # the run that measures memory
            if not self._workspace.size:
                self.prepare(layer, Limits.of(self._config, self._config.cache_config.block_size))
            return output.fill_(0)
        out, tokens = output, attn_metadata.num_actual_tokens
        if tokens != query.shape[0]:
            query, out = query[:tokens], output[:tokens]
        if self._is_encoder:
            self._attend_new_keys(query, key[:tokens], value[:tokens], attn_metadata, False, out=out)
        elif self.dcp_world_size > 1:
            self._attend_across_ranks(
                layer, query, key[:tokens], value[:tokens], kv_cache, attn_metadata, out
            )
        else:
            self._attend_cache(layer, query, kv_cache, attn_metadata, out, output_scale)
        return output

    def prepare(self, layer: Any, limits: Limits) -> None:
        """Plans the layer's calls, and reserves their scratch memory."""
        causal = layer.attn_type == AttentionType.DECODER and not self._config.attention_config.use_non_causal
        spans = self._config.model_config.is_mm_prefix_lm and layer.use_mm_prefix
        shapes = self.num_heads, self.num_kv_heads, self.head_size, layer.head_size_v, self.dcp_world_size
        masks = self._is_encoder, causal, spans, self._reach, self.shares_prefixes, *self._options
        form = *shapes, *masks, layer.dtype, self.kv_cache_dtype, self._may_quantise
        rehearse = partial(self._rehearse, layer, limits, causal, spans)
        size = plan(f"layer {layer.layer_name}", form, limits, rehearse)
        is_sharded = self.dcp_world_size > 1 and not self._is_encoder
        self._workspace.reserve(size, *self._partial_layouts(layer, limits.tokens) if is_sharded else ())

    def _rehearse(self, layer: Any, limits: Limits, causal: bool, spans: bool, batch: Step) -> None:
        """Makes the layer's calls for a step on tensors without memory."""
        step = Metadata(*batch, causal, local_context_lens=batch.seq_lens)
        dtype, tokens, sizes = layer.dtype, batch.tokens, (self.head_size, layer.head_size_v)
        q, out = (blank(tokens, self.num_heads, size, dtype=dtype) for size in sizes)
        k, v = (blank(tokens, self.num_kv_heads, size, dtype=dtype) for size in sizes)
        if self._is_encoder:
            self._attend_new_keys(q, k, v, step, False, out=out)
            return
        stored = stored_dtype(self.kv_cache_dtype, dtype)
        cache = blank(limits.blocks, self.num_kv_heads, limits.block_size, sum(sizes), dtype=stored)
        self.do_kv_cache_update(layer, k, v, cache, step.slot_mapping)
        all_groups = planned_prefixes(batch, self.shares_prefixes)
        if self.dcp_world_size > 1:
            every_rank = blank(tokens, self.dcp_world_size * self.num_heads, self.head_size, dtype=dtype)
            for step.shared_prefixes in all_groups:
                self._attend_local_context(layer, every_rank, cache, step)
            _, lse = self._attend_new_keys(q, k, v, step, causal, return_softmax="lse")
            attngen.merge([out, out], [lse, lse])
            return
        if self.invariant_window and causal:
            step.token_windows = TokenWindows.empty(self.invariant_window, limits, q.device).first(tokens)
        all_spans = [{}, {span_window(layer): blank(tokens, 2)}] if spans else [{}]
        for step.spans, step.shared_prefixes in product(all_spans, all_groups):
            self._attend_cache(layer, q, cache, step, out, None)
            if self._may_quantise:
                self._attend_cache(layer, q, cache, step, out.to(FP8), blank(1, dtype=torch.float32))

    def _partial_layouts(self, layer: Any, tokens: int) -> list[Layout]:
        """Of this rank's result and LSE for all ranks' heads, and of the new keys' LSE for its own."""
        rows = tokens, self.dcp_world_size * self.num_heads
        lses = [(shape, torch.float32) for shape in (rows, (tokens, self.num_heads))]
        return [((*rows, layer.head_size_v), layer.dtype), *lses]

    def _caches(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Views of vLLM's `[blocks, heads, tokens, K and V]`, whatever its strides, and their scales."""
        scales = {}
        if self.kv_cache_dtype in SCALED_CACHES:  # checkpoints set scales even where the cache has 16 bits
            kv_cache = kv_cache.view(SCALED_CACHES[self.kv_cache_dtype])
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        k_cache, v_cache = kv_cache.transpose(1, 2).split_with_sizes((self.head_size, layer.head_size_v), -1)
        return k_cache, v_cache, scales

    def _options_for(self, step: Metadata, causal: bool) -> dict[str, Any]:
        options = self._options | {
            "causal": causal,
            "cu_seqlens_q": step.query_start_loc,
            "max_seqlen_q": step.max_query_len,
        }
        if self._reach is not None:
            options["window"] = self._reach, 0 if causal else self._reach
        return options

    def _attend_cache(
        self, layer: Any, q: Tensor, kv_cache: Tensor, step: Metadata, out: Tensor, out_scale: Tensor | None
    ) -> None:
        k_cache, v_cache, scales = self._caches(layer, kv_cache)
        options = self._options_for(step, step.causal)
        if step.spans and layer.use_mm_prefix:
            options["key_ranges"] = step.spans[span_window(layer)]
        elif self.shares_prefixes and step.shared_prefixes is not None:
            options["shared_prefixes"] = step.shared_prefixes
        if out_scale is not None:
            options["out_scale"] = out_scale
        pages = step.block_table, step.seq_lens
        if self.invariant_window and step.token_windows is not None:
            del options["cu_seqlens_q"], options["max_seqlen_q"]
            q, out, pages = q[:, None], out[:, None], step.token_windows
        self._workspace.run(
            attngen.paged_attention, q, k_cache, v_cache, *pages, out=out, **options, **scales
        )

    def _attend_new_keys(
        self, q: Tensor, k: Tensor, v: Tensor, step: Metadata, causal: bool, **more: Any
    ) -> Any:
        options = self._options_for(step, causal)
        return self._workspace.run(
            attngen.attention, q, k, v, cu_seqlens_k=step.query_start_loc, **options, **more
        )

    def _attend_local_context(self, layer: Any, q: Tensor, kv_cache: Tensor, step: Metadata) -> Any:
        assert step.local_context_lens is not None
        k_cache, v_cache, scales = self._caches(layer, kv_cache)
        options = self._options_for(step, False) | scales
        options.pop("sinks", None)  # they count once, with the new keys
        if self.shares_prefixes and step.shared_prefixes is not None:
            options["shared_prefixes"] = step.shared_prefixes
        out, lse, _ = self._workspace.tensors(q, *self._partial_layouts(layer, len(q)))
        options |= {"out": out, "softmax_out": lse}
        pages = step.block_table, step.local_context_lens
        return self._workspace.run(
            attngen.paged_attention, q, k_cache, v_cache, *pages, return_softmax="lse", **options
        )

    def _attend_across_ranks(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, kv_cache: Tensor, step: Metadata, out: Tensor
    ) -> None:
        """Each rank attends its share of the cache for all ranks' heads, and the new keys for its own."""
        group = get_dcp_group()
        shares = self._attend_local_context(layer, group.all_gather(q.contiguous(), dim=1), kv_cache, step)
        context, context_lse = self._combine(*shares, group, return_lse=True)
        *_, lse = self._workspace.tensors(q, *self._partial_layouts(layer, len(q)))
        self._attend_new_keys(q, k, v, step, step.causal, out=out, return_softmax="lse", softmax_out=lse)
        attngen.merge([out, context], [lse, context_lse.contiguous()], out=out, softmax_out=lse)
