"""Gated DeltaNet, as in Qwen3-Next, Qwen3.5 and Olmo Hybrid."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.gdn import olmo_gdn_linear_attn, qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.warmup import qwen_triton_warmup

from attngen import linear
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.linear.layer import ServedLayer, is_served, split_heads

require_parameters(
    qwen_gdn_linear_attn.QwenGatedDeltaNetAttention._forward_core, "mixed_qkv b a core_attn_out"
)


class GatedDeltaNet(ServedLayer, GatedDeltaNetAttention):
    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        self._serve(mixed_qkv, a, b, out=core_attn_out)

    def _blank_gates(self, tokens: int) -> tuple[Tensor, ...]:
        return blank(tokens, 2 * len(self.A_log), dtype=self._dtype).chunk(2, -1)

    def _mix(self, convolved: Tensor, *gates: Tensor, **options: Any) -> None:
        keys = self.num_k_heads // self.tp_size, self.head_k_dim
        q, k, v = split_heads(convolved, keys, keys, (len(self.A_log), self.head_v_dim))
        if self.beta_scale == 2:
            options["doubles_beta"] = True
        self._workspace.run(linear.delta_rule, q, k, v, *gates, self.A_log, self.dt_bias, **options)

    def _norm(self, x: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
        norm = self.norm
        return linear.gated_norm(x, gate, norm.weight, eps=norm.eps, activation=norm.activation, out=out)

    def _take_over(self, is_compiled: bool) -> None:
        self.enable_fused_gdn_spec_decode = self.requires_grid_checkpoint_alignment = False
        if not is_compiled:
            self.norm._forward_method = self._norm
            if getattr(self.out_proj, "input_scale", None) is None:  # else vLLM's norm also rounds to FP8
                self._fused_gdn_gated_rms_norm = None


class QwenGatedDeltaNetAttention(GatedDeltaNet, qwen_gdn_linear_attn.QwenGatedDeltaNetAttention):
    pass


class OlmoHybridGatedDeltaNetAttention(GatedDeltaNet, olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention):
    pass


# vLLM compiles its Triton kernels for whatever has the attributes of its layer, and no setting stops that.
_looks_like_theirs = qwen_triton_warmup._is_qwen_gdn_layer
qwen_triton_warmup._is_qwen_gdn_layer = lambda x: _looks_like_theirs(x) and not is_served(x)
