"""Kimi Delta Attention, as in Kimi K3."""

from typing import Any

from vllm.model_executor.warmup import kimi_k3_triton_warmup
from vllm.models.kimi_k3.nvidia import kda

from attngen.integrations._serving.interface import require_parameters
from attngen.integrations.vllm.linear.kimi import PARAMETERS, KimiDeltaAttention
from attngen.integrations.vllm.linear.layer import is_served

require_parameters(kda.KimiK3DeltaAttention._forward, PARAMETERS)
_warm_theirs = kimi_k3_triton_warmup._warm_recurrent_kda


class KimiK3DeltaAttention(KimiDeltaAttention, kda.KimiK3DeltaAttention):
    pass


def _warm_unless_ours(layer: Any, *args: Any) -> None:
    """vLLM would compile its Triton kernel for drafts."""
    if not is_served(layer):
        _warm_theirs(layer, *args)


kimi_k3_triton_warmup._warm_recurrent_kda = _warm_unless_ours
