"""Normalises, rotates, quantises and caches new tokens."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT, require_positive
from attngen._core.declared import checked
from attngen._core.formats import NVFP4_BLOCK, is_nvfp4, quantize
from attngen._core.page_map import as_bytes
from attngen._families.cache.reference.norm import rms_norm
from attngen._families.cache.reference.placement import Placement, place
from attngen._families.cache.reference.rotation import Rotation, with_rope_unpacked
from attngen_families.cache.append_kv import AppendKv


def append_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    *,
    slot_mapping: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kept_tokens: int | None = None,
    ring_size: int | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    q: Tensor | None = None,
    q_out: Tensor | None = None,
    rope: tuple[Tensor, Tensor] | None = None,
    rope_interleaved: bool = False,
    positions: Tensor | None = None,
    mrope_sections: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    norm_eps: float | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_v: bool = False,
) -> Tensor | None:
    """`attngen.append_kv` in plain PyTorch."""
    write(**with_rope_unpacked(dict(locals())))
    return q if q_out is None else q_out


def write(**arguments: Any) -> None:
    call = checked(AppendKv, arguments)
    keys = _Side("k", call.k, call.k_cache, call.k_scale, call.k_block_scales)
    values = _Side("v", call.v, call.v_cache, call.v_scale, call.v_block_scales)
    keys.check()
    values.check()
    rotation = None
    if call.rope_cos is not None:
        rotation = Rotation.of(call, call.k, call.mrope_sections, call.mrope_interleaved)
    if call.kv_lens_out is not None:
        _count_new_tokens(call)
    paging = {"kv_starts": call.kv_starts, "kept_tokens": call.kept_tokens, "ring_size": call.ring_size}
    placement = place(call, call.k_cache, call.q_lens, **paging)
    for side in (keys, values):
        require_positive(f"{side.name}_scale", side.scales_of(placement.sequences[~placement.skipped]))
    if call.kv_lens_out is not None and call.kv_lens is not None:
        call.kv_lens_out.copy_(call.kv_lens)
    if not len(placement.rows):
        return

    tokens = torch.unravel_index(placement.rows, call.k.shape[:-2])
    new_keys = rms_norm(call.k[tokens], call.norm_eps, call.k_norm_weight)
    queries = None if call.q is None else rms_norm(call.q[tokens], call.norm_eps, call.q_norm_weight)
    if rotation is not None:
        positions = rotation.positions_of(placement.rows, placement.numbers, placement.skipped)
        new_keys = rotation.apply(new_keys, positions)
        queries = None if queries is None else rotation.apply(queries, positions)
    if call.q is not None and queries is not None:
        (call.q if call.q_out is None else call.q_out)[tokens] = queries
    keys.store(new_keys, placement)
    values.store(rms_norm(call.v[tokens], call.norm_eps if call.norm_v else None), placement)


def _count_new_tokens(call: AppendKv) -> None:
    """Turns a call with `kv_lens_out` into the usual kind."""
    assert call.kv_lens is not None
    batch, tokens = call.size.batch, call.size.tokens
    if not tokens or not call.size.kv_heads:
        raise ValueError(f"kv_lens_out needs a token and a head in k, got shape {list(call.k.shape)}")
    call.kv_lens = call.kv_lens.clamp(max=LARGEST_INT - tokens) + tokens
    if call.page_table is None:
        if (pages := call.size.pages) < batch:
            raise ValueError(
                f"without a page_table, k_cache must have a page for each of {batch} sequences, got {pages}"
            )
        call.page_table = torch.arange(batch, dtype=torch.int32, device=call.k.device).unsqueeze(1)


class _Side(NamedTuple):
    """The arguments of either the keys or the values."""

    name: str
    new: Tensor
    cache: Tensor
    scale: Tensor | None
    block_scales: Tensor | None

    def check(self) -> None:
        name, new, cache, scale, block_scales = self
        dim, is_fp4 = new.shape[-1], is_nvfp4(cache.dtype)
        if (channels := cache.shape[-1] * (2 if is_fp4 else 1)) != dim:
            raise ValueError(f"{name}_cache must have {name}'s head size, {dim}, got {channels}")
        if cache.shape[1] == 0:
            raise ValueError(f"{name}_cache must have a page size of at least 1, got 0")
        if scale is None and cache.dtype == torch.int8:
            raise ValueError(
                f"an int8 {name}_cache needs {name}_scale, "
                "without which values would be rounded to whole numbers"
            )
        if block_scales is None:
            if is_fp4:
                raise ValueError(f"an FP4 {name}_cache needs {name}_block_scales, got none")
        elif not is_fp4:
            raise ValueError(f"{name}_block_scales needs an FP4 {name}_cache, got {cache.dtype}")
        elif block_scales.shape[-1] * NVFP4_BLOCK != dim:
            raise ValueError(
                f"{name}_block_scales must have one scale for each {NVFP4_BLOCK} of {dim} channels, "
                f"got {block_scales.shape[-1]}"
            )

    def scales_of(self, sequences: Tensor) -> Tensor | None:
        """[sequences, heads, 1]."""
        if (scale := self.scale) is None:
            return None
        if scale.ndim == 2 and len(scale) != 1:
            return scale[sequences, :, None]
        return scale.reshape(1, scale.numel(), 1).expand(len(sequences), self.new.shape[-2], 1)

    def store(self, values: Tensor, placement: Placement) -> None:
        scales = self.scales_of(placement.sequences[placement.written])
        stored, stored_scales = quantize(values[placement.written], self.cache.dtype, scales)
        as_bytes(self.cache)[placement.slots] = as_bytes(stored)
        if self.block_scales is not None and stored_scales is not None:
            as_bytes(self.block_scales)[placement.slots] = as_bytes(stored_scales)
