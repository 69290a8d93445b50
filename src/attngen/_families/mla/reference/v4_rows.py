"""DeepSeek-V4's packed cache. A row has 448 e4m3 and 64 bfloat16, and its exponents at its page's end."""

import torch
from torch import Tensor

from attngen._core.formats import FP8
from attngen._families.mla.reference.groups import MANTISSA_BITS, quantize_groups

WIDTH, BYTES = 512, 584

_FP8_CHANNELS, _GROUP = 448, 64  # the channels of a group share an exponent
_VALUE_BYTES = _FP8_CHANNELS + 2 * (WIDTH - _FP8_CHANNELS)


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
    codes, scales = quantize_groups(narrow, _GROUP)
    exponents = scales.view(torch.int32) >> MANTISSA_BITS
    values, trailers = _parts(cache)
    values[place] = torch.cat([part.contiguous().view(torch.uint8) for part in (codes, kept)], -1)
    trailers[place] = torch.nn.functional.pad(exponents.to(torch.uint8), (0, 1))


def read(cache: Tensor, place: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor:
    values, trailers = (part[place] for part in _parts(cache))
    codes, kept = (part.contiguous() for part in values.tensor_split([_FP8_CHANNELS], -1))
    scales = (trailers[:, :-1].int() << MANTISSA_BITS).view(torch.float32)
    narrow = codes.view(FP8).float() * scales.repeat_interleave(_GROUP, -1)
    return torch.cat([narrow.to(dtype), kept.view(torch.bfloat16).to(dtype)], -1)


def _parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of the values and of the exponents, each by page and offset."""
    pages, size = cache.shape[:2]
    values, trailers = cache.view(pages, size * BYTES).tensor_split([size * _VALUE_BYTES], 1)
    return values.view(pages, size, _VALUE_BYTES), trailers.view(pages, size, BYTES - _VALUE_BYTES)
