"""Small hybrid models for vLLM, each with two linear layers around one of attention."""

import functools
from pathlib import Path

import safetensors.torch
import torch
from tests.integrations.engines import models
from tests.integrations.engines.vllm import cases

_TYPES = ["linear_attention", "full_attention", "linear_attention"]
# vLLM makes a block of keys as large as a layer's states. These heads keep that to about 100 tokens.
_COMMON = {"num_hidden_layers": 3, "layer_types": _TYPES, "num_key_value_heads": 4, "head_dim": 128}
KINDS = {
    "qwen3_5_text": _COMMON
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_ssm_dtype": "float32"},
    "olmo_hybrid": _COMMON
    | {
        "hidden_size": 512,
        "initializer_range": 0.05,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 96,
        "linear_value_head_dim": 192,
    },
    "kimi_linear": {
        "num_hidden_layers": 3,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "first_k_dense_replace": 3,
        "initializer_range": 0.05,
        "mla_use_nope": True,
        "linear_attn_config": {
            "kda_layers": [1, 3],
            "full_attn_layers": [2],
            "num_heads": 2,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
    },
    "nemotron_h": {
        "layers_block_type": _TYPES,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "mamba_num_heads": 4,
        "n_groups": 2,
        "expand": 1,
        "chunk_size": 32,
        "time_step_min": 1e-6,  # Transformers would raise smaller steps to it, and vLLM would not
    },
}
_LINEAR_LAYERS = _TYPES.count("linear_attention")
# Transformers saves these under names that only it reads.
_RENAMED = {
    "block_sparse_moe": "mlp",
    "attention_layer_norm": "input_layernorm",
    "feedforward_layer_norm": "post_attention_layernorm",
}
_MIXERS = {"nemotron_h": "mamba2"}


@functools.cache
def checkpoint(kind, folder):
    """With gates that let a state last for dozens of tokens, so that a wrong one shows."""
    saved = models.save(kind, folder / kind, **KINDS[kind])
    path = Path(saved, "model.safetensors")
    weights = safetensors.torch.load_file(path)
    for name, weight in weights.items():
        if name.endswith("A_log"):
            weight.uniform_(-5, -2)
        elif name.endswith(("dt_bias", "conv1d.weight", "conv1d.bias")):
            weight.normal_(0, 0.5)
        elif name.endswith((".D", "attn.norm.weight", "o_norm.weight", "mixer.norm.weight")):
            weight.uniform_(0.5, 1.5)
    for saved_name, name in _RENAMED.items():
        weights = {old.replace(saved_name, name): weight for old, weight in weights.items()}
    for name in [name for name in weights if "linear_attn.q_conv1d" in name]:  # Olmo's, cut in equal parts
        parts = [weights.pop(name.replace("q_conv", f"{part}_conv")) for part in "qkv"]
        weights[name.replace("q_conv", "conv")] = torch.cat(parts)
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return saved


def case(kind, folder, lengths, tokens, *, drafts=0, variables=(), layers=None, **settings):
    """The longest prompt takes several chunks, and a second round hits it in the prefix cache."""
    prompts = models.prompts(*lengths)
    settings = {"enable_prefix_caching": True} | settings
    if drafts:
        settings["speculative_config"] = cases.drafter(folder, drafts, is_stranger=True)
    rounds = [prompts, [max(prompts, key=len) + prompts[0]]]
    more = {"tokens": tokens, "settings": settings, "variables": dict(variables), "layers": layers}
    return {"model": checkpoint(kind, folder), "rounds": rounds, **more}


def assert_served_by_attngen(case, reply):
    assert not cases.succeeded(reply)["alarms"]
    calls, settings, kind = reply["calls"], case["settings"], Path(case["model"]).name
    mixer = calls[_MIXERS.get(kind, "delta_rule")]
    assert len(mixer) == _LINEAR_LAYERS and len(set(mixer.values())) == 1, calls
    assert calls["causal_conv"] == mixer
    if not reply["is_compiled"]:
        assert calls["gated_norm"].keys() == mixer.keys(), calls
    attending = calls["decode" if kind == "kimi_linear" else "paged_attention"]
    assert sum("draft" not in layer for layer in attending) == 1, calls
    if settings["enable_prefix_caching"]:
        assert reply["cached"][-1] > 0
        assert reply["checkpoints"] > 0
    if "speculative_config" in settings:
        assert calls["draft_slots"].keys() == mixer.keys(), calls
        drafted, accepted = (
            reply["metrics"][f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted")
        )
        assert 0 < accepted < drafted


def assert_matches_transformers(case, reply):
    assert_served_by_attngen(case, reply)
    models.assert_within_rounding(reply["rows"], functools.partial(cases.expected, case, reply))
