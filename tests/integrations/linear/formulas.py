"""The linear layers' formulas in float64, a token at a time, in the originals' layouts."""

import torch
from torch.nn.functional import conv1d, silu


def delta_rule(q, k, v, g, beta, state, scale=None):
    """Of one sequence. Gates are activated, and `state` is [heads, K, V]."""
    q, k = (x.double().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    g, state, out = g.double() if g.ndim == 3 else g.double()[..., None], state.double(), v.double().clone()
    for t in range(len(v)):
        state = state * g[t, :, :, None].exp()
        change = beta[t, :, None].double() * (v[t].double() - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * change[:, None]
        out[t] = torch.einsum("hk,hkv->hv", q[t], state) * (scale or q.shape[-1] ** -0.5)
    return out, state


def mamba2(x, step, a, b, c, d, state):
    """Of one sequence. `step` is activated, `d` is [heads, dim or 1], and `state` is [heads, dim, dstate]."""
    b, c = (y.double().repeat_interleave(x.shape[1] // y.shape[1], 1) for y in (b, c))
    x, step, state = x.double(), step.double()[..., None, None], state.double()
    out = x * d
    for t in range(len(x)):
        state = state * (step[t] * a[:, None, None]).exp() + step[t] * x[t, :, :, None] * b[t, :, None]
        out[t] += torch.einsum("hpn,hn->hp", state, c[t])
    return out, state


def conv(x, weight, bias, earlier):
    """Of one sequence, [dim, tokens], with the silu. Returns the result and all of the inputs."""
    inputs = torch.cat([earlier, x], 1)
    out = conv1d(inputs.double()[None], weight.double()[:, None], bias.double(), groups=len(x))[0]
    return silu(out[:, -x.shape[1] :]), inputs


def rms(x, eps, group_size=None):
    groups = x.double().unflatten(-1, (-1, group_size or x.shape[-1]))
    return (groups / (groups.square().mean(-1, keepdim=True) + eps).sqrt()).flatten(-2)


def unit(x):
    return x.double() / (x.double().square().sum(-1, keepdim=True) + 1e-6).sqrt()
