"""Small random hybrid models of Transformers, and a count of attngen's calls in their layers."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from tests.support import small_models

from attngen import linear

_LAYERS = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_GDN = _LAYERS | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GDN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 48}
_LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 48, "qk_rope_head_dim": 16, "v_head_dim": 64}
_KDA = _LAYERS | _LATENT | {"num_key_value_heads": 4, "mlp_layer_types": ["dense"] * 3, "head_dim": 16}
_KDA |= {"linear_num_heads": 2, "linear_head_dim": 32}
_INDEXER = {
    "qk_rope_head_dim": 0,
    "q_lora_rank": 32,
    "index_topk": 32,
    "index_head_dim": 32,
    "index_n_heads": 4,
}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 32, "mamba_chunk_size": 16}

CONFIGS = {
    "qwen3_5_text": _GDN,
    "kimi_linear": _KDA,
    "nemotron_h": {
        "layers_block_type": _LAYERS["layer_types"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "ssm_state_size": 32,
        "n_groups": 2,
        "chunk_size": 16,
    },
    "glm5_next": _KDA
    | _INDEXER
    | {"layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"]},
    "qwen3_next": _GDN | {"mlp_only_layers": [0, 1, 2]},
    "olmo_hybrid": _GDN | {"linear_num_key_heads": 4},
    "granitemoehybrid": _LAYERS | _MAMBA | {"num_local_experts": 0, "shared_intermediate_size": 64},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128, "mamba_n_groups": 2, "mamba_rms_norm": True},
}
MAIN_KINDS = list(CONFIGS)[:3]
_CACHE = "cache" if hasattr(transformers.Cache, "get_recurrent_state") else "past_key_values"  # as in 5.17
_CALLS = ("causal_conv", "delta_rule", "mamba2", "gated_norm")


def build(kind):
    """In float32, with eager attention. States fade slowly, so that a wrong one shows."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {kind}")
    model = (small_models.glm5_next if kind == "glm5_next" else partial(small_models.decoder, kind))(
        **CONFIGS[kind]
    )
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, -1)
        elif name.endswith("dt_bias"):
            parameter.data.uniform_(-2, 0)
        elif name.endswith(("conv1d.weight", "conv1d.bias")):
            parameter.data.normal_(0, 0.5)
        elif name.endswith(("norm.weight", ".D")):
            parameter.data.add_(torch.rand_like(parameter) / 2)
    return model


def linear_layers(model):
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "conv1d")}


@contextmanager
def counted_calls(model):
    """By layer and function."""
    counts, running = Counter(), [None]

    def counting(name, function):
        def call(*args, **options):
            counts[running[-1], name] += 1
            return function(*args, **options)

        return call

    with ExitStack() as stack:
        for name in _CALLS:
            stack.enter_context(mock.patch.object(linear, name, counting(name, getattr(linear, name))))
        for name, layer in linear_layers(model).items():
            stack.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
        yield counts


def calls_of(model, passes):
    layers = linear_layers(model)
    assert len(layers) >= 2
    mixer = "mamba2" if hasattr(next(iter(layers.values())), "D") else "delta_rule"
    return {(layer, name): passes for layer in layers for name in ("causal_conv", mixer, "gated_norm")}


@torch.no_grad()
def logits_in_pieces(model, given, lengths):
    """Each piece goes on from the cache of those before. Left padding has no logits."""
    cache, end, logits = transformers.DynamicCache(config=model.config), 0, []
    for length in lengths:
        ids, end = given["input_ids"][:, end : end + length], end + length
        mask = {"attention_mask": given["attention_mask"][:, :end]} if "attention_mask" in given else {}
        logits.append(model(ids, **mask, **{_CACHE: cache}, use_cache=True).logits)
    return small_models.after_left_padding(torch.cat(logits, 1), given)
