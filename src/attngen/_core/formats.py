"""The FP8, INT8 and NVFP4 formats, where real = stored * scale.

Quantising multiplies by a float32 reciprocal, as the kernels do, so that both give the same bits.
"""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2  # only for caches
NVFP4_BLOCK = 16  # channels that share a block scale

_FP8_LARGEST = 448.0
_E5M2_LARGEST = 57344.0
_INT8_LARGEST = 127.0
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_E2M1_SIGN = 8


def is_nvfp4(dtype: torch.dtype) -> bool:
    """Whether an element of `dtype` is a byte of two 4-bit channels."""
    return dtype in (torch.uint8, torch.float4_e2m1fn_x2)


def is_quantized(dtype: torch.dtype) -> bool:
    return dtype in (FP8, E5M2, torch.int8) or is_nvfp4(dtype)


def quantize_fp8(real: Tensor, scale: Tensor | None = None) -> Tensor:
    """Rounds to the nearest even e4m3 value, saturating. `scale` broadcasts against `real`."""
    return _unscaled(real, scale).clamp(-_FP8_LARGEST, _FP8_LARGEST).to(FP8)


def quantize_int8(real: Tensor, scale: Tensor | None = None) -> Tensor:
    """Rounds to the nearest even integer in [-127, 127]. NaN becomes 0."""
    return _unscaled(real, scale).nan_to_num(0.0).round().clamp(-_INT8_LARGEST, _INT8_LARGEST).to(torch.int8)


def quantize_nvfp4(real: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Gives uint8 codes [..., dim / 2], even channels in the low nibbles, and FP8 scales [..., dim / 16]."""
    blocks = torch.unflatten(_unscaled(real, scale), -1, (real.shape[-1] // NVFP4_BLOCK, NVFP4_BLOCK))
    block_scales = quantize_fp8(blocks.abs().amax(-1) * (1 / _E2M1_MAGNITUDES[-1]))
    steps = block_scales.float().unsqueeze(-1)
    codes = e2m1_codes(torch.where(steps == 0, 0.0, blocks * steps.reciprocal())).flatten(-2)
    return codes[..., 0::2] | (codes[..., 1::2] << 4), block_scales


def quantize(real: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """What a tensor of `dtype` stores for `real`, and its block scales if it is NVFP4 (given as uint8)."""
    if is_nvfp4(dtype):
        return quantize_nvfp4(real, scale)
    if dtype == FP8:
        return quantize_fp8(real, scale), None
    if dtype == E5M2:
        return _unscaled(real, scale).clamp(-_E5M2_LARGEST, _E5M2_LARGEST).to(E5M2), None
    if dtype == torch.int8:
        return quantize_int8(real, scale), None
    if scale is None:
        return real.to(dtype), None
    wide = torch.promote_types(real.dtype, torch.float32)
    return (real.to(wide) * scale.to(wide).reciprocal()).to(dtype), None


def dequantize(
    stored: Tensor,
    scale: Tensor | None = None,
    block_scales: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The real values of `stored`, in any format, as `dtype`. `scale` broadcasts against them."""
    if is_nvfp4(stored.dtype):
        if block_scales is None:
            raise ValueError("NVFP4 data needs its block_scales")
        steps = block_scales.view(FP8).to(dtype).repeat_interleave(NVFP4_BLOCK, dim=-1)
        real = e2m1_values(_unpacked(stored.view(torch.uint8)), dtype) * steps
    else:
        real = stored.to(dtype)
    return real if scale is None else real * scale.to(dtype)


def _unscaled(real: Tensor, scale: Tensor | None) -> Tensor:
    return real.float() if scale is None else real.float() * scale.float().reciprocal()


def e2m1_codes(values: Tensor) -> Tensor:
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) * _E2M1_SIGN
    for upper in range(1, len(_E2M1_MAGNITUDES)):
        midpoint = (_E2M1_MAGNITUDES[upper - 1] + _E2M1_MAGNITUDES[upper]) / 2
        codes += magnitudes >= midpoint if upper % 2 == 0 else magnitudes > midpoint  # ties go to even codes
    return codes


def e2m1_values(codes: Tensor, dtype: torch.dtype) -> Tensor:
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=dtype).to(codes.device, non_blocking=True)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def _unpacked(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 0xF, pairs >> 4], dim=-1).flatten(-2)
