"""vLLM's entry point, which makes the name ATTNGEN known.

vLLM loads it in every process, whichever back end is chosen. It lies outside the package `attngen` so that
nothing of that is imported until the name is used.
"""

from typing import Any

NAME = "ATTNGEN"
TESTED_WITH = "0.36"
# vLLM's classes, each with the module that has a subclass of the same name.
LINEAR_LAYERS = {
    "QwenGatedDeltaNetAttention": "qwen",
    "OlmoHybridGatedDeltaNetAttention": "qwen",
    "KimiGatedDeltaNetAttention": "kimi",
    "KimiK3DeltaAttention": "kimi_k3",
    "Glm5NextLinearAttention": "glm",
    "MambaMixer2": "mamba",
}
# The packages of vLLM's attention modules that choose their own back end, each with the module of a subclass.
_OWN_ATTENTION = {
    "vllm.models.deepseek_v4.nvidia.": ("DeepseekV4Attention", "deepseek_v4"),
    "vllm.models.deepseek_v41.nvidia.": ("DeepseekV4Attention", "deepseek_v41"),
    "vllm.models.minimax_m3.nvidia.": ("MiniMaxM3SparseAttention", "minimax_m3"),
}
_PACKAGE = "attngen.integrations.vllm"


def register() -> None:
    from vllm.v1.attention.backends.mla.prefill.registry import (
        MLAPrefillBackendEnum,
        register_mla_prefill_backend,
    )
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME in AttentionBackendEnum.__members__:
        return
    register_backend(NAME, f"{_PACKAGE}.Backend")
    register_mla_prefill_backend(NAME, f"{_PACKAGE}.LatentPrefill")
    for names in (AttentionBackendEnum, MLAPrefillBackendEnum):
        # A spawned process unpickles the configuration before it loads any plug-in.
        names[NAME].__reduce_ex__ = lambda _, names=names: (_registered_in, (names,))
    _offer_to_vision_encoders(AttentionBackendEnum[NAME])
    _offer_to_linear_layers()
    _offer_to_own_attention()


def is_chosen(config: Any) -> bool:
    from vllm.platforms import current_platform

    heeds_choice = current_platform.is_cuda() or current_platform.is_out_of_tree()
    return bool(heeds_choice and config and getattr(config.attention_config.backend, "name", None) == NAME)


def _registered_in(names: Any) -> Any:
    register()
    return names[NAME]


def _offer_to_vision_encoders(ours: Any) -> None:
    """They have no registry: the platform picks from a fixed list."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    pick = platform.get_vit_attn_backend.__func__

    def pick_ours_too(cls: Any, head_size: int, dtype: Any, backend: Any = None) -> Any:
        if backend is not ours:
            return pick(cls, head_size, dtype, backend)
        from attngen.integrations.vllm import serve_vision_encoders

        serve_vision_encoders(head_size, dtype)
        return ours

    platform.get_vit_attn_backend = classmethod(pick_ours_too)


def _offer_to_linear_layers() -> None:
    """Their registry takes classes, not names. So each is registered only as its first layer is made."""
    from vllm.model_executor.custom_op import PluggableLayer

    new = PluggableLayer.__new__

    def new_after_registering(cls: Any, *args: Any, **keywords: Any) -> Any:
        if cls.__name__ in LINEAR_LAYERS and cls.__module__.startswith("vllm."):
            from vllm.config import get_current_vllm_config_or_none

            if is_chosen(get_current_vllm_config_or_none()):
                from attngen.integrations.vllm.linear import take_the_place_of

                take_the_place_of(cls)
        return new(cls, *args, **keywords)

    PluggableLayer.__new__ = staticmethod(new_after_registering)


def _offer_to_own_attention() -> None:
    """Those modules have no registry, so the subclass takes over as a layer is made."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    def new(cls: Any, *args: Any, **keywords: Any) -> Any:
        for package, (base, module) in _OWN_ATTENTION.items():
            if cls.__module__.startswith(package) and any(kind.__name__ == base for kind in cls.__mro__):
                from vllm.config import get_current_vllm_config_or_none

                # DeepSeek-V4 is handed its configuration, which for a draft model names its own back end.
                given = keywords.get("vllm_config", next(iter(args), None))
                if is_chosen(
                    given if hasattr(given, "attention_config") else get_current_vllm_config_or_none()
                ):
                    from attngen.integrations.vllm.models import new_layer

                    return new_layer(module, cls, args, keywords)
        return super(AttentionLayerBase, cls).__new__(cls)

    AttentionLayerBase.__new__ = staticmethod(new)
