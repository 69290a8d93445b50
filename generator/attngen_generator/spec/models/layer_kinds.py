"""What kind each layer of a stack is, from any of the ways in which configs say so."""

import re

from attngen_families.errors import quote
from attngen_generator.spec.models.config import Config

MAX_LAYERS = 10_000

FULL, SLIDING, CHUNKED = "full attention", "sliding attention", "chunked attention"
SPARSE = "sparse attention"
NO_MIXER, LINEAR, MAMBA = "feed-forward", "linear attention", "Mamba"
COMPRESSED, BLOCK_SPARSE = "attention over compressed keys", "sparse attention over blocks of keys"

_LISTS = ("layer_types", "layers_block_type", "attention_layers")
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global", "hybrid", "*"), FULL),
    **dict.fromkeys(("sliding_attention", "sliding_window", "local", "hybrid_sliding"), SLIDING),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), SPARSE),
    **dict.fromkeys(("minimax_m3_sparse", "qwen_sparse_attention"), BLOCK_SPARSE),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), COMPRESSED),
    **dict.fromkeys(("mlp", "moe", "-", "e"), NO_MIXER),
    **dict.fromkeys(("mamba", "mamba2", "m"), MAMBA),
    "linear_attention": LINEAR,
    "chunked_attention": CHUNKED,
    "conv": "convolution",
    "recurrent": "recurrent",
}
_INDEXER_FIELDS = ("index_topk", "indexer_budget")
_RECURRENT_FIELDS = (
    *("mamba_d_state", "mamba_d_ssm", "mamba_expand", "mamba_n_heads", "mamba_num_heads", "ssm_state_size"),
    *("linear_attn_config", "linear_conv_kernel_dim", "linear_num_value_heads"),
)


def layer_kinds(config: Config) -> list[str]:
    """attngen can serve FULL, SLIDING, CHUNKED and SPARSE, and some forms of the other named kinds."""
    count = config.size("num_hidden_layers") or 1
    if count > MAX_LAYERS:
        raise config.fault("num_hidden_layers", f"at most {MAX_LAYERS:,}")
    kinds = _stated_kinds(config, range(count))
    if config.number(*_INDEXER_FIELDS) and not {SPARSE, BLOCK_SPARSE, COMPRESSED}.intersection(kinds):
        # No layer was said to be the indexer's, so it belongs to those that would see the most.
        widest = FULL if FULL in kinds else SLIDING
        kinds = [SPARSE if kind == widest else kind for kind in kinds]
    if config.number("index_block_size", "indexer_compress_ratio"):
        kinds = [BLOCK_SPARSE if kind == SPARSE else kind for kind in kinds]
    return kinds + ["of no stated type"] * (count - len(kinds))


def hybrid_layers(config: Config, kinds: list[str]) -> list[int]:
    """Those with another mixer beside their attention. If a config does not say which, it may be any."""
    if listed := [i for i, word in enumerate(config.words(*_LISTS)) if word in ("hybrid", "hybrid_sliding")]:
        return listed
    is_unplaced = config.has(*_RECURRENT_FIELDS) and not {LINEAR, MAMBA}.intersection(kinds)
    return [i for i, kind in enumerate(kinds) if is_unplaced and kind != NO_MIXER]


def _stated_kinds(config: Config, layers: range) -> list[str]:
    attention = SLIDING if _has_window(config) else FULL
    if listed := config.words(*_LISTS):
        return list(map(_kind, listed))
    if pattern := config.text("hybrid_override_pattern"):
        return list(map(_kind, pattern))
    if softmax_flags := config.numbers("attn_type_list"):
        return [attention if flag else LINEAR for flag in softmax_flags]
    if window_flags := config.numbers("hybrid_layer_pattern"):
        return [SLIDING if flag else FULL for flag in window_flags]
    if ratios := config.numbers("compress_ratios"):  # any further ones are those of draft layers
        return [COMPRESSED if ratio else attention for ratio in ratios[: len(layers)]]
    sparse = config.section("sparse_attention_config")
    if sparse.fields and sparse.flag("use_sparse_attention") is not False:
        flags = sparse.numbers("sparse_attention_freq") or [1] * len(layers)
        return [BLOCK_SPARSE if flag else attention for flag in flags]
    if cycle := list(map(_kind, config.words("block_types"))):
        return [SLIDING if (kind := cycle[i % len(cycle)]) == FULL else kind for i in layers]
    if from_one := config.section("linear_attn_config").numbers("kda_layers"):
        return [LINEAR if i + 1 in from_one else attention for i in layers]
    if interval := config.size("full_attention_interval", "layer_group_size"):
        return [LINEAR if (i + 1) % interval else attention for i in layers]
    if config.has("global_head_dim") and attention == SLIDING:  # the other layers then need other kernels
        every = config.size("sliding_window_pattern") or len(layers)
        return [SLIDING if (i + 1) % every and i + 1 < len(layers) else FULL for i in layers]
    if period := config.size("attn_layer_period"):
        return [attention if i % period == config.number("attn_layer_offset") else MAMBA for i in layers]
    for name, other in (("attn_layer_indices", MAMBA), ("full_attn_idxs", _KINDS["conv"])):
        if name in config.fields:
            return [attention if i in config.numbers(name) else other for i in layers]
    if config.number("attention_chunk_size"):
        # Llama 4 attends in chunks wherever it uses RoPE.
        interval = config.size("no_rope_layer_interval") or 4
        uses_rope = config.numbers("no_rope_layers") or [(i + 1) % interval for i in layers]
        return [CHUNKED if flag else FULL for flag in uses_rope]
    if "mamba" in config.model_type or config.has("ssm_cfg"):
        return [MAMBA for _ in layers]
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
