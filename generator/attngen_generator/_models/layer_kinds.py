"""What kind each layer of a stack is, from any of the ways in which configs say so."""

import re

from attngen_generator._errors import quote
from attngen_generator._models.config import Config

MAX_LAYERS = 10_000

FULL, SLIDING, CHUNKED = "full attention", "sliding attention", "chunked attention"
SPARSE = "sparse attention"
NO_MIXER, _LINEAR, _MAMBA = "feed-forward", "linear attention", "Mamba"

_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global", "hybrid", "*"), FULL),
    **dict.fromkeys(("sliding_attention", "sliding_window", "local"), SLIDING),
    **dict.fromkeys(("mlp", "moe", "-", "e"), NO_MIXER),
    **dict.fromkeys(("mamba", "mamba2", "m"), _MAMBA),
    "linear_attention": _LINEAR,
    "chunked_attention": CHUNKED,
    "indexed_attention": SPARSE,
    "conv": "convolution",
    "recurrent": "recurrent",
}


def layer_kinds(config: Config) -> list[str]:
    """Any kind but FULL, SLIDING, CHUNKED, SPARSE and NO_MIXER is one that attngen cannot serve."""
    attention = SLIDING if _has_window(config) else SPARSE if config.number("index_topk") else FULL
    if listed := config.words("layer_types", "layers_block_type", "attention_layers"):
        return list(map(_kind, listed))
    if pattern := config.text("hybrid_override_pattern"):
        return list(map(_kind, pattern))
    if softmax_flags := config.numbers("attn_type_list"):
        return [attention if flag else _LINEAR for flag in softmax_flags]

    layers = range(min(config.size("num_hidden_layers") or 1, MAX_LAYERS))
    if cycle := list(map(_kind, config.words("block_types"))):
        return [SLIDING if (kind := cycle[i % len(cycle)]) == FULL else kind for i in layers]
    if interval := config.size("full_attention_interval"):
        return [_LINEAR if (i + 1) % interval else attention for i in layers]
    if period := config.size("attn_layer_period"):
        return [attention if i % period == config.number("attn_layer_offset") else _MAMBA for i in layers]
    for name, other in (("attn_layer_indices", _MAMBA), ("full_attn_idxs", _KINDS["conv"])):
        if name in config.fields:
            return [attention if i in config.numbers(name) else other for i in layers]
    if config.number("attention_chunk_size"):
        # Llama 4 attends in chunks wherever it uses RoPE.
        interval = config.size("no_rope_layer_interval") or 4
        uses_rope = config.numbers("no_rope_layers") or [(i + 1) % interval for i in layers]
        return [CHUNKED if flag else FULL for flag in uses_rope]
    if "mamba" in config.model_type or config.has("ssm_cfg"):
        return [_MAMBA for _ in layers]
    if re.search("rwkv|xlstm", config.model_type):
        return ["recurrent" for _ in layers]
    return [attention for _ in layers]


def _kind(word: str) -> str:
    return _KINDS.get(word, f"of the unknown type {quote(word)}")


def _has_window(config: Config) -> bool:
    """Without a list of types, the layers that have no window do not matter: they need no other kernel."""
    names = "sliding_window", "sliding_window_size", "attention_window_size", "local_attention"
    by_layer = config.fields.get("sliding_window")
    has_width = any(by_layer) if isinstance(by_layer, list) else config.number(*names) > 0
    return has_width and config.flag("use_sliding_window") is not False
