"""Quantises the indexer's queries and keys, and keeps the keys in pages."""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.old_operation import Operation
from attngen._families.indexer.reference import cache as reference
from attngen._families.indexer.reference import formats
from attngen._families.indexer.reference.formats import Format, Pair


# Each in the order of templates/binding/indexer.cpp.
class _QuantizeArguments(NamedTuple):
    x: Tensor
    values: Tensor
    scales: Tensor


class _AppendArguments(NamedTuple):
    k: Tensor
    cache: Tensor
    page_table: Tensor | None
    kv_lens: Tensor | None
    slot_mapping: Tensor | None
    cu_seqlens_q: Tensor | None


class _GatherArguments(NamedTuple):
    cache: Tensor
    page_table: Tensor
    cu_seqlens_k: Tensor
    values: Tensor
    scales: Tensor


def quantize(x: Tensor, *, format: Format = "fp8") -> Pair:
    """Quantises each row of channels, of queries or keys, with a scale of its own.

    Args:
        x: float16, bfloat16 or float32 `[..., dim]`, with one to three leading axes. `dim` is 32, 64, 96
            or 128.
        format: "fp8" or "fp4".

    Returns:
        For FP8, float8_e4m3fn values `[..., dim]` and float32 scales `[...]`. For FP4, uint8 `[..., dim / 2]`
        and int32 `[...]`, which holds an exponent byte for each 32 channels.

    Raises:
        ValueError: An argument is wrong.
        NoKernelError: The library has no kernel for the call.
    """
    *rows, dim = require_tensor("x", x).shape or (0,)
    values, scales = formats.new_pair(x, tuple(rows), dim, format)
    _QUANTIZE.run((x, values, scales))
    return values, scales


def new_cache(
    pages: int, page_size: int, dim: int, *, format: Format = "fp8", device: torch.device | str | None = None
) -> Tensor:
    """Allocates a cache of zeros, in DeepGEMM's layout: a page holds all its keys, and then all their scales.

    Args:
        pages: How many.
        page_size: A multiple of 16.
        dim: 32, 64, 96 or 128.
        format: "fp8" or "fp4".
        device: Where to put it.

    Returns:
        uint8 `[pages, page_size, 1, bytes of a key + 4]`.
    """
    if pages < 0:
        raise ValueError(f"pages must be at least 0, got {pages}")
    formats.expect_page_size("the cache", page_size)
    formats.expect_dim("the cache", dim)
    slot_bytes = dim // formats.channels_per_byte(format) + formats.SCALE_BYTES
    return torch.zeros((pages, page_size, 1, slot_bytes), dtype=torch.uint8, device=device)


def append(
    k: Tensor,
    cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
) -> None:
    """Quantises new keys as `quantize` does, into the slots that `attngen.append_kv` would give them.

    Args:
        k: float16, bfloat16 or float32 `[batch, tokens, dim]`, or `[tokens, dim]` with `cu_seqlens_q` or
            `slot_mapping`.
        cache: From `new_cache`. Its shape tells the format.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        slot_mapping: In place of those two, int32 or int64 page * page_size + offset for each token, or -1 to
            skip it.
        cu_seqlens_q: int32 `[batch + 1]` offsets of ragged tokens. Rows outside them are padding.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    _APPEND.run((k, cache, page_table, kv_lens, slot_mapping, cu_seqlens_q))


def gather(
    cache: Tensor, page_table: Tensor, cu_seqlens_k: Tensor, tokens: int, *, format: Format = "fp8"
) -> Pair:
    """Packs each sequence's cached keys, so that `logits` can score them for a long run of queries.

    Args:
        cache: From `new_cache`.
        page_table: int32 `[batch, pages]`.
        cu_seqlens_k: int32 `[batch + 1]`. Where each sequence's first keys go, and so how many are wanted.
        tokens: The number of rows. Those outside the offsets become zero.
        format: The cache's.

    Returns:
        `(values, scales)` of `[tokens, dim]`, as `quantize` gives them.

    Raises:
        ValueError: An argument is wrong.
        NoKernelError: The library has no kernel for the call.
    """
    values, scales = reference.new_gathered(cache, tokens, format)
    _GATHER.run((cache, page_table, cu_seqlens_k, values, scales))
    return values, scales


def _copy(found: Pair, values: Tensor, scales: Tensor) -> None:
    values.copy_(found[0])
    scales.copy_(found[1])


def _quantize_on_cpu(arguments: _QuantizeArguments) -> None:
    x, values, scales = arguments
    _copy(reference.quantize(x, format=formats.format_of(values)), values, scales)


def _gather_on_cpu(arguments: _GatherArguments) -> None:
    cache, page_table, offsets, values, scales = arguments
    found = reference.gather(cache, page_table, offsets, len(values), format=formats.format_of(values))
    _copy(found, values, scales)


_QUANTIZE = Operation(
    "indexer_quantize", _QuantizeArguments, writes=("values", "scales"), on_cpu=_quantize_on_cpu
)
_APPEND = Operation(
    "indexer_append",
    _AppendArguments,
    writes=("cache",),
    writes_caches=True,
    on_cpu=lambda arguments: reference.append(**arguments._asdict()),
)
_GATHER = Operation("indexer_gather", _GatherArguments, writes=("values", "scales"), on_cpu=_gather_on_cpu)
