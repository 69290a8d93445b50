"""The indexer's FP8 and FP4 rows, and the pages that hold them."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from attngen._core.checks import expect
from attngen._core.formats import FP8, e2m1_values, is_nvfp4

Format = Literal["fp8", "fp4"]
Pair = tuple[Tensor, Tensor]  # values, and a scale for each row

DIMS, WIDE_DIM = (32, 64, 96, 128), 256
SCALE_BYTES = 4
PAGE_UNIT = 16  # divides every page size

_GROUP = 32  # channels that share an FP4 scale
_LEAST_MAXIMUM = 1e-4
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def channels_per_byte(format: Format) -> int:
    if format not in ("fp8", "fp4"):
        raise ValueError(f'format must be "fp8" or "fp4", got {format!r}')
    return 2 if format == "fp4" else 1


def format_of(values: Tensor) -> Format:
    return "fp8" if values.dtype == FP8 else "fp4"


def new_pair(like: Tensor, rows: tuple[int, ...], dim: int, format: Format) -> Pair:
    values, scales = (torch.uint8, torch.int32) if format == "fp4" else (FP8, torch.float32)
    width = dim // channels_per_byte(format)
    return like.new_empty(*rows, width, dtype=values), like.new_empty(size=rows, dtype=scales)


def unpack_pair(name: str, pair: Tensor | tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
    if isinstance(pair, Tensor):
        return pair, None
    if not isinstance(pair, (tuple, list)) or len(pair) != 2 or not isinstance(pair[0], Tensor):
        raise TypeError(f"{name} must be a pair of tensors, (values, scales), got {type(pair).__name__}")
    return pair[0], pair[1]


def expect_dim(name: str, dim: int, format: Format | None) -> None:
    if dim not in DIMS and (dim, format) != (WIDE_DIM, "fp8"):
        raise ValueError(f"{name} must have a head size of 32, 64, 96 or 128, or in FP8 256, got {dim}")


def expect_pair(name: str, values: Tensor, scales: Tensor | None, *axes: str) -> int:
    """Gives the head size."""
    is_fp4 = is_nvfp4(values.dtype) or values.dtype == torch.int8
    expect(name, values, (values.dtype,) if is_fp4 else (FP8, torch.uint8, torch.int8), (*axes, "dim"))
    dim = values.shape[-1] * (2 if is_fp4 else 1)
    expect_dim(name, dim, format_of(values))
    if is_fp4 and scales is None:
        raise ValueError(f"an FP4 {name} needs {name}_scales, got none")
    expect(f"{name}_scales", scales, (torch.int32 if is_fp4 else torch.float32,), values.shape[:-1])
    return dim


def expect_page_size(name: str, page_size: int) -> None:
    if page_size <= 0 or page_size % PAGE_UNIT:
        raise ValueError(f"{name} must have a page size that is a multiple of {PAGE_UNIT}, got {page_size}")


def expect_cache(cache: Tensor, row_bytes: int) -> None:
    slot_bytes = row_bytes + SCALE_BYTES
    expect("cache", cache, (torch.uint8,), ("pages", "page_size", 1, slot_bytes))
    expect_page_size("cache", cache.shape[1])
    if len(cache) and (cache.stride(1), cache.stride(3)) != (slot_bytes, 1):
        raise ValueError(f"cache must have contiguous pages, got strides {cache.stride()}")


def page_views(cache: Tensor) -> Pair:
    """The bytes of the values and of the scales, each [pages, page_size, bytes]."""
    pages, page_size, _, slot_bytes = cache.shape
    row_bytes, flat = slot_bytes - SCALE_BYTES, cache.view(pages, page_size * slot_bytes)
    values, scales = flat[:, : page_size * row_bytes], flat[:, page_size * row_bytes :]
    return values.view(pages, page_size, row_bytes), scales.view(pages, page_size, SCALE_BYTES)


def read_slots(cache: Tensor, slots: tuple[Tensor, Tensor], format: Format) -> Pair:
    values, scales = (view[slots] for view in page_views(cache))
    if format == "fp4":
        return values, scales.flatten().view(torch.int32)
    return values.view(FP8), scales.flatten().view(torch.float32)


def format_in(cache: Tensor, dim: int) -> Format:
    return "fp4" if cache.shape[-1] == dim // 2 + SCALE_BYTES else "fp8"


def write_slots(cache: Tensor, slots: tuple[Tensor, ...], keys: Tensor, power_of_two: bool) -> None:
    values, scales = encode(keys, format_in(cache, keys.shape[-1]), power_of_two)
    cached_values, cached_scales = page_views(cache)
    cached_values[slots] = values.view(torch.uint8)
    cached_scales[slots] = scales.view(torch.uint8).view(-1, SCALE_BYTES)


def encode(x: Tensor, format: Format, power_of_two: bool = False) -> Pair:
    x = x.float()
    if format == "fp8":
        scales = _least_scale(x, 448)
        if power_of_two:
            scales = (_exponents_for(scales) << 23).int().view(torch.float32).where(scales.isfinite(), scales)
        return (x / scales).clamp(-448, 448).to(FP8), scales.squeeze(-1)
    groups = torch.unflatten(x, -1, (x.shape[-1] // _GROUP, _GROUP))
    exponents = _exponents_for(_least_scale(groups, 6))
    scaled = (groups * ((254 - exponents) << 23).int().view(torch.float32)).flatten(-2)
    # As DeepGEMM rounds: ties go towards zero, and zero has no sign.
    codes = (scaled < -_E2M1_MIDPOINTS[0]).to(torch.uint8) * 8
    for midpoint in _E2M1_MIDPOINTS:
        codes += scaled.abs() > midpoint
    scale_bytes = F.pad(exponents.squeeze(-1).to(torch.uint8), (0, SCALE_BYTES - groups.shape[-2]))
    words = scale_bytes.flatten().view(torch.int32).view(x.shape[:-1])
    return codes[..., 0::2] | codes[..., 1::2] << 4, words


def decode(values: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    if values.dtype == FP8:
        return values.to(dtype) if scales is None else values.to(dtype) * scales.to(dtype).unsqueeze(-1)
    assert scales is not None
    pairs = values.view(torch.uint8)
    codes = torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(-2)
    shifts = torch.arange(codes.shape[-1], device=values.device) // _GROUP * 8
    exponents = scales.unsqueeze(-1) >> shifts & 0xFF
    return e2m1_values(codes, dtype) * (exponents << 23).int().view(torch.float32).to(dtype)


def _exponents_for(least_scales: Tensor) -> Tensor:
    """Of the least powers of two that are no smaller."""
    return ((least_scales.abs().view(torch.int32).long() + 0x7FFFFF) >> 23).clamp(max=254)


def _least_scale(x: Tensor, largest_code: int) -> Tensor:
    largest = x.abs().amax(-1, keepdim=True).clamp(min=_LEAST_MAXIMUM)
    return largest / torch.full_like(largest, largest_code)  # CUDA would multiply by a number's reciprocal
