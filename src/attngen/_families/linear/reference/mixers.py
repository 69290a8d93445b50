"""The gates of each mixer, in float64."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from attngen._core.declared import check_declared
from attngen._families.linear.reference.calls import delta_rule_call, mamba2_call
from attngen._families.linear.reference.recurrence import Tokens, attend
from attngen_families.linear.linear import DeltaRule, Mamba2

NORM_EPSILON = 1e-6


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """As `attngen.linear.delta_rule`, a token at a time. Tensors may also be float32 or float64."""
    return run_delta_rule(**delta_rule_call(q, k, v, gate, beta, a_log, dt_bias, options))


def mamba2(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """As `attngen.linear.mamba2`, a token at a time. Tensors may also be float32 or float64."""
    return run_mamba2(**mamba2_call(x, dt, a, b, c, d, dt_bias, options))


def run_delta_rule(**arguments: Any) -> Tensor:
    check_declared(call := DeltaRule(**arguments))
    return attend(call, delta_rule_tokens(call), subtracts=True)


def run_mamba2(**arguments: Any) -> Tensor:
    check_declared(call := Mamba2(**arguments))
    return attend(call, mamba2_tokens(call), subtracts=False)


def delta_rule_tokens(call: DeltaRule) -> Tokens:
    if call.scale == 0:
        raise ValueError("scale must be positive and finite, got 0")
    if call.lower_bound is not None and not -math.inf < call.lower_bound < 0:
        raise ValueError(f"lower_bound must be negative and finite, got {call.lower_bound}")
    has_channels = call.gate.ndim == call.q.ndim
    if call.dt_bias is not None and call.dt_bias.ndim != 1 + has_channels:
        wanted = "[heads, key_dim]" if has_channels else "[heads]"
        raise ValueError(
            f"dt_bias must have shape {wanted} like a token's gates, got {list(call.dt_bias.shape)}"
        )

    q, k, g, beta = (x.double() for x in (call.q, call.k, call.gate, call.beta))
    if not call.skips_norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt() for x in (q, k))
    if call.dt_bias is not None:
        g = g + call.dt_bias
    g = g if has_channels else g[..., None]
    if call.a_log is not None:
        rate = call.a_log.double().exp()[:, None]
        g = -rate * softplus(g) if call.lower_bound is None else call.lower_bound * (rate * g).sigmoid()
    if not call.activated_beta:
        beta = beta.sigmoid() * (2 if call.doubles_beta else 1)
    q = q * (call.scale or max(call.size.key_dim, 1) ** -0.5)
    v = call.v.double()
    return Tokens(_for_each_head(call, q), _for_each_head(call, k), v, g, beta, torch.zeros_like(v))


def mamba2_tokens(call: Mamba2) -> Tokens:
    step = call.dt.double() + (0 if call.dt_bias is None else call.dt_bias)
    if not call.skips_softplus:
        step = softplus(step)
    if call.clamps_dt:
        least, most = call.dt_least or 0, call.dt_most or 0
        if not least <= most:
            raise ValueError(f"dt_limit must ascend, got ({least}, {most})")
        step = step.clamp(least, most)
    x = call.x.double()
    c, b = (_for_each_head(call, y.double()) for y in (call.c, call.b))
    skip = torch.zeros_like(x) if call.d is None else x * (call.d if call.d.ndim == 2 else call.d[:, None])
    return Tokens(c, b, x, (call.a * step)[..., None], step, skip)


def _for_each_head(call: DeltaRule | Mamba2, keys: Tensor) -> Tensor:
    heads, key_heads = call.size.heads, call.size.key_heads
    if not key_heads or heads % key_heads:
        raise ValueError(f"the {heads} heads of the values must be a multiple of the {key_heads} of the keys")
    return keys.repeat_interleave(heads // key_heads, -2)
