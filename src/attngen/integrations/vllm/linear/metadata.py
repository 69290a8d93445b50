"""What a linear layer needs to know of a step, in tensors that stay in place for graphs."""

from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.abstract import (
    get_kv_cache_checkpoint_alignment,
    get_mamba_num_speculative_blocks,
)
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID, mamba_get_block_table_tensor

from attngen.integrations._serving.bad_values import log_bad_values, poll_bad_values
from attngen.integrations._serving.interface import require_members, require_parameters
from attngen.integrations.vllm.common import layers_named, logger
from attngen_vllm import NAME

require_members(CommonAttentionMetadata, "num_reqs mamba_prefill_checkpoints")
require_parameters(
    GDNAttentionMetadataBuilder.build,
    "common_prefix_len common_attn_metadata num_accepted_tokens num_decode_draft_tokens_cpu fast_build",
)


class Call(NamedTuple):
    """The options that say where some of a step's requests lie, for the convolution and for the mixer."""

    conv: dict[str, Any]
    mixer: dict[str, Any]

    @classmethod
    def of_decodes(cls, slots: Tensor, has_state: Tensor) -> "Call":
        """A token for each request. Without offsets, the host sees that no kernel for prompts is needed."""
        options = {"slots": slots, "has_initial_state": has_state, "pad_slot": NULL_BLOCK_ID}
        return cls(options, options)

    @classmethod
    def of_any(cls, offsets: Tensor, slots: Tensor, has_state: Tensor, checkpoints: Tensor | None) -> "Call":
        """Prompts and decodes. `checkpoints` is `[requests, 2]`: an offset and a slot."""
        options = cls.of_decodes(slots, has_state).mixer | {"cu_seqlens": offsets}
        if checkpoints is not None:
            options |= {"checkpoint_offsets": checkpoints[:, :1], "checkpoint_slots": checkpoints[:, 1:]}
        return cls(options, options)

    @classmethod
    def of_drafts(cls, offsets: Tensor, slots: Tensor, accepted: Tensor) -> "Call":
        """The mixer has a slot for each token, and the convolution keeps them all in the first."""
        options = {"cu_seqlens": offsets, "accepted": accepted, "pad_slot": NULL_BLOCK_ID}
        return cls(options | {"slots": slots[:, 0]}, options | {"draft_slots": slots})


class Metadata(NamedTuple):
    num_actual_tokens: int
    calls: list[Call]


