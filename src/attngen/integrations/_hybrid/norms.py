"""What takes the place of `forward` in Transformers' gated norms. `None` leaves a call to Transformers."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from attngen.compat import fla, mamba_ssm


def _gate_last(norm: Any, hidden_states: Tensor, gate: Tensor) -> Tensor | None:
    if norm.activation not in ("silu", "swish", "sigmoid"):
        return None
    return fla.rms_norm_gated(
        hidden_states, gate, norm.weight, None, norm.activation, eps=norm.variance_epsilon
    )


def _gate_first(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    group_size = getattr(norm, "group_size", None)  # Transformers 5.17 has no groups in some of these
    return mamba_ssm.rmsnorm_fn(
        hidden_states, norm.weight, None, gate, norm.variance_epsilon, group_size, False
    )


def _gate_either_side(norm: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    group_size = hidden_states.shape[-1] // norm.n_groups
    return mamba_ssm.rmsnorm_fn(
        hidden_states, norm.weight, None, gate, norm.variance_epsilon, group_size, norm.norm_before_gate
    )


_OF_DELTA_RULES = (
    *("BailingHybrid", "Glm5NextText", "KimiLinear", "LaraMini", "OlmoHybrid"),
    *("Qwen3_5", "Qwen3_5Moe", "Qwen3Next", "Qwen4Text", "Qwen4ExpText", "Qwen4MoeText"),
)
_OF_MAMBA2 = ("Bamba", "GraniteMoeHybrid", "Mamba", "Mamba2", "NemotronH", "Zamba2")

# By name, since nothing else tells that another model's class has the same formula.
NORMS: dict[str, Callable[..., Tensor | None]] = {
    **{f"{model}RMSNormGated": _gate_last for model in _OF_DELTA_RULES},
    **{f"{model}RMSNormGated": _gate_first for model in _OF_MAMBA2},
    "FalconH1RMSNormGated": _gate_either_side,
}
