"""Vision and audio encoders, whose layer picks among vLLM's own back ends by name."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import MMEncoderAttention

import attngen
from attngen.integrations._serving.bad_values import log_bad_values
from attngen.integrations.vllm.common import logger
from attngen.integrations.vllm.support import Call
from attngen_vllm import NAME


@functools.cache
def serve_vision_encoders(head_size: int, dtype: torch.dtype) -> None:
    Call(dtype, head_size, paged=False).require("the multimodal encoder")
    log_bad_values(logger)
    MMEncoderAttention.forward = _forward


def _forward(layer: Any, *args: Any, **keywords: Any) -> Any:
    if layer.attn_backend.name == NAME:
        return _attend(layer, *args, **keywords)
    return super(MMEncoderAttention, layer).forward(*args, **keywords)


def _attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,  # hints for other back ends
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    """Takes `[batch, tokens, heads, dim]`, or that with the last two axes joined."""
    q, k, v = (x.unflatten(-1, (-1, layer.head_size)) if x.ndim == 3 else x for x in (query, key, value))
    if cu_seqlens is not None:  # the images lie end to end
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    out = attngen.attention(q, k, v, scale=layer.scale, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens)
    assert isinstance(out, Tensor)
    return out.view(query.shape)
