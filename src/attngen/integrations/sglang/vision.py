"""Attention in vision encoders: `--mm-attention-backend attngen`."""

import logging
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.vision import resolve_seqlens
from torch import Tensor, nn

import attngen
from attngen.integrations._serving.bad_values import log_bad_values
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank, require_kernels

require_parameters(resolve_seqlens, "cu_seqlens bsz seq_len device")


class VisionAttention(nn.Module):
    def __init__(self, head_dim: int, num_heads: int, num_kv_heads: int, **hints: object) -> None:
        """SGLang builds a model with its dtype and device as torch's defaults."""
        super().__init__()
        if envs.SGLANG_VIT_ENABLE_CUDA_GRAPH.get():
            raise ValueError("The attention back end attngen does not serve SGLANG_VIT_ENABLE_CUDA_GRAPH.")
        log_bad_values(logging.getLogger(__name__))
        for tokens in (1, 1024):
            q, k = (
                blank(1, tokens, n, head_dim, dtype=torch.get_default_dtype())
                for n in (num_heads, num_kv_heads)
            )
            require_kernels("the vision encoder", torch.get_default_device(), attngen.attention, q, k, k)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        bsz: int,
        seq_len: int,
        cu_seqlens: object = None,
        attention_mask: Tensor | None = None,
        forward_metadata: Any = None,
        softmax_scale: float | None = None,
        window_size: tuple[int, int] = (-1, -1),
        s_aux: Tensor | None = None,
        **hints: object,
    ) -> Tensor:
        """`q`, `k` and `v` are `[bsz * seq_len, heads, dim]`: packed images, or a padded row for each."""
        left, right = (side if side >= 0 else None for side in window_size)
        options: dict[str, Any] = {"scale": softmax_scale, "window": (left, right)}
        options["sinks"] = None if s_aux is None else s_aux.float()
        if forward_metadata is not None:
            cu_seqlens = forward_metadata.cu_seqlens

        if attention_mask is not None:  # as in SGLang's own back end, it takes the place of the offsets
            mask = attention_mask.to(q.device)[(None,) * (4 - attention_mask.ndim)]
            options |= {"mask": attngen.Mask.from_bool(mask)} if mask.dtype == torch.bool else {"bias": mask}
        elif cu_seqlens is not None:
            offsets = resolve_seqlens(cu_seqlens, bsz, seq_len, device=q.device).to(q.device, torch.int32)
            if bsz == 1 or len(offsets) != bsz + 1:
                return _output(
                    attngen.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options)
                )
            options["q_lens"] = options["kv_lens"] = offsets.diff()
        q, k, v = (torch.unflatten(x, 0, (bsz, seq_len)) for x in (q, k, v))
        return _output(attngen.attention(q, k, v, **options)).flatten(0, 1)


def _output(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
    assert isinstance(result, Tensor)
    return result
