"""Has the write to the cache rotate the heads of Llama, and normalise those of Qwen3 and Gemma 4 too."""

import functools
from types import MethodType
from typing import Any, NamedTuple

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

from attngen.integrations._serving.fusion import Preparation, has_known_forward, is_release, split_projection
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import engine_device, is_wanted
from attngen_vllm import TESTED_WITH

SETTING = "attngen_fusion"
_KNOWN = {
    f"vllm.model_executor.models.{name}Attention.forward"
    for name in ("qwen3.Qwen3", "qwen3_moe.Qwen3Moe", "gemma4.Gemma4")
}
_LLAMA = "transformers.models.llama.modeling_llama.LlamaAttention"
_OPERATION = "attngen_prepare_and_append"


@functools.cache
def note_callers() -> None:
    """vLLM does not tell a back end which module calls its layer, but torch does."""

    def note(module: nn.Module, name: str, member: nn.Module | None) -> None:
        impl: Any = getattr(member, "impl", None)
        if name == "attn" and hasattr(impl, "caller"):
            impl.caller = module

    nn.modules.module.register_module_module_registration_hook(note)


class TokenRotation(NamedTuple):
    """RoPE as Transformers hands it to a layer: cosines and sines for each token, twice over."""

    rows: Tensor  # 0, 1, 2 and so on

    def options(self, q: Tensor, cos: Tensor, sin: Tensor) -> dict[str, Any]:
        half = cos.shape[1] // 2
        return {"q": q, "rope": (cos[:, :half], sin[:, :half]), "positions": self.rows[: len(q)]}

    def blank_angles(self, q: Tensor) -> list[Tensor]:
        return [blank(len(q), q.shape[-1], dtype=q.dtype)] * 2


def preparation_of(caller: Any, config: Any) -> Preparation | TokenRotation | None:
    """None unless the caller's `forward` does just what `take_over` gives it."""
    if caller is None or not is_wanted(config, SETTING):
        return None
    if caller.attn.kv_sharing_target_layer_name is not None or config.cache_config.kv_sharing_fast_prefill:
        return None
    if has_known_forward(caller, _KNOWN, "vllm", TESTED_WITH):
        return Preparation.of(caller, RotaryEmbedding, RMSNorm)
    if _is_llama_of_transformers(caller):
        return TokenRotation(_rows(config.scheduler_config.max_num_batched_tokens, engine_device()))
    return None


def take_over(caller: Any, preparation: Preparation | TokenRotation, config: Any) -> None:
    if isinstance(preparation, TokenRotation):
        caller.forward = MethodType(_transformers_forward, caller)  # over the one that vLLM has bound
    else:
        caller.__class__ = _fused(caller.__class__)
    outside_graphs = config.compilation_config.splitting_ops or []
    if "vllm::unified_kv_cache_update" in outside_graphs and f"vllm::{_OPERATION}" not in outside_graphs:
        outside_graphs.append(f"vllm::{_OPERATION}")


def _is_llama_of_transformers(caller: Any) -> bool:
    """vLLM runs Llama on Transformers' modules, whose three projections it joins where it can."""
    is_llama = f"{type(caller).__module__}.{type(caller).__name__}" == _LLAMA
    return is_llama and hasattr(caller, "qkv_proj") and is_release("vllm", TESTED_WITH)


@functools.cache
def _rows(count: int, device: torch.device) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=device)


@functools.cache
def _fused(kind: type) -> type:
    return type(kind.__name__, (kind,), {"forward": _forward})


def _forward(module: Any, positions: Tensor, hidden_states: Tensor, **unused: object) -> Tensor:
    q, k, v = split_projection(module, hidden_states)
    output: Tensor = module.o_proj(_attend(module.attn, q, k, v, [positions]))[0]
    return output


def _transformers_forward(
    module: Any, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **unused: object
) -> tuple[Tensor, None]:
    """Its tensors have a batch of one."""
    layer = module.attn
    heads = module.qkv_proj(hidden_states)[0].unflatten(-1, (-1, layer.head_size))
    q, k, v = heads.split_with_sizes([layer.num_heads, layer.num_kv_heads, layer.num_kv_heads], 1)
    return module.o_proj(_attend(layer, q, k, v, [table[0] for table in position_embeddings])[None]), None


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, angles: list[Tensor]) -> Any:
    """`angles` are what the layer's preparation takes, with a row for each token."""
    prepared = q.new_empty(q.shape)
    if layer.use_direct_call:
        _prepare_and_append(q, k, v, angles, prepared, layer.layer_name)
    else:
        name = _encode_layer_name(layer.layer_name)
        torch.ops.vllm.attngen_prepare_and_append(q, k, v, angles, prepared, name)
    return layer(prepared, None, None)


def _prepare_and_append(
    q: Tensor, k: Tensor, v: Tensor, angles: list[Tensor], prepared: Tensor, layer_name: LayerNameType
) -> None:
    _, layer, kv_cache, slots = get_attention_context(_resolve_layer_name(layer_name))
    if slots is None or not kv_cache.numel():  # the run that measures memory
        prepared.zero_()
    else:
        layer.impl.prepare_and_append(layer, q, k, v, angles, prepared, kv_cache, slots)


direct_register_custom_op(op_name=_OPERATION, op_func=_prepare_and_append, mutates_args=["prepared"])
