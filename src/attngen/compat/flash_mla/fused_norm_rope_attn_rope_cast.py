"""FlashMLA's `fused_norm_rope_attn_rope_cast`, which DeepSeek-V4.1 uses on SM 100, in several launches.

Its queries have runs of 16 channels interleaved across all heads. Its output is FP8, with runs of 32 channels
interleaved across each group of heads, and a power of two for each run.
"""

from typing import Any

import torch
from torch import Tensor

from attngen import linear
from attngen._core.checks import require_tensor
from attngen._core.formats import FP8
from attngen._families.cache.rotate import rotate
from attngen.compat.flash_mla import _calls as calls

_QUERY_RUN, _OUTPUT_RUN, _ROPE_DIM, _WIDTH = 16, 32, 64, 512
_SCALES_IN_WORD, _SCALE_ROW_ALIGNMENT = 4, 4
_LEAST_MAGNITUDE = 1e-4  # keeps a run of zeros from a scale of 0
# FlashMLA's kernels take no other values either.
_FIXED = {
    "is_rope_neox_style": False,
    "rope_dim": _ROPE_DIM,
    "num_per_channels": _OUTPUT_RUN,
    "use_tma_aligned_col_major_sf": True,
    "round_sf": True,
    "use_packed_ue8m0": True,
}


def prefill(
    *,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    use_legacy: bool | None = None,
    **ends: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`flash_mla_sparse_fwd`. Returns the output, its scales, the largest scores and the LSE."""
    around = _Ends(**ends)
    out, *figures = calls.flash_mla_sparse_fwd(
        around.q, kv, indices, sm_scale, _WIDTH, attn_sink, topk_length
    )
    return *around.finish(out), figures[0], figures[1]


def decode(
    *,
    k_cache: Tensor,
    indices_in_kvcache: Tensor,
    sm_scale: float,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    use_legacy: bool | None = None,
    **ends: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sparse `flash_mla_with_kvcache`, by token. Returns the output, its scales and the LSE."""
    around = _Ends(**ends)
    out, lse = calls.flash_mla_with_kvcache(
        around.q[:, None],
        k_cache,
        None,
        None,
        _WIDTH,
        calls.FlashMLASchedMeta(),
        softmax_scale=sm_scale,
        is_fp8_kvcache=True,
        indices=_by_token(require_tensor("indices_in_kvcache", indices_in_kvcache)),
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=_by_token(extra_indices_in_kvcache),
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        use_legacy=use_legacy,
    )
    return *around.finish(out[:, 0]), lse[..., 0]


def _by_token(indices: Tensor | None) -> Tensor | None:
    return indices[:, None] if isinstance(indices, Tensor) and indices.ndim == 2 else indices


class _Ends:
    """What comes before and after attention. `q` is a plain copy of the queries, ready for it."""

    def __init__(
        self,
        *,
        q: Tensor,
        token_positions: Tensor,
        cos_sin_cache: Tensor,
        n_wv_group: int,
        enable_q_norm: bool = False,
        rms_norm_eps: float = 0.0,
        **fixed: Any,
    ) -> None:
        for name, value in fixed.items():
            if name not in _FIXED:
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            if value != _FIXED[name]:
                raise ValueError(f"{name} must be {_FIXED[name]}, got {value!r}")
        if require_tensor("q", q).ndim != 3 or q.shape[2] != _WIDTH:
            raise ValueError(f"q must have shape [tokens, heads, {_WIDTH}], got {list(q.shape)}")
        tokens, heads, _ = q.shape
        if n_wv_group < 1 or heads % n_wv_group:
            raise ValueError(f"n_wv_group must divide q's {heads} heads, got {n_wv_group}")
        if require_tensor("cos_sin_cache", cos_sin_cache).shape[1:] != (_ROPE_DIM,):
            shape = list(cos_sin_cache.shape)
            raise ValueError(f"cos_sin_cache must have shape [positions, {_ROPE_DIM}], got {shape}")
        runs = q.reshape(tokens, _WIDTH // _QUERY_RUN, heads, _QUERY_RUN).transpose(1, 2)
        self.q = runs.clone(memory_format=torch.contiguous_format).view(q.shape)
        self._groups, self._positions, self._tables = n_wv_group, token_positions, cos_sin_cache.chunk(2, -1)
        if enable_q_norm:
            linear.gated_norm(self.q, eps=rms_norm_eps, out=self.q)
        self._turn(self.q[..., -_ROPE_DIM:])

    def finish(self, out: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates the output back, and quantises it. The scales' words run along the tokens."""
        tokens, heads, _ = out.shape
        seconds = out[..., 1 - _ROPE_DIM :: 2].neg_()  # a rotation between two reflections turns back
        self._turn(out[..., -_ROPE_DIM:])
        seconds.neg_()
        runs = out.view(tokens, self._groups, heads // self._groups, _WIDTH // _OUTPUT_RUN, _OUTPUT_RUN)
        runs = runs.transpose(2, 3).flatten(2, 3).float()
        largest = runs.abs().amax(-1).clamp(min=_LEAST_MAGNITUDE)
        exponents = (largest / torch.finfo(FP8).max).log2().ceil()
        words = runs.shape[2] // _SCALES_IN_WORD
        rows = -(-tokens // _SCALE_ROW_ALIGNMENT) * _SCALE_ROW_ALIGNMENT
        scales = out.new_empty(self._groups, words, rows, dtype=torch.int32).permute(2, 0, 1)[:tokens]
        scales.copy_((exponents + 127).to(torch.uint8).contiguous().view(torch.int32))
        return (runs * (-exponents).exp2()[..., None]).to(FP8).flatten(2), scales

    def _turn(self, x: Tensor) -> None:
        cos, sin = self._tables
        rotate(x, (cos, sin), self._positions, rope_interleaved=True, out=x)
