"""The gated RMS norm, in float64."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.declared import check_declared
from attngen_families.linear.gated_norm import GatedNorm


def gated_norm(
    x: Tensor,
    gate: Tensor | None = None,
    weight: Tensor | None = None,
    *,
    eps: float,
    activation: str = "silu",
    **options: Any,
) -> Tensor:
    """As `attngen.linear.gated_norm`. Tensors may also be float64."""
    return run(**declared_arguments(x, gate, weight, eps, activation, options))


def declared_arguments(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None,
    eps: float,
    activation: str,
    options: dict[str, Any],
) -> Arguments:
    given: Arguments = {"x": x, "gate": gate, "weight": weight, "eps": eps} | options
    if activation == "sigmoid":
        given["uses_sigmoid"] = True
    elif activation != "silu":
        raise ValueError(f"activation must be 'silu' or 'sigmoid', got {activation!r}")
    if given.get("out") is None:
        given["out"] = torch.empty_like(require_tensor("x", x), memory_format=torch.contiguous_format)
    return given


def run(**arguments: Any) -> Tensor:
    check_declared(call := GatedNorm(**arguments))
    for name, tensor in (("gate", call.gate), ("out", call.out)):
        if tensor is not None and tensor.ndim != call.x.ndim:
            raise ValueError(f"{name} must have {call.x.ndim} axes like x, got {tensor.ndim}")
    channels = call.size.channels
    group_size = call.group_size or max(channels, 1)
    if channels % group_size:
        raise ValueError(f"group_size must divide the {channels} channels, got {group_size}")

    factor: Tensor | float = 1.0
    if call.gate is not None:
        factor = (torch.sigmoid if call.uses_sigmoid else silu)(call.gate.double())
    before, after = (factor, 1.0) if call.gates_first else (1.0, factor)
    groups = torch.unflatten(call.x.double() * before, -1, (channels // group_size, group_size))
    result = (groups * (groups.square().mean(-1, keepdim=True) + call.eps).rsqrt()).flatten(-2) * after
    return call.out.copy_(result if call.weight is None else result * call.weight.double())
