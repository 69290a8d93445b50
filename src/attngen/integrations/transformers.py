"""attngen as an attention implementation of Hugging Face Transformers."""

__all__ = ["register"]

_NAME = "attngen"


def register() -> None:
    """Makes `attn_implementation="attngen"` available to every model. Calling it again does no harm."""
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

    from attngen.integrations import _layer, _masks, _packing

    AttentionInterface.register(_NAME, _layer.attend)
    AttentionMaskInterface.register(_NAME, _masks.make)
    PreTrainedModel.__call__ = _packing.call_model  # type: ignore[method-assign]
