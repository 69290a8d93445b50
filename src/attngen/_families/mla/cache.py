"""Writes new tokens into a latent cache, and reads cached ones back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.old_operation import Operation
from attngen._families.cache.reference.rotation import unpack_rope
from attngen._families.mla.reference import cache as reference
from attngen._families.mla.reference.cache import new_rows


class _AppendArguments(NamedTuple):
    """In the order of templates/binding/mla_cache.cpp."""

    latent: Tensor
    k_pe: Tensor | None
    cache: Tensor
    page_table: Tensor | None
    kv_lens: Tensor | None
    slot_mapping: Tensor | None
    cu_seqlens_q: Tensor | None
    q_lens: Tensor | None
    cache_scale: Tensor | None
    q_pe: Tensor | None  # None if it is rotated in place, and so is q_pe_out
    q_pe_out: Tensor | None
    k_pe_out: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    rope_interleaved: bool
    positions: Tensor | None


class _LoadArguments(NamedTuple):
    """Likewise."""

    cache: Tensor
    page_table: Tensor
    kv_lens: Tensor
    cache_scale: Tensor | None
    start: int
    out: Tensor
    cu_seqlens: Tensor


def append(
    latent: Tensor,
    k_pe: Tensor | None,
    cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    cache_scale: Tensor | None = None,
    q_pe: Tensor | None = None,
    q_pe_out: Tensor | None = None,
    k_pe_out: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    positions: Tensor | None = None,
) -> Tensor | None:
    """Writes new tokens into a latent cache, in its format, and rotates k_pe and q_pe on the way.

    Tokens find their slots and positions as in `append_kv`. One that is not written is still rotated.

    Args:
        latent: float16 or bfloat16 `[batch, tokens, latent_dim]`, or `[tokens, latent_dim]` with
            `cu_seqlens_q` or `slot_mapping`.
        k_pe: `[..., rope_dim]`, or None if the model has none.
        cache: `[pages, page_size, 1, latent_dim + rope_dim]` in latent's dtype or float8_e4m3fn; or, for
            512 + 64, packed as uint8 with a last axis of 656.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. Each sequence's length, the new tokens included.
        slot_mapping: In place of those two, int32 or int64 page * page_size + offset for each token, or -1 to
            skip it.
        cu_seqlens_q: int32 `[batch + 1]` offsets of ragged tokens. Rows outside them are padding.
        q_lens: int32 `[batch]`. How many leading tokens of each sequence are real; the others are padding.
        cache_scale: One float32, for an FP8 cache, which stores the rows divided by it.
        q_pe: Queries to rotate, `[..., heads, rope_dim]`, such as the view `q[..., -rope_dim:]`. They change
            in place, unless there is a `q_pe_out`.
        q_pe_out: Where to write the rotated queries.
        k_pe_out: Where to write the rotated k_pe, for `prefill`. It may be `k_pe`.
        rope: Tables `(cos, sin)`, as in `append_kv`.
        rope_interleaved: Pairs neighbouring channels, as DeepSeek's models do, rather than the two halves.
        positions: An int32 or int64 position for each token, in place of its number.

    Returns:
        The rotated queries, or None without `q_pe`.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    if q_pe_out is None:
        q_pe, q_pe_out = None, q_pe
    elif q_pe is None:
        raise ValueError("q_pe_out needs q_pe")
    cos, sin = (None, None) if rope is None else unpack_rope(rope)
    # fmt: off
    _APPEND.run((
        latent, k_pe, cache, page_table, kv_lens, slot_mapping, cu_seqlens_q, q_lens, cache_scale, q_pe,
        q_pe_out, k_pe_out, cos, sin, rope_interleaved, positions,
    ))
    # fmt: on
    return q_pe_out


def load(
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    count: int,
    start: int = 0,
    dtype: torch.dtype | None = None,
    cache_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Reads and dequantises a range of the batch's cached tokens, with the sequences laid end to end.

    Args:
        cache: As in `append`.
        page_table: int32 `[batch, pages]`.
        kv_lens: int32 `[batch]`. How many leading tokens of each sequence take part.
        count: The number of rows to give. Those past the last sequence's end are 0.
        start: The first token to give.
        dtype: float16 or bfloat16. By default that of `out` or of a 16-bit cache, or else bfloat16.
        cache_scale: As in `append`.
        out: Where to write the rows.

    Returns:
        The rows `[count, width]`, and the sequences' int32 offsets `[batch + 1]` among them.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    out = new_rows(require_tensor("cache", cache), start, count, dtype, out)
    cu_seqlens = require_tensor("kv_lens", kv_lens).new_empty(kv_lens.numel() + 1, dtype=torch.int32)
    _LOAD.run((cache, page_table, kv_lens, cache_scale, start, out, cu_seqlens))
    return out, cu_seqlens


def _append_keywords(arguments: _AppendArguments) -> dict[str, Any]:
    keywords = arguments._asdict()
    cos, sin = keywords.pop("cos"), keywords.pop("sin")
    keywords["rope"] = None if cos is None and sin is None else (cos, sin)
    return keywords | ({"q_pe": arguments.q_pe_out, "q_pe_out": None} if arguments.q_pe is None else {})


def _load_on_cpu(arguments: _LoadArguments) -> None:
    keywords = arguments._asdict()
    cu_seqlens = keywords.pop("cu_seqlens")
    cu_seqlens.copy_(reference.load(**keywords, count=len(arguments.out))[1])


_APPEND = Operation(
    "mla_append",
    _AppendArguments,
    writes=("cache", "q_pe_out", "k_pe_out"),
    writes_caches=True,
    on_cpu=lambda arguments: reference.append(**_append_keywords(arguments)),
)
_LOAD = Operation("mla_load", _LoadArguments, writes=("out", "cu_seqlens"), on_cpu=_load_on_cpu)
