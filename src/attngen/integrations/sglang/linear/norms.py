"""The gated norms after the delta rule, which a model calls itself and SGLang has in Triton."""

from typing import Any

from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm
from torch import Tensor, nn

from attngen import linear
from attngen.integrations.sglang.linear.layers import Run, activation_of, call


def norms_of(caller: nn.Module) -> list[Any]:
    return [module for module in caller.children() if type(module) in (RMSNorm, FusedRMSNormGated)]


def normalize(norm: Any, x: Tensor, gate: Tensor, run: Run = call) -> Tensor:
    """In place. Only `x` is reshaped, as `gate` may be a strided view of the projection."""
    rows = x.reshape(gate.shape)
    run(
        linear.gated_norm,
        rows,
        gate,
        None if norm.weight is None else norm.weight.detach(),
        eps=norm.eps,
        activation=activation_of(norm.activation),
        gates_first=not getattr(norm, "norm_before_gate", True),
        group_size=getattr(norm, "group_size", None),
        out=rows,
    )
    return rows.view(x.shape)