class Builder(GDNAttentionMetadataBuilder):
    """vLLM tells only the heirs of its own builders which drafts it accepted. Nothing else is inherited."""

    reorder_batch_threshold = None

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        # The host parts drafts from prompts, so with drafts no one graph serves every batch.
        has_drafts = get_mamba_num_speculative_blocks(vllm_config) > 0
        return AttentionCGSupport.UNIFORM_BATCH if has_drafts else AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        AttentionMetadataBuilder.__init__(self, kv_cache_spec, layer_names, vllm_config, device)
        self._drafts = get_mamba_num_speculative_blocks(vllm_config)
        self._caches_prefixes = vllm_config.cache_config.enable_prefix_caching
        self._may_checkpoint = get_kv_cache_checkpoint_alignment(vllm_config) is not None
        requests = vllm_config.scheduler_config.max_num_seqs
        self._has_state = torch.zeros(requests, dtype=torch.bool, device=device)
        self._accepted = torch.ones(requests, dtype=torch.int32, device=device)
        self._checkpoints = torch.full((requests, 2), NULL_BLOCK_ID, dtype=torch.int32, device=device)
        self._holds_checkpoints = False
        if device.type == "cuda":  # vLLM then finds the slots of all groups in one launch, and sets this
            self.mamba_aligned_state_indices: Tensor | None = None
        log_bad_values(logger)
        for layer in layers_named(layer_names, vllm_config):
            layer.reserve_workspace()

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: Tensor | None = None,
        num_decode_draft_tokens_cpu: Tensor | None = None,
        fast_build: bool = False,
    ) -> Metadata:
        poll_bad_values()
        step = common_attn_metadata
        self._store_checkpoints(step)
        checkpoints = self._checkpoints if self._holds_checkpoints else None
        if num_accepted_tokens is None or num_decode_draft_tokens_cpu is None:
            return self._without_drafts(step, checkpoints)
        self._accepted[: step.num_reqs].copy_(num_accepted_tokens)
        return self._with_drafts(step, checkpoints, (num_decode_draft_tokens_cpu.numpy() >= 0).tolist())

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> Metadata:
        step = common_attn_metadata
        self._store_checkpoints(step)
        if self._drafts:
            return self._with_drafts(step, None, [True] * step.num_reqs)
        return self._without_drafts(step, self._checkpoints if self._may_checkpoint else None)

    def _without_drafts(self, step: CommonAttentionMetadata, checkpoints: Tensor | None) -> Metadata:
        slots, requests = self._slots(step)[:, 0], step.num_reqs
        if step.max_query_len == 1 and step.num_actual_tokens == requests:
            has_state = torch.gt(step.seq_lens, 1, out=self._has_state[:requests])
            return Metadata(requests, [Call.of_decodes(slots, has_state)])
        checkpoints = None if checkpoints is None else checkpoints[:requests]
        call = Call.of_any(step.query_start_loc, slots, self._find_states(step), checkpoints)
        return Metadata(step.num_actual_tokens, [call])

    def _with_drafts(
        self, step: CommonAttentionMetadata, checkpoints: Tensor | None, is_decode: list[bool]
    ) -> Metadata:
        """A call for each run of decodes or of prompts. vLLM's order mostly leaves one of each."""
        slots, calls, first = self._slots(step), [], 0
        real = np.count_nonzero(np.diff(step.query_start_loc_cpu.numpy()))  # padding comes last
        has_state = self._has_state if all(is_decode[:real]) else self._find_states(step)
        for are_decodes, run in groupby(is_decode[:real]):
            end = first + len(list(run))
            rows = slice(first, step.num_reqs if end == real else end)
            offsets = step.query_start_loc[first : rows.stop + 1]
            if are_decodes:  # even those without drafts: their last step may have had some
                calls.append(Call.of_drafts(offsets, slots[rows], self._accepted[rows]))
            else:
                own_checkpoints = None if checkpoints is None else checkpoints[rows]
                calls.append(Call.of_any(offsets, slots[rows, 0], has_state[rows], own_checkpoints))
            first = end
        return Metadata(step.num_actual_tokens, calls)

    def _slots(self, step: CommonAttentionMetadata) -> Tensor:
        """`[requests, 1 + drafts]`. With prefix caching, vLLM has copied each state to the first by now."""
        table: Tensor | None = getattr(self, "mamba_aligned_state_indices", None)
        if table is None:
            table = mamba_get_block_table_tensor(
                step.block_table_tensor,
                step.seq_lens,
                self.kv_cache_spec,
                self._caches_prefixes,
                self._drafts,
            )
        return table[: step.num_reqs, : 1 + self._drafts]

    def _find_states(self, step: CommonAttentionMetadata) -> Tensor:
        """Which requests have earlier tokens. The others' slots hold what their last owners left."""
        return torch.gt(step.seq_lens, step.query_start_loc.diff(), out=self._has_state[: step.num_reqs])

    def _store_checkpoints(self, step: CommonAttentionMetadata) -> None:
        """A graph reads them in every step, so those of the last one are cleared."""
        by_request = step.mamba_prefill_checkpoints or {}
        if by_request or self._holds_checkpoints:
            table = np.full(self._checkpoints.shape, NULL_BLOCK_ID, dtype=np.int32)
            for request, offset_and_slot in by_request.items():
                table[request] = offset_and_slot
            async_tensor_h2d(table, out=self._checkpoints)
        self._holds_checkpoints = bool(by_request)


class LinearBackend(GDNAttentionBackend):
    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True  # each layer has planned its calls with it
