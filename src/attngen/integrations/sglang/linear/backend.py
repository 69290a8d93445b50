"""The back ends of the linear layers, as SGLang sees them."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import (
    HybridLinearAttnBackend,
    Mamba2AttnBackend,
    MambaAttnBackendBase,
)
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardStateSlots, Mamba2Metadata
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from attngen.integrations._serving.interface import require_parameters
from attngen.integrations.sglang.backend import AttngenBackend
from attngen.integrations.sglang.linear.commit import commit
from attngen.integrations.sglang.linear.model import LinearModel
from attngen.integrations.sglang.linear.steps import LinearStep, LinearStepBuilder, States
from attngen.integrations.sglang.memory import Buffers

require_parameters(
    Mamba2AttnBackend.forward,
    "mixer hidden_states output layer_id forward_batch mup_vector use_triton_causal_conv",
)
require_parameters(
    HybridLinearAttnBackend.update_mamba_state_after_mtp_verify,
    "last_correct_step_indices mamba_track_indices mamba_steps_to_track model req_pool_indices state_slots",
)


def _states_in(cache: Any) -> list[States]:
    """The convolution's and the mixer's."""
    windows = getattr(cache, "intermediate_conv_window", [None])
    return [
        States(cache.conv[0], windows[0]),
        States(cache.temporal, getattr(cache, "intermediate_ssm", None)),
    ]


class LinearBackend(MambaAttnBackendBase):
    needs_cpu_seq_lens = False
    init_forward_metadata = AttentionBackend.init_forward_metadata

    def __init__(self, runner: Any, model: LinearModel, attention: AttngenBackend) -> None:
        super().__init__(runner)
        self._layers, self._attention = model.layers, attention
        self._workspace = attention.attention.workspace
        self._buffers = Buffers(torch.device(runner.device))
        self._pools = _states_in(self.state_pool.mamba_cache)
        windows = self._pools[0].drafts
        if windows is not None and not all(x is not None and x.is_contiguous() for _, x in self._pools):
            raise RuntimeError("attngen needs a whole state for each draft, which SGLang has not allocated.")
        self._steps = LinearStepBuilder(runner, self._buffers, 0 if windows is None else windows.shape[2])
        self._step = LinearStep(0, None, {})
        model.plan(self._workspace.plan)
        self._workspace.allocate()

    def init_forward_metadata_out_graph(self, forward_batch: ForwardBatch, in_capture: bool = False) -> None:
        """Only SGLang reads this: to commit drafts, and to cut the padding off a prompt's graph."""
        mode, requests = forward_batch.forward_mode, forward_batch.batch_size
        has_prompts, tracked = mode.is_extend_without_speculative(), None
        if mode.is_target_verify() and forward_batch.mamba_track_indices is not None:
            tracked = self._buffers.copy("tracked", forward_batch.mamba_track_indices, torch.int64)
        self.forward_metadata = Mamba2Metadata(
            query_start_loc=None,
            mamba_cache_indices=self._steps.slots(requests),
            mamba_track_indices=tracked,
            num_prefills=requests if has_prompts else 0,
            num_prefill_tokens=sum(forward_batch.extend_seq_lens_cpu) if has_prompts else 0,
            num_decodes=0 if has_prompts else requests,
            is_target_verify=mode.is_target_verify(),
            draft_token_num=forward_batch.spec_info.draft_token_num if mode.is_target_verify() else 1,
        )

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        self._step = self._steps.build(forward_batch, self._attention.trees(forward_batch))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Graphs share the buffers of eager steps."""

    def update_verify_buffers_to_fill_after_draft(self, spec_info: object, cuda_graph_bs: int | None) -> None:
        """The trees are read inside the graph, by when the drafts are done."""

    def commit(self, slots: list[Tensor], drafts: list[Tensor]) -> None:
        commit(self._pools, slots, drafts, self._buffers)


class DeltaRuleBackend(LinearBackend):
    supports_packed_verify = True  # Qwen3.5 then hands over its projections as they are, as for decodes

    def forward_extend(
        self,
        layer: RadixLinearAttention,
        forward_batch: ForwardBatch,
        mixed_qkv: Tensor | tuple[Tensor, Tensor],
        a: Tensor,
        b: Tensor,
        linear_attn_output: Tensor | None = None,
        **attention_arguments: object,
    ) -> Tensor | tuple[Tensor, Tensor]:
        norm_gate = None
        if isinstance(mixed_qkv, tuple):
            projected, gates = mixed_qkv
            mixed_qkv, norm_gate = projected[:, : -layer.v_dim], projected[:, -layer.v_dim :]
            b, a = gates[:, : layer.num_v_heads], gates[:, layer.num_v_heads : 2 * layer.num_v_heads]
        step, states = self._step.within(len(mixed_qkv)), _states_in(self.state_layer_cache(layer.layer_id))
        out = None if linear_attn_output is None else linear_attn_output[0]
        out = self._layers[layer].mix(step, *states, mixed_qkv, a, b, out, self._workspace.run)
        return out[None] if norm_gate is None else (out[None], norm_gate.view(out.shape))

    forward_decode = forward_extend


class Mamba2Backend(LinearBackend, Mamba2AttnBackend):
    def forward(
        self,
        mixer: MambaMixer2,
        hidden_states: Tensor,
        output: Tensor | None,
        layer_id: int,
        forward_batch: ForwardBatch,
        mup_vector: Tensor | None = None,
        use_triton_causal_conv: bool = False,
    ) -> Tensor:
        if self._step.queries is None and hidden_states.is_cuda and torch.cuda.is_current_stream_capturing():
            # The model does not break the graph at this layer, so a replay would keep this batch's size.
            raise ValueError("With this model, attngen needs --cuda-graph-backend-prefill disabled.")
        projected, _ = mixer.in_proj(hidden_states)
        projected = projected if mup_vector is None else projected * mup_vector
        step, states = self._step.within(len(projected)), _states_in(self.state_layer_cache(layer_id))
        result: Tensor = mixer.out_proj(
            self._layers[mixer].mix(step, *states, projected, self._workspace.run)
        )[0]
        if output is not None:
            output[: len(result)] = result
        return result


class HybridBackend(HybridLinearAttnBackend):
    """attngen's attention, beside its own linear layers or SGLang's."""

    requires_eager_metadata = True  # which SGLang's class does not ask its parts

    def update_mamba_state_after_mtp_verify(
        self,
        last_correct_step_indices: Tensor,
        mamba_track_indices: Tensor | None,
        mamba_steps_to_track: Tensor | None,
        model: object,
        req_pool_indices: Tensor | None = None,
        state_slots: ForwardStateSlots | None = None,
    ) -> None:
        accepted, tracked = last_correct_step_indices, mamba_steps_to_track
        if not isinstance(self.linear_attn_backend, LinearBackend):
            arguments = accepted, mamba_track_indices, tracked, model, req_pool_indices, state_slots
            super().update_mamba_state_after_mtp_verify(*arguments)
            return
        slots = state_slots or self.forward_state_slots(len(accepted), mamba_track_indices)
        if mamba_track_indices is None or tracked is None:
            self.linear_attn_backend.commit([slots.working], [accepted])
        else:
            self.linear_attn_backend.commit([slots.working, slots.track], [accepted, tracked])
