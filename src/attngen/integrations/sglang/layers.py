"""What SGLang's attention layers may ask for."""

from collections.abc import Iterator, Mapping

from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from torch import nn

from attngen.integrations._serving.interface import require_parameters

require_parameters(
    RadixAttention.__init__,
    "num_heads head_dim scaling num_kv_heads layer_id logit_cap v_head_dim sliding_window_size "
    "is_cross_attention pos_encoding_mode logit_capping_method quant_config attn_type use_irope prefix "
    "use_prefill_attention_wrapper graph_layer_id out_dtype num_splits pack_gqa window_anchor_at_start "
    "strided_lse rotary_emb allow_fused_kv_store rope_output_dtype",
)

# Attributes that are served only at these values.
PLAIN_LAYER = {
    "logit_capping_method": "tanh",
    "out_dtype": None,
    "pos_encoding_mode": "NONE",
    "window_anchor_at_start": False,
    "xai_temperature_len": -1,
}
PLAIN_LATENT_LAYER = PLAIN_LAYER | {
    "attn_type": AttentionType.DECODER,
    "logit_cap": 0.0,
    "sliding_window_size": -1,
}


def layers_of(model: nn.Module) -> Iterator[tuple[str, RadixAttention, nn.Module]]:
    """Each layer, after its name and before the module that calls it."""
    for name, module in model.named_modules():
        if isinstance(module, RadixAttention):
            yield name, module, model.get_submodule(name.rpartition(".")[0])


def require_values(name: str, module: object, served: Mapping[str, object]) -> None:
    for attribute, value in served.items():
        if (found := getattr(module, attribute, value)) != value:
            raise ValueError(f"The attention back end attngen does not serve {attribute}={found} in {name}.")


def has_sinks(caller: nn.Module) -> bool:
    return any("sink" in name for name, _ in caller.named_parameters(recurse=False))
