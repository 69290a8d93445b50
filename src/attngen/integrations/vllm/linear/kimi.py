"""Kimi Delta Attention, as in Kimi Linear."""

from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention

from attngen import linear
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.linear.layer import ServedLayer, split_heads

PARAMETERS = "mixed_qkv g1 g2 beta core_attn_out"
require_parameters(kimi_gdn_linear_attn.KimiGatedDeltaNetAttention._forward, PARAMETERS)


class KimiDeltaAttention(ServedLayer, GatedDeltaNetAttention):
    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _forward(
        self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor
    ) -> None:
        """`g1` is the mixer's gate, and `g2` the norm's."""
        out = core_attn_out[0]
        self._serve(mixed_qkv, g1[0], beta[0], out=out)
        self._norm(out, g2, out)

    def _conv_activation(self) -> str:
        return "silu"  # `activation` is that of the model's other layers

    def _blank_gates(self, tokens: int) -> tuple[Tensor, ...]:
        heads = tokens, self.local_num_heads
        return blank(*heads, self.head_dim, dtype=self._dtype), blank(*heads, dtype=self._dtype)

    def _mix(self, convolved: Tensor, *gates: Tensor, **options: Any) -> None:
        heads = self.local_num_heads, self.head_dim
        inputs = *split_heads(convolved, heads, heads, heads), *gates
        parameters = self.A_log.view(-1), self.dt_bias.view(heads)
        self._workspace.run(
            linear.delta_rule, *inputs, *parameters, lower_bound=self.gate_lower_bound, **options
        )

    def _norm(self, x: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
        return linear.gated_norm(
            x, gate, self.o_norm.weight, eps=self.o_norm.eps, activation="sigmoid", out=out
        )


class KimiGatedDeltaNetAttention(KimiDeltaAttention, kimi_gdn_linear_attn.KimiGatedDeltaNetAttention):
    pass
