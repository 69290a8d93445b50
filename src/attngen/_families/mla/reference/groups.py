"""FP8 with a scale for each group of channels, as both packed caches have it."""

import torch
from torch import Tensor

from attngen._core.formats import FP8, quantize_fp8

MANTISSA_BITS = 23

_MANTISSA = (1 << MANTISSA_BITS) - 1
_SMALLEST_RANGE = 1e-4  # keeps a group of zeros from a scale of 0


def quantize_groups(real: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """The codes, and float32 scales. Those are powers of two, so dequantising is exact in 16 bits too."""
    groups = torch.unflatten(real.float(), -1, (real.shape[-1] // group, group))
    largest = groups.abs().nan_to_num(0, torch.inf).amax(-1, keepdim=True).clamp(min=_SMALLEST_RANGE)
    least_scales = (largest * (1 / torch.finfo(FP8).max)).view(torch.int32)
    scales = ((least_scales + _MANTISSA) & ~_MANTISSA).view(torch.float32)
    return quantize_fp8(groups, scales).flatten(-2), scales[..., 0]
