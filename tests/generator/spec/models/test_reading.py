"""gen-kernels --model: which kinds of attention a config describes, and which cannot be served."""

import json
from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download
from tests.generator.spec.models.configs import (
    COMPRESSING,
    LLAMA,
    kernels,
    needs,
    read,
    saved,
)
from tests.support.paths import ROOT

from attngen_generator.spec.models.architectures import ARCHITECTURES, TEXT_TYPES


@pytest.mark.parametrize(
    ("model_type", "changes", "expected"),
    [
        ("llama", {}, {"128"}),
        ("mistral", {}, {"128 window"}),
        ("mistral", {"sliding_window": None, "hidden_size": 5120, "head_dim": 128}, {"128"}),
        ("mistral3", {}, {"128", "64 encoder"}),
        ("qwen2", {}, {"128"}),
        ("qwen2", {"use_sliding_window": True}, {"128", "128 window"}),
        ("qwen2_vl", {}, {"128", "80 encoder"}),
        ("qwen3", {"hidden_size": 1024}, {"128"}),
        ("gemma2", {}, {"256 softcapping", "256 window softcapping"}),
        ("gemma3", {}, {"256 key_ranges", "256 window key_ranges", "64 encoder"}),
        ("gemma3_text", {}, {"256", "256 window"}),
        ("gemma4_text", {}, {"512", "256 window"}),
        ("llama4_text", {}, {"128", "128 chunks"}),
        ("t5", {"d_kv": 128}, {"128 distance_bias"}),
        ("gemma3_text", {"use_bidirectional_attention": True}, {"256 encoder", "256 encoder window"}),
        ("gpt_oss", {}, {"64 sinks", "64 window sinks"}),
        ("mimo_v2_flash", {}, {"192/128", "192/128 window sinks"}),
        ("granite_swa", {}, {"128 sinks", "128 window sinks"}),
        ("phi", {"hidden_size": 2560}, {"80"}),
        ("phi3", {"sliding_window": 2047}, {"96 window"}),
        ("gpt2", {"n_embd": 1536}, {"128"}),
        ("bert", {}, {"64 encoder"}),
        ("bert", {"is_decoder": True}, {"64"}),
        ("bloom", {"hidden_size": 1536, "n_head": 16}, {"96 alibi"}),
        ("mpt", {"d_model": 7168, "n_heads": 64}, {"112 alibi"}),
        ("mpt", {"attn_config": {"alibi": False}}, {"128"}),
        ("falcon", {"alibi": True}, {"64 alibi"}),
        ("deepseek_v3", {}, {"192/128"}),
        ("modernbert", {"architectures": ["ModernBertForMaskedLM"]}, {"64 encoder", "64 encoder window"}),
    ],
)
def test_configs_as_transformers_saves_them(model_type, changes, expected):
    assert needs(saved(model_type, **changes)) == expected


NOT_IN_TRANSFORMERS = {"deepseek_v41", "deepseek_v41_text", "minimax_m3"}


@pytest.mark.parametrize("model_type", sorted({*ARCHITECTURES, *TEXT_TYPES} - NOT_IN_TRANSFORMERS))
def test_defaults_are_those_of_transformers(model_type):
    nested = {"text_config": {}} if model_type in TEXT_TYPES else {}
    sparse = read({"model_type": model_type, **nested})
    if model_type == "kimi_k2":  # Transformers knows it only as a part of Kimi K2.5
        model_type, nested = "kimi_k25", {"text_config": {"model_type": model_type}}
    config = transformers.AutoConfig.for_model(model_type, **nested).get_text_config()
    full = read(config.to_dict())

    def kinds(model):
        """A layer without a window needs nothing that one with a window lacks."""
        window = any(attention.window for attention in model.attention)
        return {attention for attention in model.attention if attention.window == window}

    assert kinds(sparse) == kinds(full) and sparse.mixers == full.mixers
    assert sparse.compressions == full.compressions
    assert [w.split(": ")[-1] for w in sparse.warnings] == [w.split(": ")[-1] for w in full.warnings]
    assert not any("knows" in warning for warning in full.warnings)


def test_layers_with_and_without_a_window_have_their_own_heads():
    kinds = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    gemma = {"model_type": "gemma4_text", "num_attention_heads": 32, "num_global_key_value_heads": 1}
    mimo = {"model_type": "mimo_v2_flash", "swa_num_attention_heads": 96, "swa_num_key_value_heads": 8}
    assert [attention.group for attention in read(gemma | kinds).attention] == [8, 32]
    assert [attention.group for attention in read(mimo | kinds).attention] == [12, 16]


