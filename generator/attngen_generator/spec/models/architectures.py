"""What each model_type means beyond its fields.

A config leaves out fields that have their class's default, above all when it is nested in another. The tests
hold these defaults equal to those of Transformers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Architecture:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    encoder: bool = False  # unless is_decoder is set
    alibi: bool = False
    image_spans: bool = False  # given a vision tower, the tokens of an image see one another


def _sizes(layers: int, width: int, heads: int, kv_heads: int | None = None, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": kv_heads} | more


def _decoder(layers: int, width: int, heads: int, kv_heads: int | None = None, **more: Any) -> Architecture:
    return Architecture(_sizes(layers, width, heads, kv_heads, **more))


_QWEN_WINDOW: dict[str, Any] = {"sliding_window": 4096, "use_sliding_window": False}
_QWEN_HYBRID: dict[str, Any] = {
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_QWEN_4: dict[str, Any] = {
    **_QWEN_HYBRID,
    "indexer_n_heads": 16,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
_KDA: dict[str, Any] = {"linear_head_dim": 128, "full_attention_interval": 4}
_NEMOTRON: dict[str, Any] = {"hybrid_override_pattern": "ME*-", "ssm_state_size": 128, "mamba_head_dim": 64}
_BAMBA: dict[str, Any] = {
    "attn_layer_indices": [],
    "mamba_d_state": 256,
    "mamba_n_groups": 1,
    "mamba_n_heads": 128,
    "mamba_expand": 2,
}
_GEMMA: dict[str, Any] = {"head_dim": 256, "sliding_window": 4096}
_GEMMA_4: dict[str, Any] = {"head_dim": 256, "global_head_dim": 512, "sliding_window_pattern": 6}
_T5: dict[str, Any] = {"head_dim": 64, "relative_attention_num_buckets": 32}
_LATENT: dict[str, Any] = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_INDEXER: dict[str, Any] = {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128}
_GLM: dict[str, Any] = {**_LATENT, **_INDEXER, "v_head_dim": 256, "index_n_heads": 32}
_GLM_NEXT: dict[str, Any] = {"qk_rope_head_dim": 0, "index_kpool": 16, **_KDA}
_V4: dict[str, Any] = {"head_dim": 512, "sliding_window": 128, **_INDEXER, "index_topk": 512}
_M3: dict[str, Any] = {"head_dim": 128, "index_block_size": 128, "index_head_dim": 128}
_BERT = Architecture(_sizes(12, 768, 12), encoder=True)

ARCHITECTURES = {
    "llama": _decoder(32, 4096, 32),
    "llama4_text": _decoder(48, 5120, 40, 8, head_dim=128, attention_chunk_size=8192),
    "mllama_text_model": _decoder(40, 4096, 32, 8),
    "mistral": _decoder(32, 4096, 32, 8, sliding_window=4096),
    "ministral": _decoder(32, 4096, 32, 8, sliding_window=4096),
    "ministral3": _decoder(34, 4096, 32, 8, head_dim=128),
    "mixtral": _decoder(32, 4096, 32, 8),
    "qwen2": _decoder(32, 4096, 32, 32, **_QWEN_WINDOW),
    "qwen2_moe": _decoder(24, 2048, 16, 16, **_QWEN_WINDOW),
    "qwen2_vl_text": _decoder(80, 8192, 64, 8, **_QWEN_WINDOW),
    "qwen2_5_vl_text": _decoder(80, 8192, 64, 8, **_QWEN_WINDOW),
    "qwen3": _decoder(32, 4096, 32, 32, head_dim=128, **_QWEN_WINDOW),
    "qwen3_moe": _decoder(24, 2048, 32, 4, **_QWEN_WINDOW),
    "qwen3_vl_text": _decoder(32, 4096, 32, 32, head_dim=128),
    "qwen3_vl_moe_text": _decoder(24, 2048, 16, 16),
    "qwen3_next": _decoder(48, 2048, 16, 2, **_QWEN_HYBRID),
    "qwen3_5_text": _decoder(32, 4096, 16, 4, **_QWEN_HYBRID),
    "qwen3_5_moe_text": _decoder(40, 2048, 16, 2, **_QWEN_HYBRID),
    "qwen4_text": _decoder(40, 2048, 16, 2, **_QWEN_4),
    "qwen4_moe_text": _decoder(40, 2048, 16, 2, **_QWEN_4 | {"indexer_n_heads": 4}),
    "gemma": _decoder(28, 3072, 16, 16, head_dim=256),
    "gemma2": _decoder(26, 2304, 8, 4, attn_logit_softcapping=50, **_GEMMA),
    "gemma3_text": Architecture(_sizes(26, 2304, 8, 4, **_GEMMA), image_spans=True),
    "gemma3n_text": _decoder(35, 2048, 8, 2, head_dim=256, sliding_window=512),
    "gemma4_text": _decoder(30, 2304, 8, 4, **_GEMMA_4, sliding_window=512),
    "gpt_oss": _decoder(36, 2880, 64, 8, head_dim=64, sliding_window=128),
    "phi": _decoder(24, 2048, 32),
    "phi3": _decoder(32, 3072, 32),
    "phimoe": _decoder(32, 4096, 32, 8),
    "deepseek_v2": _decoder(32, 4096, 32, **_LATENT),
    "deepseek_v3": _decoder(61, 7168, 128, 128, **_LATENT),
    "kimi_k2": _decoder(61, 7168, 128, 128, **_LATENT),
    "deepseek_v32": _decoder(61, 7168, 128, 128, **_LATENT, **_INDEXER),
    "deepseek_v4": _decoder(43, 4096, 64, 1, **_V4, compress_ratios=[128, 128, *[128, 4] * 20, 128]),
    "deepseek_v41_text": Architecture(),  # Transformers has no defaults for it
    "minimax_m3_vl_text": _decoder(60, 6144, 64, 4, **_M3),
    "glm_moe_dsa": _decoder(78, 6144, 64, 64, **_GLM | {"qk_nope_head_dim": 192}),
    "glm5_next_text": _decoder(45, 4096, 64, 64, **_GLM | _GLM_NEXT | {"qk_nope_head_dim": 256}),
    "kimi_linear": _decoder(27, 2304, 32, 32, **_LATENT, **_KDA),
    "olmo_hybrid": _decoder(32, 3840, 30, full_attention_interval=4),
    "nemotron_h": _decoder(4, 4096, 32, 8, head_dim=128, **_NEMOTRON),
    "granitemoehybrid": _decoder(32, 4096, 32, **_BAMBA),
    "bamba": _decoder(32, 4096, 32, 8, **_BAMBA),
    "mimo_v2_flash": _decoder(48, 4096, 64, 4, head_dim=192, v_head_dim=128, sliding_window=128),
    "step3p5": _decoder(45, 4096, 64, 8, head_dim=128),
    "gpt2": _decoder(12, 768, 12),
    "bloom": Architecture(_sizes(2, 64, 8), alibi=True),
    "mpt": Architecture(_sizes(24, 2048, 16), alibi=True),
    "t5": _decoder(6, 512, 8, **_T5),
    "mt5": _decoder(8, 512, 6, **_T5),
    "umt5": _decoder(8, 512, 6, **_T5),
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": Architecture(_sizes(6, 768, 12), encoder=True),
}

# These have attention sinks, though no field of their configs says so.
WITH_SINKS = frozenset(
    [
        *("deepseek_v4", "deepseek_v41", "deepseek_v41_text", "flint", "gpt_oss", "granite_swa"),
        *("granitemoe_swa", "hy_v4", "hy_v4_vl_text", "mimo_v2_flash", "openai_privacy_filter"),
    ]
)

# The language model of each multimodal one, for where it does not name its own type.
TEXT_TYPES = {
    "deepseek_v41": "deepseek_v41_text",
    "gemma3": "gemma3_text",
    "gemma3n": "gemma3n_text",
    "gemma4": "gemma4_text",
    "glm5_next": "glm5_next_text",
    "kimi_k25": "kimi_k2",
    "llama4": "llama4_text",
    "llava": "llama",
    "llava_next": "llama",
    "minimax_m3": "minimax_m3_vl_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "mistral3": "mistral",
    "mllama": "mllama_text_model",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen4": "qwen4_text",
    "qwen4_moe": "qwen4_moe_text",
    "step3p7": "step3p5",
}
