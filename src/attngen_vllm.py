"""vLLM's entry point, which makes the name ATTNGEN known.

vLLM loads it in every process, whichever back end is chosen. It lies outside the package `attngen` so that
nothing of that is imported until the name is used.
"""

from typing import Any

NAME = "ATTNGEN"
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