def test_the_manual_lists_every_architecture():
    manual = (ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    nested = {name for name in TEXT_TYPES.values() if "_text" in name}
    assert [name for name in {*ARCHITECTURES, *TEXT_TYPES} - nested if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "expected", "count"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"64"}, 8),
        ("openai-community/gpt2", {"64"}, 14),
        ("google-bert/bert-base-uncased", {"64 encoder"}, 6),
        ("sentence-transformers/all-MiniLM-L6-v2", {"32 encoder"}, 6),
    ],
)
def test_published_configs(name, expected, count, plan):
    try:
        config = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded: {error}")
    result = plan(config)
    assert (needs(config), len(kernels(result)), result.stderr) == (expected, count, "")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        # Nested configs keep only what differs from the defaults.
        ({"model_type": "gemma3", "text_config": {"hidden_size": 2560}}, {"256 window"}),
        ({"model_type": "qwen2", "sliding_window": 32768, "use_sliding_window": False}, {"128"}),
        ({"model_type": "gemma2", "attn_logit_softcapping": None}, {"256 window"}),
        ({"model_type": "bloom", "n_embed": 1024, "num_attention_heads": 16}, {"64 alibi"}),
        ({"model_type": "mpt", "attn_config": {"sliding_window_size": -1}}, {"128 alibi"}),
        ({**LLAMA, "num_hidden_layers": 2, "head_dim": [64, 96], "num_kv_heads": [4, 8]}, {"64", "96"}),
        ({**LLAMA, "sliding_window": [None, 4096]}, {"64 window"}),
        ({**LLAMA, "hc_sinkhorn_iters": 20, "shared_expert_sink": True}, {"64"}),
        ({**LLAMA, "attention_sinks": True}, {"64 sinks"}),
        ({**COMPRESSING, "head_dim": 256}, {"256 window sinks"}),
        (
            {
                **LLAMA,
                "hybrid_layer_pattern": [0, 1],
                "attention_chunk_size": 128,
                "add_swa_attention_sink_bias": True,
                "add_full_attention_sink_bias": False,
            },
            {"64", "64 window sinks"},
        ),
        (
            {
                **LLAMA,
                "vision_config": {"vt_num_attention_heads": 4, "vt_hidden_size": 256, "qkv_hidden_size": 512},
            },
            {"64", "128 encoder"},
        ),
        ({**LLAMA, "head_dim": "80", "num_hidden_layers": 2.0}, {"80"}),
        (
            {**LLAMA, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 128},
            {"64 window", "128"},
        ),
    ],
)
def test_older_and_sparse_forms(fields, expected):
    assert needs(fields) == expected


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (saved("minimax", num_hidden_layers=4), "layers 1, 3 (linear attention)"),
        (saved("jamba", num_hidden_layers=8), "layers 0-3, 5-7 (Mamba)"),
        ({**LLAMA, "num_hidden_layers": 4, "attn_layer_indices": [1]}, "layers 0, 2-3 (Mamba)"),
        ({**LLAMA, "hybrid_override_pattern": "M-M*-"}, "layers 0, 2 (Mamba)"),
        ({**LLAMA, "attn_type_list": [0, 1]}, "layer 0 (linear attention)"),
        ({**LLAMA, "layer_types": ["full_attention", "novel"]}, "layer 1 (of the unknown type 'novel')"),
        ({**LLAMA, "num_hidden_layers": 2, "head_dim": [512, 520]}, "layer 1 (heads of size 520"),
        ({**LLAMA, "audio_config": saved("gemma4_audio")}, "layers 0-11 (chunks that overlap)"),
        (
            {**LLAMA, "layer_types": ["full_attention", "indexed_attention"]},
            "layer 1 (sparse attention over ordinary",
        ),
        ({**LLAMA, "mamba_d_state": 16}, "the mixers beside the attention in layers 0-31"),
        ({**LLAMA, "layer_types": ["mamba", "hybrid"]}, "the mixers beside the attention in layer 1"),
        ({**LLAMA, "linear_attn_config": {}}, "the mixers beside the attention in layers 0-31"),
        ({**LLAMA, "layer_types": ["full_attention"] * 30}, "layers 30-31 (of no stated type)"),
        ({**COMPRESSING, "head_dim": 256}, "layers 2-3 (attention over compressed keys)"),
        (
            {**COMPRESSING, "candidate_topk_blocks": 2048, "candidate_block_size": 12},
            "layer 2 (attention over compressed keys)",
        ),
        (
            {
                **LLAMA,
                "num_hidden_layers": 3,
                "sparse_attention_config": {"sparse_attention_freq": [0, 1, 1]},
            },
            "layers 1-2 (sparse attention over blocks of keys)",
        ),
        (
            {**LLAMA, "num_hidden_layers": 4, "linear_attn_config": {"kda_layers": [1, 2, 3]}},
            "layers 0-2 (linear attention)",
        ),
        (
            {**LLAMA, "layer_types": ["sliding_attention", "full_attention"], "index_topk": 64},
            "layer 1 (sparse attention over ordinary",
        ),
    ],
)
def test_layers_that_cannot_be_served_are_named_and_the_rest_built(fields, named, plan):
    result = plan(fields)
    assert len(kernels(result)) >= 3 and f"cannot serve {named}" in result.stderr


def test_nested_parts_that_get_no_kernel_are_named():
    nested = {
        "thinker_config": {"text_config": LLAMA},
        "talker_config": {"code_config": LLAMA},
        "rope": {"a": 1},
    }
    assert read(nested).warnings == [
        "config.json: talker_config: code_config: this part of the model gets no kernel."
    ]


@pytest.mark.parametrize(
    ("model_type", "why"), [("mamba", "cannot serve layers 0-31"), ("sew-d", "a position bias")]
)
def test_a_model_with_nothing_to_serve_is_refused(model_type, why, plan):
    result = plan(saved(model_type))
    assert result.exit_code == 1 and "can serve no layer" in result.stderr and why in result.stderr


def test_an_unknown_architecture_gets_what_its_fields_imply(plan):
    fields = {**LLAMA, "model_type": "novel", "sliding_window": 512, "attn_logit_softcapping": 30.0}
    assert needs(fields) == {"64 window softcapping"}
    assert "Warning: " in (stderr := plan(fields).stderr) and "'novel'" in stderr


def test_an_odd_head_size_is_padded(plan):
    result = plan({**LLAMA, "hidden_size": 3200})
    assert "size 100 must be padded to 104" in result.stderr and len(kernels(result)) == 8
