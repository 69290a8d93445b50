"""attngen as an attention implementation of Hugging Face Transformers."""

__all__ = ["register"]

_NAME = "attngen"


def register() -> None:
    """Makes `attn_implementation="attngen"` available to every model. Calling it again does no harm."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.generation.continuous_batching import ContinuousBatchingManager as Manager

    from attngen.integrations import _batching, _layer, _masks, _packing

    AttentionInterface.register(_NAME, _layer.attend)
    AttentionMaskInterface.register(_NAME, _masks.make)
    PreTrainedModel.__call__ = _packing.call_model  # type: ignore[method-assign]
    switch = _batching.keeping_attngen(Manager.switch_to_cb_friendly_attn)
    Manager.switch_to_cb_friendly_attn = switch  # type: ignore[method-assign]
