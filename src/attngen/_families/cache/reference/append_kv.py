"""Rotates, quantises and caches new tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._core.formats import quantize
from attngen._core.page_map import as_bytes
from attngen._families.cache.reference.append_problem import AppendProblem, Placement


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
) -> Tensor | None:
    """`attngen.append_kv` in plain PyTorch."""
    problem = AppendProblem(**locals())
    problem.check()
    placement = problem.place()
    tokens = torch.unravel_index(placement.rows, k.shape[:-2]) if len(placement.rows) else None
    rotated_q = q if q_out is None else q_out
    if tokens is None:
        return rotated_q

    keys = k[tokens]
    if problem.rotation is not None and placement.positions is not None:
        keys = problem.rotation.apply(keys, placement.positions)
        if q is not None and rotated_q is not None:
            rotated_q[tokens] = problem.rotation.apply(q[tokens], placement.positions)
    _store(keys, k_cache, k_scale, k_block_scales, placement)
    _store(v[tokens], v_cache, v_scale, v_block_scales, placement)
    return rotated_q


def _store(
    values: Tensor, cache: Tensor, scale: Tensor | None, block_scales: Tensor | None, placement: Placement
) -> None:
    if scale is not None:
        by_sequence = scale.ndim == 2 and len(scale) > 1
        scale = (scale[placement.sequences[placement.written]] if by_sequence else scale)[..., None]
    stored, stored_scales = quantize(values[placement.written], cache.dtype, scale)
    as_bytes(cache)[placement.slots] = as_bytes(stored)
    if block_scales is not None and stored_scales is not None:
        as_bytes(block_scales)[placement.slots] = as_bytes(stored_scales)
