"""`attngen.compress_kv` in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import expect, expect_within
from attngen._core.declared import checked
from attngen._core.page_map import PageMap, Slots
from attngen._core.ragged_rows import ragged_rows, unrolled
from attngen._families.cache.reference.rotation import with_rope_unpacked
from attngen._families.indexer.reference import formats
from attngen._families.mla.reference import v4_rows
from attngen._families.mla.reference.rows import PACKED, check_cache
from attngen._families.mla.reference.v4_rows import ScalesAfter, layout_of, with_layout_unpacked
from attngen_families.pooling.compress_kv import CompressKv


def compress_kv(
    values: Tensor,
    gates: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    ratio: int,
    overlap: bool = False,
    gate_bias: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    state: Tensor | None = None,
    state_page_table: Tensor | None = None,
    rewind: int = 0,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    rope_start: int = 0,
    scales_after: ScalesAfter | None = None,
    power_of_two: bool = False,
    out: Tensor | None = None,
) -> None:
    """`attngen.compress_kv` in plain PyTorch."""
    compress(**as_declared(dict(locals())))


def as_declared(arguments: dict[str, Any]) -> dict[str, Any]:
    return with_layout_unpacked(with_rope_unpacked(arguments))


def compress(**arguments: Any) -> None:
    call = checked(CompressKv, arguments)
    _check_shapes(call)
    ratio, overlap, device = call.ratio, int(call.overlap), call.values.device
    firsts, begins, ends = _new_tokens(call)
    new = _joined(call, firsts, begins, ends)

    sequences, groups = _between(begins.clamp(min=0) // ratio, ends // ratio)
    page_map, rows_so_far = PageMap.of(call.cache, call.page_table), ends // ratio * (begins < ends)
    page_map.expect_room(rows_so_far, "kv_lens")
    if call.rope_cos is not None:
        last_positions = (rows_so_far - 1).clamp(min=0) * ratio
        expect_within("the positions given by kv_lens", last_positions, 0, len(call.rope_cos))
    slots = page_map.slots(sequences, groups, "kv_lens")

    positions = (groups[:, None] - overlap) * ratio + torch.arange(ratio << overlap, device=device)
    token_rows = (firsts - begins)[sequences, None] + positions
    entries = new[token_rows.clamp(min=0)]
    if ratio << overlap > 1:
        assert call.state is not None
        is_old = (positions >= 0) & (positions < begins[sequences, None])
        old = _state_slots(call, sequences[:, None].expand_as(positions)[is_old], positions[is_old])
        entries[is_old] = call.state[:, :, 0][old].to(new.dtype)
        earliest = ((ends - (call.rewind or 0)).clamp(min=0) // ratio - overlap) * ratio
        keepers, kept = _between(earliest.maximum(begins).clamp(min=0), ends)
        call.state[:, :, 0][_state_slots(call, keepers, kept)] = new[(firsts - begins)[keepers] + kept].to(
            call.state.dtype
        )

    rows = _normalized(call, _pooled(call, entries, positions >= 0))
    if call.out is not None and len(rows):
        call.out[torch.unravel_index(token_rows[:, -1], call.out.shape[:-1])] = rows.to(call.out.dtype)
    write_rows(call, slots, _rotated(call, rows, groups * ratio))


def write_rows(call: CompressKv, slots: Slots, rows: Tensor) -> None:
    cache, dim = call.cache, rows.shape[-1]
    if cache.dtype != PACKED:
        cache[:, :, 0][slots] = rows.to(cache.dtype)
    elif dim == v4_rows.WIDTH:
        v4_rows.write(cache, slots, rows, layout_of(call))
    else:
        formats.write_slots(cache, slots, rows.bfloat16(), call.power_of_two)


def _check_shapes(call: CompressKv) -> None:
    width, cache, overlap = call.size.width, call.cache, int(call.overlap)
    dim, floats = width >> overlap, (torch.float32, torch.float64)
    if not width or dim << overlap != width:
        raise ValueError(f"values must have a width that is positive, and even with overlap, got {width}")
    expect("gate_bias", call.gate_bias, floats, (call.ratio, width))
    expect("out", call.out, (call.values.dtype,), (*call.values.shape[:-1], dim))
    expect("norm_weight", call.norm_weight, floats, (dim,))
    if call.ratio << overlap > 1:
        if call.state is None or call.state_page_table is None:
            raise ValueError("a row that pools several tokens needs state and state_page_table")
        expect("state", call.state, floats, ("pages", "page_size", 1, width << (call.gates is not None)))
        needed = (call.ratio << overlap) - 1 + (call.rewind or 0)
        if (found := PageMap.of(call.state, call.state_page_table).capacity) < needed:
            raise ValueError(
                f"state_page_table must span {needed} slots for this ratio, overlap and rewind, got {found}"
            )
    is_index = cache.dtype == PACKED and dim != v4_rows.WIDTH
    if is_index:
        formats.expect_dim("cache", dim, formats.format_in(cache, dim))
        formats.expect_cache(cache, dim // formats.channels_per_byte(formats.format_in(cache, dim)))
        v4_rows.refuse_layout(layout_of(call))
    else:
        check_cache("cache", cache, cache.dtype, dim, layout_of(call))
    if call.power_of_two and not is_index:
        raise ValueError("power_of_two needs a cache of the indexer")
    if (cos := call.rope_cos) is not None and (
        not cos.numel() or (call.rope_start or 0) + 2 * cos.shape[1] > dim
    ):
        raise ValueError(
            f"rope must have a position, and frequencies that fit the row's {dim} channels from rope_start, "
            f"{call.rope_start or 0}, on; got shape {list(cos.shape)}"
        )


def _new_tokens(call: CompressKv) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's first row, that row's position, and its length. Positions below 0 are padding."""
    ends, tokens = call.kv_lens.long().clamp(min=0), call.size.tokens
    if call.cu_seqlens_q is None:
        return torch.arange(len(ends), device=ends.device) * tokens, ends - tokens, ends
    firsts, counts = ragged_rows("cu_seqlens_q", call.cu_seqlens_q, tokens)
    return firsts, ends - counts, ends


