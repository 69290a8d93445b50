"""The indexer's quantize, append and gather in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.declared import checked
from attngen._core.page_map import PageMap, as_bytes
from attngen._core.ragged_rows import ragged_rows, unrolled
from attngen._families.cache.reference.placement import place
from attngen._families.indexer.reference import formats
from attngen._families.indexer.reference.checks import expect_size
from attngen._families.indexer.reference.formats import Format, Pair
from attngen_families.indexer.index_cache import IndexerAppend, IndexerGather, IndexerQuantize


def quantize(
    x: Tensor, *, format: Format = "fp8", power_of_two: bool = False, out: Pair | None = None
) -> Pair:
    values, scales = quantized_for(x, format, out)
    quantize_into(x, values, scales, power_of_two)
    return values, scales


def quantized_for(x: Tensor, format: Format, out: Pair | None) -> Pair:
    *rows, dim = require_tensor("x", x).shape or (0,)
    return _pair_for(x, tuple(rows), dim, format, out)


def _pair_for(like: Tensor, rows: tuple[int, ...], dim: int, format: Format, out: Pair | None) -> Pair:
    if out is None:
        return formats.new_pair(like, rows, dim, format)
    values, scales = formats.unpack_pair("out", out)
    if scales is None or values.shape[:-1] != rows or formats.format_of(values) != format:
        raise ValueError(
            f"out must be the {format} values and the scales of {' x '.join(map(str, rows))} tokens"
        )
    return values, scales


def quantize_into(x: Tensor, values: Tensor, scales: Tensor, power_of_two: bool = False) -> None:
    formats.expect_dim("x", checked(IndexerQuantize, locals()).size.dim, formats.format_of(values))
    for result, found in zip(
        (values, scales), formats.encode(x, formats.format_of(values), power_of_two), strict=True
    ):
        result.copy_(found)


def dequantize(pair: Tensor | tuple[Tensor, Tensor | None], *, dtype: torch.dtype = torch.float32) -> Tensor:
    """The real values of what `quantize` or `gather` returned."""
    values, scales = formats.unpack_pair("pair", pair)
    formats.expect_pair("pair", values, scales, *["..."] * (values.ndim - 1))
    return formats.decode(values, scales, dtype)


def append(
    k: Tensor,
    cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    power_of_two: bool = False,
) -> None:
    call = checked(IndexerAppend, locals())
    dim = call.size.dim
    formats.expect_dim("k", dim, formats.format_in(cache, dim))
    formats.expect_cache(cache, dim // formats.channels_per_byte(formats.format_in(cache, dim)))
    placement = place(call, cache)
    keys = k.detach().flatten(0, -2)[placement.rows[placement.written]]
    formats.write_slots(cache, placement.slots, keys, power_of_two)


def gather(
    cache: Tensor,
    page_table: Tensor,
    cu_seqlens_k: Tensor,
    tokens: int,
    *,
    format: Format = "fp8",
    out: Pair | None = None,
) -> Pair:
    values, scales = gathered_for(cache, tokens, format, out)
    gather_into(cache=cache, page_table=page_table, cu_seqlens_k=cu_seqlens_k, values=values, scales=scales)
    return values, scales


def gather_into(**arguments: Any) -> None:
    call = checked(IndexerGather, arguments)
    cache, format = call.cache, formats.format_of(call.values)
    formats.expect_dim("cache", call.size.bytes * formats.channels_per_byte(format), format)
    formats.expect_cache(cache, call.size.bytes)
    firsts, counts = ragged_rows("cu_seqlens_k", call.cu_seqlens_k, call.size.tokens)
    sequences, numbers = unrolled(counts)
    slots = PageMap.of(cache, call.page_table).slots(sequences, numbers, "cu_seqlens_k")
    for packed, found in zip(
        (call.values, call.scales), formats.read_slots(cache, slots, format), strict=True
    ):
        as_bytes(packed).zero_()[firsts[sequences] + numbers] = as_bytes(found)


def gathered_for(cache: Tensor, tokens: int, format: Format, out: Pair | None) -> Pair:
    if require_tensor("cache", cache).ndim != 4 or cache.shape[3] <= formats.SCALE_BYTES:
        raise ValueError(f"cache must have shape [pages, page_size, 1, bytes + 4], got {list(cache.shape)}")
    expect_size("tokens", tokens)
    dim = (cache.shape[3] - formats.SCALE_BYTES) * formats.channels_per_byte(format)
    return _pair_for(cache, (tokens,), dim, format, out)
