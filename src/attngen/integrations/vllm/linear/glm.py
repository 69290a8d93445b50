"""Kimi Delta Attention, as in GLM-5.3-Flash."""

from torch import Tensor
from vllm.models.glm5next.common import kda

from attngen.integrations._serving.interface import require_members, require_parameters
from attngen.integrations.vllm.linear.kimi import KimiDeltaAttention

require_parameters(kda.Glm5NextLinearAttention._forward, "qkv_proj_states g1 beta core_attn_out g2")
require_members(kda.Glm5NextLinearAttention, "_norm_in_forward")


class Glm5NextLinearAttention(KimiDeltaAttention, kda.Glm5NextLinearAttention):
    _norm_in_forward = True

    @property
    def gate_lower_bound(self) -> float | None:
        bound: float | None = self.kda_lower_bound
        return bound

    def _forward(self, qkv_proj_states: Tensor, **others: Tensor) -> None:
        super()._forward(qkv_proj_states, **others)

    def process_weights_after_loading(self) -> None:
        """vLLM would copy the weights for FlashInfer."""
