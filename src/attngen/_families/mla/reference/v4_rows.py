"""The packed caches of DeepSeek-V4 and V4.1. templates/mla/cache/v4_rows.h has their formats."""

from typing import Any, Literal

import torch
from torch import Tensor

from attngen._core.formats import FP8, e2m1_codes, e2m1_values, quantize_fp8
from attngen._families.mla.reference.groups import MANTISSA_BITS, quantize_groups

ScalesAfter = Literal["row", "page"]

WIDTH = 512
MIXED_BYTES, FP8_BYTES, FP4_BYTES = 584, 528, 288

_GROUPS = {MIXED_BYTES: 64, FP8_BYTES: 32, FP4_BYTES: 16}  # channels that share a scale
_MIXED_FP8_CHANNELS = 448
_LARGEST_FP4, _SMALLEST_FP4_SCALE = 6, 2.0**-9


def is_v4(cache: Tensor) -> bool:
    return cache.dtype == torch.uint8 and cache.ndim > 0 and cache.shape[-1] in _GROUPS


def with_layout_unpacked(arguments: dict[str, Any]) -> dict[str, Any]:
    """Changes `scales_after`, as users give it, into what the operations declare."""
    if (scales_after := arguments.pop("scales_after", None)) is not None:
        if scales_after not in ("row", "page"):
            raise ValueError(f'scales_after must be "row" or "page", got {scales_after!r}')
        arguments[f"scales_after_{scales_after}"] = True
    return arguments


def layout_of(call: Any) -> ScalesAfter | None:
    return "row" if call.scales_after_row else "page" if call.scales_after_page else None


def check_layout(name: str, cache: Tensor, scales_after: ScalesAfter | None) -> None:
    size = cache.shape[-1]
    if size == MIXED_BYTES and scales_after == "row":
        raise ValueError(f"{name} has rows of 584 bytes, whose scales are after the page")
    if size != MIXED_BYTES and scales_after is None:
        raise ValueError(
            f"{name} has rows of {size} bytes, which come in two layouts: "
            'scales_after must say "row" or "page"'
        )
    if scales_after == "row":
        return
    if cache.ndim != 4:
        raise ValueError(f"{name} has scales after each page, so it must have an axis of pages")
    if cache.numel() and (cache.stride(3) != 1 or (cache.shape[1] > 1 and cache.stride(1) != size)):
        raise ValueError(f"{name} has scales after each page, so its pages must be contiguous")


def refuse_layout(scales_after: ScalesAfter | None) -> None:
    """For any other cache."""
    if scales_after is not None:
        raise ValueError("scales_after needs a packed cache of 512 channels")


def write(cache: Tensor, place: tuple[Tensor, ...], real: Tensor, scales_after: ScalesAfter | None) -> None:
    """`place` has the pages and the offsets of the rows `real`, `[count, 512]`."""
    size, real = cache.shape[-1], real.bfloat16()
    values, scales = _parts(cache, scales_after)
    if size == FP4_BYTES:
        groups = torch.unflatten(real.float(), -1, (WIDTH // _GROUPS[size], _GROUPS[size]))
        least = (groups.abs().amax(-1, keepdim=True) / groups.new_tensor(_LARGEST_FP4)).clamp(
            _SMALLEST_FP4_SCALE
        )
        scale = quantize_fp8(least)
        codes = e2m1_codes(groups / scale.float()).flatten(-2)
        values[place], scales[place] = codes[:, ::2] | codes[:, 1::2] << 4, scale[..., 0].view(torch.uint8)
        return
    narrow, kept = real.tensor_split([_fp8_channels(size)], -1)
    codes, scale = quantize_groups(narrow, _GROUPS[size])
    exponents = (scale.view(torch.int32) >> MANTISSA_BITS).to(torch.uint8)
    values[place] = torch.cat([part.contiguous().view(torch.uint8) for part in (codes, kept)], -1)
    scales[place] = torch.nn.functional.pad(exponents, (0, size == MIXED_BYTES))


def read(
    cache: Tensor, place: tuple[Tensor, ...], dtype: torch.dtype, scales_after: ScalesAfter | None
) -> Tensor:
    size = cache.shape[-1]
    values, scales = (part[place] for part in _parts(cache, scales_after))
    if size == FP4_BYTES:
        real = e2m1_values(torch.stack([values & 15, values >> 4], -1).flatten(-2), torch.float32)
        return (real * scales.view(FP8).float().repeat_interleave(_GROUPS[size], -1)).to(dtype)
    channels = _fp8_channels(size)
    powers = (scales.int() << MANTISSA_BITS).view(torch.float32).repeat_interleave(_GROUPS[size], -1)
    narrow = values[:, :channels].view(FP8).float() * powers[:, :channels]
    return torch.cat([narrow.to(dtype), values.view(torch.bfloat16)[:, channels // 2 :].to(dtype)], -1)


def _fp8_channels(size: int) -> int:
    return _MIXED_FP8_CHANNELS if size == MIXED_BYTES else WIDTH


def _parts(cache: Tensor, scales_after: ScalesAfter | None) -> tuple[Tensor, Tensor]:
    """Views of the values and of the scales, each indexed like the cache's rows."""
    scale_bytes = WIDTH // _GROUPS[cache.shape[-1]]
    value_bytes = cache.shape[-1] - scale_bytes
    if scales_after == "row":
        return cache[..., 0, :value_bytes], cache[..., 0, value_bytes:]
    pages, size, _, row_bytes = cache.shape
    values, scales = cache.view(pages, size * row_bytes).tensor_split([size * value_bytes], 1)
    return values.view(pages, size, value_bytes), scales.view(pages, size, scale_bytes)
