"""Rows whose float32 LSE is too large to tell the sum of their weights, on any device."""

import torch

import attngen

HIDING = [-1e4, -1e9, "least"]


def _plain(q, k, v, bias):
    """In float32, where such a bias swallows the scores as it does in any 16-bit model."""
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT * q.shape[-1] ** -0.5 + bias.float()).softmax(-1) @ v).transpose(1, 2)


def _assert_same_gradients(found, expected, leaves):
    upstream = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(x, leaves, upstream.to(x.dtype)) for x in (found, expected))
    for x, y in zip(ours, theirs, strict=True):
        assert (x.float() - y).norm() <= torch.finfo(found.dtype).eps * y.float().norm()


def check_left_padding(device, value, dtype, bias_dtype, dim, tokens, **options):
    """A causal mask as Transformers writes it, under which the rows of padding see no key."""
    q, k, v = (
        torch.randn(2, tokens, 2, dim, dtype=dtype, device=device, requires_grad=True) for _ in range(3)
    )
    hidden = torch.ones(2, 1, tokens, tokens, dtype=torch.bool, device=device).triu(1)
    hidden[1, ..., : tokens // 2] = True
    least = torch.finfo(bias_dtype).min
    bias = (hidden * (least if value == "least" else max(value, least))).to(bias_dtype).requires_grad_()
    found = attngen.attention(q, k, v, bias=bias, **options)
    _assert_same_gradients(found, _plain(q, k, v, bias), (q, k, v, bias))


def check_tied_keys(device, score, dim, tokens, **options):
    """A few keys share all the weight, at a score that every format computes exactly."""
    q, k = torch.zeros(2, 1, tokens, 2, dim, dtype=torch.bfloat16, device=device)
    q[..., 0], k[:, ::19, :, 0] = 3 * score**0.5, score**0.5
    v = torch.randn_like(k, requires_grad=True)
    found = attngen.attention(q, k, v, **options)
    _assert_same_gradients(found, _plain(q, k, v, q.new_zeros(1)), (v,))
