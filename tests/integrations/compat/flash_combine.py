"""Checks `flash_attn_combine` on views, with splits and a whole row that saw no key."""

import math

import torch

from attngen.compat.flash_attn_interface import flash_attn_combine

SHAPES = [(1, 64, torch.float32), (3, 59, torch.float16), (17, 512, torch.bfloat16), (133, 96, torch.float32)]


def check_combine(splits, dim, dtype, device):
    torch.manual_seed(0)
    outs = torch.randn(2 * splits, 2, 4, 7, dim, device=device).transpose(2, 3)[:splits]
    lses = torch.randn(splits, 2, 8, 7, device=device).transpose(2, 3)[..., :4]
    lses[(splits + 1) // 2 :, 0] = lses[:, 1, 3] = -math.inf
    exact = torch.einsum("sbth,sbthd->bthd", lses.double().softmax(0).nan_to_num(0.0), outs.double())

    out, lse = flash_attn_combine(outs, lses, out_dtype=dtype)
    assert out.dtype == dtype and lse.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(lse, lses.logsumexp(0), atol=1e-5, rtol=1e-5)
    assert (out - exact).abs().max() <= max(2 * (exact.to(dtype) - exact).abs().max(), 1e-5)

    given = torch.empty_like(out)
    assert flash_attn_combine(outs, lses, given)[0] is given and torch.equal(given, out)
