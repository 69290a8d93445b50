"""The rows of a latent cache: a latent and then its k_pe, in 16 bits, in FP8, or packed into bytes."""

import torch
from torch import Tensor

from attngen._core.checks import expect, require_positive
from attngen._core.formats import FP8, dequantize, quantize_fp8
from attngen._core.page_map import as_bytes
from attngen._families.mla.reference import v4_rows
from attngen._families.mla.reference.groups import quantize_groups
from attngen._families.mla.reference.v4_rows import ScalesAfter

PACKED = torch.uint8
PACKED_LATENT, PACKED_ROPE, PACKED_BYTES = 512, 64, 656

_PACKED_WIDTHS = (PACKED_LATENT, PACKED_ROPE), (512, 0), (448, 64)
_GROUP = 128  # channels of a packed latent that share a scale
_SCALES_END = PACKED_LATENT + 4 * PACKED_LATENT // _GROUP


def width_of(cache: Tensor) -> int:
    if v4_rows.is_v4(cache):
        return v4_rows.WIDTH
    return PACKED_LATENT + PACKED_ROPE if cache.dtype == PACKED else cache.shape[-1]


def packed_sizes(width: int) -> tuple[int, ...]:
    is_v4 = width == v4_rows.WIDTH
    return (v4_rows.MIXED_BYTES, v4_rows.FP8_BYTES, v4_rows.FP4_BYTES) if is_v4 else (PACKED_BYTES,)


def check_cache(
    name: str,
    cache: Tensor,
    dtype: torch.dtype,
    width: int,
    scales_after: ScalesAfter | None = None,
    *,
    flat: bool = False,
) -> None:
    """`dtype` and `width` are those of the rows' real values. A `flat` cache may lack the page axis."""
    sizes = packed_sizes(width) if isinstance(cache, Tensor) and cache.dtype == PACKED else (width,)
    shapes: list[tuple[int | str, ...]] = [("pages", "page_size", 1, size) for size in sizes]
    expect(name, cache, (dtype, FP8, PACKED), *shapes, *(("slots", 1, size) for size in sizes if flat))
    if cache.ndim == 4 and cache.shape[1] == 0:
        raise ValueError(f"{name} has a page size of 0, but needs at least one token a page")
    if v4_rows.is_v4(cache):
        v4_rows.check_layout(name, cache, scales_after)
    else:
        v4_rows.refuse_layout(scales_after)


def check_format(cache: Tensor, cache_scale: Tensor | None, latent_dim: int, rope_dim: int) -> None:
    if cache.dtype == PACKED and (latent_dim, rope_dim) not in _PACKED_WIDTHS:
        raise ValueError(
            "cache is packed, and so needs widths of 512 + 64, 512 + 0 or 448 + 64, "
            f"got {latent_dim} + {rope_dim}"
        )
    expect("cache_scale", cache_scale, (torch.float32,), (), (1,), (1, 1))
    if cache_scale is not None and cache.dtype != FP8:
        raise ValueError(f"cache_scale needs a cache of {FP8}, got {cache.dtype}")


def encode_rows(real: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
    """What a cache of `dtype` stores for the rows [..., width]."""
    if dtype != PACKED:
        return quantize_fp8(real, _scalar(scale)) if dtype == FP8 else real.to(dtype)
    parts = *quantize_groups(real[..., :PACKED_LATENT], _GROUP), real[..., PACKED_LATENT:].bfloat16()
    return torch.cat([part.contiguous().view(PACKED) for part in parts], -1)


def decode_rows(stored: Tensor, scale: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The real values of a cache's rows."""
    wide = torch.promote_types(dtype, torch.float32)
    if stored.dtype != PACKED:
        return dequantize(stored, _scalar(scale), None, wide).to(dtype)
    codes, scales, k_pe = (
        part.contiguous() for part in stored.tensor_split([PACKED_LATENT, _SCALES_END], -1)
    )
    latent = codes.view(FP8).to(wide) * scales.view(torch.float32).repeat_interleave(_GROUP, -1)
    return torch.cat([latent.to(dtype), k_pe.view(torch.bfloat16).to(dtype)], -1)


def slot_count(cache: Tensor) -> int:
    return cache.shape[:-2].numel()


def read_slots(
    cache: Tensor,
    slots: Tensor,
    scale: Tensor | None,
    dtype: torch.dtype,
    scales_after: ScalesAfter | None = None,
) -> Tensor:
    """The real rows [len(slots), width]. A slot is page * page_size + offset."""
    if len(slots):
        require_positive("cache_scale", scale)
    place = (slots,) if cache.ndim == 3 else (slots // cache.shape[1], slots % cache.shape[1])
    if v4_rows.is_v4(cache):
        return v4_rows.read(cache, place, dtype, scales_after)
    return decode_rows(as_bytes(cache)[place][:, 0].view(cache.dtype), scale, dtype)


def write_rows(
    cache: Tensor,
    place: tuple[Tensor, ...],
    real: Tensor,
    scale: Tensor | None = None,
    scales_after: ScalesAfter | None = None,
) -> None:
    """`place` has the pages and the offsets of the rows `real`, `[count, width]`."""
    if v4_rows.is_v4(cache):
        v4_rows.write(cache, place, real, scales_after)
    else:
        as_bytes(cache)[place] = as_bytes(encode_rows(real[:, None], cache.dtype, scale))


def _scalar(scale: Tensor | None) -> Tensor | None:
    return None if scale is None else scale.reshape(())
