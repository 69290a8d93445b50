"""Quantises the indexer's queries and keys, and keeps the keys in pages."""

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.operation import Operator
from attngen._families.indexer.reference import cache as reference
from attngen._families.indexer.reference import formats
from attngen._families.indexer.reference.formats import Format, Pair
from attngen_families.indexer.index_cache import IndexerAppend, IndexerGather, IndexerQuantize

_QUANTIZE = Operator(IndexerQuantize, on_cpu=reference.quantize_into)
_APPEND = Operator(IndexerAppend, on_cpu=reference.append)
_GATHER = Operator(IndexerGather, on_cpu=reference.gather_into)
_PAIR = ("values", "scales")


def quantize(
    x: Tensor, *, format: Format = "fp8", power_of_two: bool = False, out: Pair | None = None
) -> Pair:
    """Quantises each row of channels, of queries or keys, with a scale of its own.

    Args:
        x: float16, bfloat16 or float32 `[..., dim]`, with one to three leading axes. `dim` is 32, 64, 96
            or 128, or for FP8 256.
        format: "fp8" or "fp4".
        power_of_two: Rounds each FP8 scale up to a power of two, as vLLM does.
        out: Where to write the result.

    Returns:
        For FP8, float8_e4m3fn values `[..., dim]` and float32 scales `[...]`. For FP4, uint8 `[..., dim / 2]`
        and int32 `[...]`, which holds an exponent byte for each 32 channels.

    Raises:
        ValueError: An argument is wrong.
        NoKernelError: The library has no kernel for the call.
    """
    values, scales = reference.quantized_for(x, format, out)
    given: Arguments = {"x": x, "values": values, "scales": scales}
    if power_of_two is not False:
        given["power_of_two"] = power_of_two
    _QUANTIZE.run(given, new=_PAIR if out is None else ())
    return values, scales


def new_cache(
    pages: int, page_size: int, dim: int, *, format: Format = "fp8", device: torch.device | str | None = None
) -> Tensor:
    """Allocates a cache of zeros, in DeepGEMM's layout: a page holds all its keys, and then all their scales.

    Args:
        pages: How many.
        page_size: A multiple of 16.
        dim: 32, 64, 96 or 128, or for FP8 256.
        format: "fp8" or "fp4".
        device: Where to put it.

    Returns:
        uint8 `[pages, page_size, 1, bytes of a key + 4]`.
    """
    if pages < 0:
        raise ValueError(f"pages must be at least 0, got {pages}")
    formats.expect_page_size("the cache", page_size)
    formats.expect_dim("the cache", dim, format)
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
    power_of_two: bool = False,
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
        power_of_two: As in `quantize`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    given: Arguments = {"k": k, "cache": cache}
    if page_table is not None or kv_lens is not None:
        given["page_table"], given["kv_lens"] = page_table, kv_lens
    if slot_mapping is not None:
        given["slot_mapping"] = slot_mapping
    if cu_seqlens_q is not None:
        given["cu_seqlens_q"] = cu_seqlens_q
    if power_of_two is not False:
        given["power_of_two"] = power_of_two
    _APPEND.run(given)


def gather(
    cache: Tensor,
    page_table: Tensor,
    cu_seqlens_k: Tensor,
    tokens: int,
    *,
    format: Format = "fp8",
    out: Pair | None = None,
) -> Pair:
    """Packs each sequence's cached keys, so that `logits` can score them for a long run of queries.

    Args:
        cache: From `new_cache`.
        page_table: int32 `[batch, pages]`.
        cu_seqlens_k: int32 `[batch + 1]`. Where each sequence's first keys go, and so how many are wanted.
        tokens: The number of rows. Those outside the offsets become zero.
        format: The cache's.
        out: Where to write the result.

    Returns:
        `(values, scales)` of `[tokens, dim]`, as `quantize` gives them.

    Raises:
        ValueError: An argument is wrong.
        NoKernelError: The library has no kernel for the call.
    """
    values, scales = reference.gathered_for(cache, tokens, format, out)
    given = {"cache": cache, "page_table": page_table, "cu_seqlens_k": cu_seqlens_k}
    given["values"], given["scales"] = values, scales
    _GATHER.run(given, new=_PAIR if out is None else ())
    return values, scales
