"""Makes the custom masks, the biases and the sinks for each token of a case."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._families.attention.cases.case import DTYPES, Case
from attngen._families.attention.cases.placement import Placement
from attngen._families.attention.mask import BY_BITS, HIDDEN, VISIBLE, WORD_BITS, Mask

_REGION = 128  # tokens and keys that are all hidden, all visible or mixed, so that whole tiles are too
_BIAS_SPREAD = 2.0
_ALIGNED_COLUMNS = 8


class Patterns:
    def __init__(self, case: Case, queries: Placement, device: torch.device) -> None:
        self._case, self._queries, self._device = case, queries, device
        self._random = torch.Generator(device).manual_seed(case.seed + 2)

    def options(self) -> dict[str, Any]:
        case, options = self._case, dict[str, Any]()
        if case.mask:
            options["mask"] = self._mask()
        if case.bias and case.bias_extent is not None:
            tables = self._by_query(case.heads, case.bias_extent).to(self._bias_dtype)
            options["query_distance_bias"] = _inset(tables, math.nan)
        elif case.bias:
            options["bias"] = self._bias()
        if case.token_sinks:
            options["sinks"] = _inset(2 * self._by_query(case.heads), math.nan)
        if case.distance_reach is not None:
            options["distance_bias"] = _inset(
                self._offsets(case.heads, 2 * case.distance_reach + 1), math.nan
            )
        return options

    def _mask(self) -> Mask:
        case = self._case
        if case.mask == "bool":
            return Mask.from_bool(self._blocks(self._shape(case.mask_axes, 1.1), (1, 1)) != HIDDEN)
        shape = self._shape(case.mask_axes + "q", 1.1)
        blocks = _inset(self._blocks(shape, case.mask_block), VISIBLE)
        if case.mask == "blocks":
            return Mask(blocks, case.mask_block)
        *leading, keys = self._shape(case.bits_axes, 1.3)
        words = self._integers(-(2**31), 2**31, (*leading, -(-keys // WORD_BITS)), torch.int32)
        return Mask(blocks, case.mask_block, _inset(words, -1))

    def _blocks(self, shape: tuple[int, ...], size: tuple[int, int]) -> Tensor:
        """Heads share their regions, as a tile may hold several. One row of blocks is hidden."""
        batch, heads, *lengths = shape
        rows, columns = (
            torch.arange(0, length, step, device=self._device) // _REGION
            for length, step in zip(lengths, size, strict=True)
        )
        regions = self._integers(0, 4, (batch, 1, *(n // _REGION + 1 for n in lengths)), torch.uint8)
        regions[..., 0, 0] = BY_BITS
        regions[..., 2::5] = HIDDEN
        regions = regions[:, :, rows[:, None], columns]
        mixed = self._integers(0, 3, (batch, heads, len(rows), len(columns)), torch.uint8)
        blocks = torch.where(regions < BY_BITS, regions, mixed)
        if len(rows) > 2:
            blocks[:, :, len(rows) // 2] = HIDDEN
        return blocks

    def _bias(self) -> Tensor:
        """Some rows are all -inf, and some until their first keys, which kernels come to last."""
        case = self._case
        bias = self._offsets(*self._shape(case.bias_axes, 1.2))
        bias[:, :, 2::7] = -math.inf
        bias[:, 1::3, ::2, 5:] = -math.inf
        if "b" in case.bias_axes:
            for sequence, (_, keys) in enumerate(case.lengths):
                bias[sequence :: len(case.lengths), ..., keys:] = case.filler
        bias, columns = bias.to(self._bias_dtype), bias.shape[-1]
        if case.aligned_bias:
            return pad(bias, (0, -columns % _ALIGNED_COLUMNS), value=math.nan)[..., :columns]
        return _inset(bias, math.nan)

    @property
    def _bias_dtype(self) -> torch.dtype:
        case = self._case
        return torch.float32 if case.bias == "fp32" or case.is_8_bit else DTYPES[case.dtype]

    def _by_query(self, *shape: int) -> Tensor:
        """Rows of q that hold no query get the filler."""
        values = torch.full((*self._queries.shape, *shape), self._case.filler, device=self._device)
        values[self._queries.used] = self._offsets(len(self._queries.used[0]), *shape)
        return values

    def _offsets(self, *shape: int) -> Tensor:
        values = _BIAS_SPREAD * torch.randn(shape, generator=self._random, device=self._device)
        return values.masked_fill_(values < -1.5 * _BIAS_SPREAD, -math.inf)

    def _shape(self, axes: str, far_share: float) -> tuple[int, ...]:
        case = self._case
        share = far_share if case.far_edges else 1
        tokens, keys = (max(1, int(share * length)) for length in (case.longest_query, case.longest_keys))
        sizes = {"b": case.batch, "h": case.heads, "q": tokens}
        return *(size if axis in axes else 1 for axis, size in sizes.items()), keys

    def _integers(self, low: int, end: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.randint(low, end, shape, dtype=dtype, generator=self._random, device=self._device)


def _inset(matrices: Tensor, surround: float) -> Tensor:
    """An unaligned view, in which a read past an edge finds `surround`."""
    return pad(matrices, (1, 2, 0, 1), value=surround)[..., :-1, 1:-2]
