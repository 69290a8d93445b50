"""DeepSeek-V4's packed cache. A row has 448 e4m3 and 64 bfloat16, and its exponents at its page's end."""

import torch
from torch import Tensor

from attngen._core.formats import FP8, quantize_fp8

WIDTH, BYTES = 512, 584

_FP8_CHANNELS, _GROUP = 448, 64  # the channels of a group share an exponent
_VALUE_BYTES = _FP8_CHANNELS + 2 * (WIDTH - _FP8_CHANNELS)
_SMALLEST_RANGE = 1e-4
_MANTISSA_BITS = 23


def is_v4(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8 and cache.shape[-1:] == (BYTES,)


def check_pages(name: str, cache: Tensor) -> None:
    """Any other view would part the rows from their exponents."""
    if cache.ndim != 4:
        raise ValueError(f"{name} has rows of 584 bytes, so it must have an axis of pages")
    if cache.numel() and (cache.stride(3) != 1 or (cache.shape[1] > 1 and cache.stride(1) != BYTES)):
        raise ValueError(f"{name} has rows of 584 bytes, so its pages must be contiguous")


def write(cache: Tensor, place: tuple[Tensor, ...], real: Tensor) -> None:
    """`place` has the pages and the offsets of the rows `real`, `[count, 512]`."""
    narrow, kept = real.bfloat16().tensor_split([_FP8_CHANNELS], -1)
    groups = torch.unflatten(narrow.float(), -1, (_FP8_CHANNELS // _GROUP, _GROUP))
    largest = groups.abs().nan_to_num(0, torch.inf).amax(-1).clamp(min=_SMALLEST_RANGE)
    least_scales = (largest * (1 / torch.finfo(FP8).max)).view(torch.int32)
    exponents = (least_scales + (1 << _MANTISSA_BITS) - 1) >> _MANTISSA_BITS
    codes = quantize_fp8(groups, _scales_of(exponents)[..., None]).flatten(-2)
    values, trailers = _parts(cache)
    values[place] = torch.cat([part.contiguous().view(torch.uint8) for part in (codes, kept)], -1)
    trailers[place] = torch.nn.functional.pad(exponents.to(torch.uint8), (0, 1))


def read(cache: Tensor, place: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    values, trailers = (part[place] for part in _parts(cache))
    codes, kept = (part.contiguous() for part in values.tensor_split([_FP8_CHANNELS], -1))
    narrow = codes.view(FP8).float() * _scales_of(trailers[:, :-1]).repeat_interleave(_GROUP, -1)
    return torch.cat([narrow.to(dtype), kept.view(torch.bfloat16).to(dtype)], -1)


def _parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the values and of the exponents, each by page and offset."""
    pages, size = cache.shape[:2]
    values, trailers = cache.view(pages, size * BYTES).tensor_split([size * _VALUE_BYTES], 1)
    return values.view(pages, size, _VALUE_BYTES), trailers.view(pages, size, BYTES - _VALUE_BYTES)


def _scales_of(exponents: Tensor) -> Tensor:
    return (exponents.int() << _MANTISSA_BITS).view(torch.float32)
