"""attngen as an attention back end of Hugging Face Diffusers."""

from typing import Any

from torch import Tensor

from attngen.compat.sdpa import scaled_dot_product_attention

__all__ = ["register"]

_NAME = "attngen"


def register() -> None:
    """Makes `model.set_attention_backend("attngen")` available. Calling it again does no harm."""
    from diffusers.models import attention_dispatch

    # Diffusers has no way to add a name, and an Enum has none to gain a member.
    names: Any = attention_dispatch.AttentionBackendName
    if _NAME not in names._value2member_map_:
        member: Any = str.__new__(names, _NAME)
        member._name_, member._value_ = _NAME.upper(), _NAME
        names._member_map_[member._name_] = names._value2member_map_[_NAME] = member
    attention_dispatch._AttentionBackendRegistry.register(names(_NAME))(_attend)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: object = None,
) -> Tensor:
    """Diffusers' tensors are `[batch, tokens, heads, dim]`, and its masks may be `[batch, keys]`."""
    if return_lse or _parallel_config is not None:
        raise NotImplementedError("attngen's back end for Diffusers does not serve context parallelism")
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out = scaled_dot_product_attention(
        q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    return out.transpose(1, 2)
