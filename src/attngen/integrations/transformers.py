"""attngen as an attention implementation of Hugging Face Transformers."""

__all__ = ["register"]

_NAME = "attngen"


def register() -> None:
    """Makes `attn_implementation="attngen"` available to every model. Calling it again does no harm.

    A hybrid model that chooses it runs its linear layers on attngen too, except where they need gradients.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.generation.continuous_batching import ContinuousBatchingManager as Manager

    from attngen.integrations import _batching, _layer, _masks
    from attngen.integrations._hybrid import models

    AttentionInterface.register(_NAME, _layer.attend)
    AttentionMaskInterface.register(_NAME, _masks.make)
    PreTrainedModel.__call__ = models.call_model  # type: ignore[method-assign]
    choose = models.installing_early(PreTrainedModel.get_correct_attn_implementation)
    PreTrainedModel.get_correct_attn_implementation = choose  # type: ignore[method-assign]
    switch = _batching.keeping_attngen(Manager.switch_to_cb_friendly_attn)
    Manager.switch_to_cb_friendly_attn = switch  # type: ignore[method-assign]
