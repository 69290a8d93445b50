"""The RMS norm of heads. The kernel takes the same float32 steps, and so gives the same bits."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_CHUNK = 8  # channels that are summed first


def rms_norm(heads: Tensor, eps: float | None, weight: Tensor | None = None) -> Tensor:
    """Over the last axis, unless `eps` is None. The product with `weight` is taken in its dtype."""
    if eps is None or not heads.numel():
        return heads
    dim, wide = heads.shape[-1], heads.to(torch.promote_types(heads.dtype, torch.float32))
    chunks = torch.unflatten(pad(wide * wide, (0, -dim % _CHUNK)), -1, (-1, _CHUNK))
    mean = _sum_in_order(_sum_in_order(chunks)) * (1 / dim)
    normed = wide * (mean + eps).double().rsqrt().to(wide.dtype)[..., None]
    if weight is not None:
        normed = (normed.to(weight.dtype) if weight.dtype == heads.dtype else normed) * weight
    return normed.to(heads.dtype)


def _sum_in_order(terms: Tensor) -> Tensor:
    first, *others = terms.unbind(-1)
    return sum(others, first)
