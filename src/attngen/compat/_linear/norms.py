"""The gated RMS norms of FLA and mamba_ssm."""

from typing import Any

import torch
from torch import Tensor, nn

from attngen import linear
from attngen._core.checks import require_tensor
from attngen.compat._linear.arguments import refuse_features, with_shape

_ACTIVATIONS = {"swish": "silu", "silu": "silu", "sigmoid": "sigmoid"}


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor:
    """`rms(x) * weight * activation(g)`, over the last axis. A bias and residuals are refused."""
    refuse_features(bias=bias, residual=residual, prenorm=prenorm, residual_in_fp32=residual_in_fp32)
    if require_tensor("g", g).shape != require_tensor("x", x).shape and g.numel() == x.numel():
        g = g.reshape(x.shape)
    gate = with_shape("g", g, *x.shape)
    return _gated_norm(x, gate, weight, eps=eps, activation=_native_activation(activation))


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """`rms(x) * weight * silu(z)`, or else `rms(x * silu(z)) * weight`. A bias is refused."""
    refuse_features(bias=bias)
    gate = None if z is None else with_shape("z", z, *require_tensor("x", x).shape)
    gates_first = gate is not None and not norm_before_gate
    return _gated_norm(x, gate, weight, eps=eps, group_size=group_size, gates_first=gates_first)


class FusedRMSNormGated(nn.Module):
    """`rms_norm_gated`, with its weight."""

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _native_activation(activation)
        self.hidden_size, self.elementwise_affine = hidden_size, elementwise_affine
        self.eps, self.activation = eps, activation
        self.weight = _ones(hidden_size, device, dtype) if elementwise_affine else None
        self.bias: Tensor | None = None

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor:
        return rms_norm_gated(
            x, g, self.weight, self.bias, self.activation, residual, prenorm, residual_in_fp32, self.eps
        )


class RMSNorm(nn.Module):
    """`rmsnorm_fn`, with its weight."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = _ones(hidden_size, device, dtype)
        self.bias: Tensor | None = None

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)


def _gated_norm(x: Tensor, gate: Tensor | None, weight: Tensor | None, **options: Any) -> Tensor:
    if 2 <= require_tensor("x", x).ndim <= 4:
        return linear.gated_norm(x, gate, weight, **options)
    rows = x.reshape(-1, x.shape[-1])
    gate = None if gate is None else gate.reshape(rows.shape)
    return linear.gated_norm(rows, gate, weight, **options).view(x.shape)


def _native_activation(activation: str) -> str:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'swish', 'silu' or 'sigmoid', got {activation!r}")
    return _ACTIVATIONS[activation]


def _ones(size: int, device: torch.device | None, dtype: torch.dtype | None) -> nn.Parameter:
    return nn.Parameter(torch.ones(size, device=device, dtype=dtype))
