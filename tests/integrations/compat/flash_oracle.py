"""What FlashAttention computes, written from its documentation and sharing no code with attngen."""

import math
from typing import NamedTuple

import torch


class Expected(NamedTuple):
    exact: torch.Tensor  # [tokens, heads, dim], from float64
    naive: torch.Tensor  # the same steps in the inputs' dtype, whose error sets the tolerance
    lse: torch.Tensor  # [heads, tokens]


def one_sequence(q, k, v, **options):
    """`[tokens, heads, dim]` tensors. The options are FlashAttention's, for this sequence alone."""
    exact, lse = _evaluate(q.double(), k.double(), v.double(), **options)
    return Expected(exact, _evaluate(q, k, v, **options)[0].double(), lse)


def joined(sequences):
    exact, naive, lse = zip(*sequences, strict=True)
    return Expected(torch.cat(exact), torch.cat(naive), torch.cat(lse, dim=1))


def _evaluate(
    q,
    k,
    v,
    *,
    version,
    causal,
    window_size,
    longest,
    attention_chunk=0,
    softcap=0.0,
    softmax_scale=None,
    slopes=None,
    sinks=None,
):
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,khd->hqk", q, k * (softmax_scale or q.shape[-1] ** -0.5))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)

    left, right = window_size[0], 0 if causal else window_size[1]
    key = torch.arange(len(k), device=q.device)
    own = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q)
    ahead = key - own
    if slopes is not None:
        by_column = right == 0 and not 0 <= left < longest and version == 2 and q.dtype == torch.float64
        scores = scores + slopes[:, None, None].to(torch.promote_types(q.dtype, torch.float32)) * (
            key if by_column else -ahead.abs()
        )
    hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
    if attention_chunk:
        hidden |= key // attention_chunk != own // attention_chunk
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(-1, len(q), 1)], dim=-1)

    weights = scores.softmax(dim=-1).nan_to_num(0.0)[..., : len(k)].to(v.dtype)
    lse = scores.logsumexp(dim=-1)
    return torch.einsum("hqk,khd->qhd", weights, v), lse.where(
        lse > -math.inf, math.inf
    ) if version == 2 else lse


def descaled(x, descales):
    return x * descales.repeat_interleave(x.shape[1] // len(descales))[:, None].to(x.dtype)


def rotated(x, cos, sin, positions, interleaved):
    """`[tokens, heads, dim]`, by multiplying pairs of channels as complex numbers."""
    half = cos.shape[1]
    pair = torch.arange(half, device=x.device)
    real, imaginary = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + half)
    turns = torch.complex(cos[positions].float(), sin[positions].float())[:, None]
    turned = torch.complex(x[..., real].float(), x[..., imaginary].float()) * turns
    result = x.clone()
    result[..., real], result[..., imaginary] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return result


def assert_matches(out, lse, expected):
    """The bounds of FlashAttention's tests: twice the naive largest error, and 1.5 times its mean."""
    error, naive_error = (out.double() - expected.exact).abs(), (expected.naive - expected.exact).abs()
    assert error.max() <= 2 * naive_error.max() + 1e-5
    assert error.mean() <= 1.5 * naive_error.mean() + 1e-7
    assert lse.dtype == torch.float32
    torch.testing.assert_close(lse.double(), expected.lse, atol=1e-2, rtol=1e-4)
