"""What ordinary attention needs to know of a step. It is mostly vLLM's own tensors, which graphs follow."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_dcp_world_size_and_rank
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges, get_dcp_local_seq_lens

from attngen.integrations._serving.bad_values import log_bad_values, poll_bad_values
from attngen.integrations.vllm.common import layers_named, logger
from attngen.integrations.vllm.sharing import PrefixFinder
from attngen.integrations.vllm.steps import Limits
from attngen.integrations.vllm.windows import TokenWindows


@dataclass
class Metadata:
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    spans: dict[int | None, Tensor] = field(default_factory=dict)  # key ranges, by their `span_window`
    local_context_lens: Tensor | None = None  # with context parallelism, this rank's keys of earlier steps
    token_windows: TokenWindows | None = None
    shared_prefixes: Tensor | None = None

    @property
    def cached_lens(self) -> Tensor:
        """Of the keys that are read from this rank's cache."""
        return self.seq_lens if self.local_context_lens is None else self.local_context_lens


def span_window(layer: Any) -> int | None:
    """How far back a token sees within its own image, in the layers that bound that (Gemma 4)."""
    return layer.sliding_window if layer.mm_prefix_clamp_sliding_window else None


class Builder(AttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        # Only steps with an image take the kernels for spans, so no one graph serves every prompt.
        has_spans = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_spans else AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = layers_named(layer_names, vllm_config)
        limits = Limits.of(vllm_config, kv_cache_spec.block_size)
        self._key_ranges = {
            window: torch.empty(limits.tokens, 2, dtype=torch.int32, device=device)
            for window in {span_window(layer) for layer in layers if layer.use_mm_prefix}
        }
        self._window = max(layer.impl.invariant_window for layer in layers)
        self._token_windows = TokenWindows.empty(self._window, limits, device) if self._window else None
        self._ranks, self._rank = get_dcp_world_size_and_rank(layers[0].impl.dcp_world_size > 1)
        self._local_context_lens = torch.zeros(limits.requests, dtype=torch.int32, device=device)
        self.supports_draft_decode_metadata_update = self._ranks == 1 and not self._window
        self._decode_len = limits.decode_len
        is_shared = any(layer.impl.shares_prefixes for layer in layers)
        self._finder = PrefixFinder(kv_cache_spec.block_size, device) if is_shared else None
        log_bad_values(logger)
        for layer in layers:
            layer.impl.prepare(layer, limits)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        poll_bad_values()
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise NotImplementedError("attngen cannot serve a `causal` that differs between requests")
        metadata = Metadata(
            step.num_actual_tokens,
            step.max_query_len,
            step.query_start_loc,
            step.seq_lens,
            step.block_table_tensor,
            step.slot_mapping,
            step.causal,
        )
        if step.mm_req_doc_ranges and step.causal:
            metadata.spans = self._spans(step)
        if self._token_windows is not None and step.causal:
            block_size = self.kv_cache_spec.block_size
            metadata.token_windows = self._token_windows.filled(step, self._window, block_size)
        if self._ranks > 1:
            interleave = self.vllm_config.parallel_config.cp_kv_cache_interleave_size
            context_lens = step.seq_lens - step.query_start_loc.diff()
            local = get_dcp_local_seq_lens(context_lens, self._ranks, self._rank, interleave)
            metadata.local_context_lens = self._local_context_lens[: len(local)].copy_(local)
        if self._finder is not None and not metadata.spans:
            decodes = int((np.diff(step.query_start_loc_cpu.numpy()) <= self._decode_len).sum())
            self._find_prefixes(metadata, decodes, step.max_seq_len)
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Metadata:
        """A graph for mixed steps is captured with prompts alone."""
        metadata = self.build(0, step := common_attn_metadata)
        if metadata.shared_prefixes is None:
            self._find_prefixes(metadata, len(metadata.seq_lens), step.max_seq_len)
        return metadata

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """vLLM updates the lengths in place, and may replay this for a new batch in place of `build`."""
        if self._finder is not None and metadata.shared_prefixes is not None:
            self._finder.find(metadata.block_table, metadata.seq_lens)

    def _find_prefixes(self, metadata: Metadata, decodes: int, longest: int) -> None:
        if self._finder is not None:
            pages = metadata.block_table, metadata.cached_lens
            metadata.shared_prefixes = self._finder.find_if_it_may_pay(*pages, decodes, longest)

    def _spans(self, step: CommonAttentionMetadata) -> dict[int | None, Tensor]:
        ranges = np.full((step.num_actual_tokens, 2), -1, dtype=np.int32)
        offsets, lengths = step.query_start_loc_cpu, step.seq_lens_cpu_upper_bound
        if not (tokens := fill_mm_prefix_query_ranges(ranges, step.mm_req_doc_ranges, offsets, lengths)):
            return {}
        ranges[:, 1] += 1  # vLLM's ranges include their ends
        positions = np.arange(tokens) + np.repeat((lengths - offsets[1:]).numpy(), offsets.diff().numpy())
        spans = {}
        for window, held in self._key_ranges.items():
            bounded = ranges.copy()
            if window is not None:
                bounded[:tokens, 0] = np.maximum(ranges[:tokens, 0], positions - window + 1)
            spans[window] = async_tensor_h2d(bounded, out=held[: len(bounded)])
        return spans
