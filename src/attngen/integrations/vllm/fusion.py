"""Has the write to the cache normalise and rotate the heads of Qwen3 and Gemma 4."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.utils.torch_utils import (
    LayerNameType,
    _encode_layer_name,
    _resolve_layer_name,
    direct_register_custom_op,
)

from attngen.integrations._serving.fusion import Preparation, has_known_forward, split_projection
from attngen.integrations.vllm.common import is_wanted
from attngen_vllm import TESTED_WITH

SETTING = "attngen_fusion"
_KNOWN = {
    f"vllm.model_executor.models.{name}Attention.forward"
    for name in ("qwen3.Qwen3", "qwen3_moe.Qwen3Moe", "gemma4.Gemma4")
}
_OPERATION = "attngen_prepare_and_append"


@functools.cache
def note_callers() -> None:
    """vLLM does not tell a back end which module calls its layer, but torch does."""

    def note(module: nn.Module, name: str, member: nn.Module | None) -> None:
        impl: Any = getattr(member, "impl", None)
        if name == "attn" and hasattr(impl, "caller"):
            impl.caller = module

    nn.modules.module.register_module_module_registration_hook(note)


def preparation_of(caller: Any, config: Any) -> Preparation | None:
    """None unless the caller's `forward` does just what `take_over` gives it."""
    if (
        caller is None
        or not is_wanted(config, SETTING)
        or not has_known_forward(caller, _KNOWN, "vllm", TESTED_WITH)
    ):
        return None
    if caller.attn.kv_sharing_target_layer_name is not None or config.cache_config.kv_sharing_fast_prefill:
        return None
    return Preparation.of(caller, RotaryEmbedding, RMSNorm)


def take_over(caller: Any, config: Any) -> None:
    caller.__class__ = _fused(caller.__class__)
    outside_graphs = config.compilation_config.splitting_ops or []
    if "vllm::unified_kv_cache_update" in outside_graphs and f"vllm::{_OPERATION}" not in outside_graphs:
        outside_graphs.append(f"vllm::{_OPERATION}")


@functools.cache
def _fused(kind: type) -> type:
    return type(kind.__name__, (kind,), {"forward": _forward})


def _forward(module: Any, positions: Tensor, hidden_states: Tensor, **unused: object) -> Tensor:
    q, k, v = split_projection(module, hidden_states)
    layer, prepared = module.attn, q.new_empty(q.shape)
    if layer.use_direct_call:
        _prepare_and_append(q, k, v, positions, prepared, layer.layer_name)
    else:
        torch.ops.vllm.attngen_prepare_and_append(
            q, k, v, positions, prepared, _encode_layer_name(layer.layer_name)
        )
    output: Tensor = module.o_proj(layer(prepared, None, None))[0]
    return output


def _prepare_and_append(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, prepared: Tensor, layer_name: LayerNameType
) -> None:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if slots is None or not kv_cache.numel():  # the run that measures memory
        prepared.zero_()
    else:
        layer.impl.prepare_and_append(layer, q, k, v, positions, prepared, kv_cache, slots)


direct_register_custom_op(op_name=_OPERATION, op_func=_prepare_and_append, mutates_args=["prepared"])