def _between(begins: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """The numbers of each sequence's range, laid end to end, and before them their sequences."""
    return unrolled((ends - begins).clamp(min=0), begins)


def _joined(call: CompressKv, firsts: Tensor, begins: Tensor, ends: Tensor) -> Tensor:
    """The new tokens as the state holds them."""
    parts = [part.detach().flatten(0, -2) for part in (call.values, call.gates) if part is not None]
    new = torch.cat(parts, -1).to(torch.promote_types(call.values.dtype, torch.float32))
    if call.gate_bias is not None:
        sequences, positions = _between(begins.clamp(min=0), ends)
        new[(firsts - begins)[sequences] + positions, call.size.width :] += call.gate_bias[
            positions % call.ratio
        ]
    return new


def _state_slots(call: CompressKv, sequences: Tensor, positions: Tensor) -> Slots:
    assert call.state is not None and call.state_page_table is not None
    (pages, size), table = call.state.shape[:2], call.state_page_table
    slots = positions % (table.shape[1] * size)
    found = table[sequences, slots // size].long()
    expect_within("the pages in use in state_page_table", found, 0, pages)
    return found, slots % size


def _pooled(call: CompressKv, entries: Tensor, exists: Tensor) -> Tensor:
    values, gates = entries.chunk(2, -1) if call.gates is not None else (entries, torch.zeros_like(entries))
    if call.overlap:
        ratio, dim = call.ratio, call.size.width // 2
        values, gates = (torch.cat([x[:, :ratio, :dim], x[:, ratio:, dim:]], 1) for x in (values, gates))
    weights = gates.where(exists[..., None], -torch.inf).softmax(1)
    return (weights * values.where(exists[..., None], 0)).sum(1)


def _normalized(call: CompressKv, rows: Tensor) -> Tensor:
    if call.norm_eps:
        rows = rows * (rows.square().mean(-1, keepdim=True) + call.norm_eps).rsqrt()
    return rows if call.norm_weight is None else rows * call.norm_weight


def _rotated(call: CompressKv, rows: Tensor, positions: Tensor) -> Tensor:
    if call.rope_cos is None or call.rope_sin is None:
        return rows
    cos, sin, rows = call.rope_cos[positions], call.rope_sin[positions], rows.clone()
    turning = rows.narrow(1, call.rope_start or 0, 2 * cos.shape[1])
    x, y = (turning[:, ::2], turning[:, 1::2]) if call.rope_interleaved else turning.tensor_split(2, 1)
    x[:], y[:] = x * cos - y * sin, y * cos + x * sin
    return rows
