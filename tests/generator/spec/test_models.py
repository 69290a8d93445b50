"""gen-kernels --model: from configs to specs."""

import json
import re
from pathlib import Path

import pytest
import transformers
import yaml
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from tests.support.generator_helpers import gen_kernels
from tests.support.paths import ROOT

from attngen_families.errors import UserError
from attngen_generator.spec.models.architectures import ARCHITECTURES, TEXT_TYPES
from attngen_generator.spec.models.config import Config
from attngen_generator.spec.models.latent import WIDTHS
from attngen_generator.spec.models.model import Model

LLAMA = {"model_type": "llama", "hidden_size": 2048, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
COMPRESSING = {
    **LLAMA,
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "head_dim": 512,
    "sliding_window": 128,
    "index_topk": 512,
    "compress_ratios": [0, 0, 4, 128, 0],
}


def read(fields):
    return Model(Config(fields, "config.json"))


def needs(fields):
    """Each kind of attention as its head size and features."""
    features = ("window", "alibi", "softcapping", "sinks", "chunks", "key_ranges", "distance_bias")
    return {
        " ".join([str(a.head_dim), *["encoder"] * (not a.generates), *(f for f in features if getattr(a, f))])
        for a in read(fields).attention
    }


def saved(model_type, **changes):
    return json.loads(transformers.AutoConfig.for_model(model_type, **changes).to_json_string())


@pytest.fixture
def plan(tmp_path):
    def run(*configs, options=()):
        paths = [tmp_path / f"{index}.json" for index in range(len(configs))]
        for path, config in zip(paths, configs, strict=True):
            path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return gen_kernels("plan", "--sm", "90", "--json", "--model", *paths, *options)

    return run


def kernels(result):
    assert result.exit_code == 0, result.stderr
    return [k["name"] for family in json.loads(result.stdout)["families"].values() for k in family["kernels"]]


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


@pytest.mark.parametrize("model_type", [*ARCHITECTURES, *TEXT_TYPES])
def test_defaults_are_those_of_transformers(model_type):
    nested = {"text_config": {}} if model_type in TEXT_TYPES else {}
    sparse = read({"model_type": model_type, **nested})
    config = transformers.AutoConfig.for_model(model_type, **nested).get_text_config()
    full = read(config.to_dict())

    def kinds(model):
        """A layer without a window needs nothing that one with a window lacks."""
        window = any(attention.window for attention in model.attention)
        return {attention for attention in model.attention if attention.window == window}

    assert kinds(sparse) == kinds(full)
    assert [w.split(": ")[-1] for w in sparse.warnings] == [w.split(": ")[-1] for w in full.warnings]
    assert not any("knows" in warning for warning in full.warnings)


def test_the_manual_lists_every_architecture():
    manual = (ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    nested = {name for name in TEXT_TYPES.values() if "_text" in name}
    assert [name for name in {*ARCHITECTURES, *TEXT_TYPES} - nested if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    ("name", "expected", "count"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"64"}, 6),
        ("openai-community/gpt2", {"64"}, 12),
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
        (COMPRESSING, {"512 window sinks"}),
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
        (saved("qwen3_next", num_hidden_layers=8), "layers 0-2, 4-6 (linear attention)"),
        ({"model_type": "qwen3_next", "num_hidden_layers": 8}, "layers 0-2, 4-6 (linear attention)"),
        (saved("jamba", num_hidden_layers=8), "layers 0-3, 5-7 (Mamba)"),
        (saved("bamba", num_hidden_layers=4, attn_layer_indices=[1]), "layers 0, 2-3 (Mamba)"),
        ({**LLAMA, "hybrid_override_pattern": "M-M*-"}, "layers 0, 2 (Mamba)"),
        ({**LLAMA, "attn_type_list": [0, 1]}, "layer 0 (linear attention)"),
        ({**LLAMA, "layer_types": ["full_attention", "novel"]}, "layer 1 (of the unknown type 'novel')"),
        ({**LLAMA, "num_hidden_layers": 2, "head_dim": [512, 520]}, "layer 1 (heads of size 520"),
        ({**LLAMA, "audio_config": saved("gemma4_audio")}, "layers 0-11 (chunks that overlap)"),
        (
            {**LLAMA, "layer_types": ["full_attention", "indexed_attention"]},
            "layer 1 (sparse attention over ordinary",
        ),
        (saved("falcon_h1"), "the mixers beside the attention in layers 0-31"),
        ({**LLAMA, "layer_types": ["mamba", "hybrid"]}, "the mixers beside the attention in layer 1"),
        ({**LLAMA, "linear_attn_config": {}}, "the mixers beside the attention in layers 0-31"),
        ({**LLAMA, "layer_types": ["full_attention"] * 30}, "layers 30-31 (of no stated type)"),
        (COMPRESSING, "layers 2-3 (attention over compressed keys)"),
        (
            saved("deepseek_v4", num_hidden_layers=3, compress_ratios=[0, 4, 128]),
            "layers 1-2 (attention over compressed keys)",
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


@pytest.mark.parametrize(("model_type", "why"), [("mamba2", "Mamba"), ("sew-d", "a position bias")])
def test_a_model_with_nothing_to_serve_is_refused(model_type, why, plan):
    result = plan(saved(model_type))
    assert result.exit_code == 1 and "can serve no layer" in result.stderr and why in result.stderr


def test_an_unknown_architecture_gets_what_its_fields_imply(plan):
    fields = {**LLAMA, "model_type": "novel", "sliding_window": 512, "attn_logit_softcapping": 30.0}
    assert needs(fields) == {"64 window softcapping"}
    assert "Warning: " in (stderr := plan(fields).stderr) and "'novel'" in stderr


def test_an_odd_head_size_is_padded(plan):
    result = plan({**LLAMA, "hidden_size": 3200})
    assert "size 100 must be padded to 104" in result.stderr and len(kernels(result)) == 6


def test_a_model_takes_six_kernels_and_models_share_them(plan):
    assert kernels(plan(LLAMA, {**LLAMA, "sliding_window": 9}, {**LLAMA, "head_dim": 48})) == [
        "append_kv_sm90_portable_bf16",
        "decode_sm90_portable_d64_bf16_kv_same_rows16",
        "decode_sm90_portable_d64_bf16_kv_same_rows16_patterns",
        "prefill_sm90_hopper_tma_d64_bf16_kv_same_no_alibi_no_softcapping",
        "prefill_sm90_hopper_tma_d64_bf16_kv_same_patterns",
        "prefill_sm90_hopper_gather_d64_bf16_kv_same_no_alibi_no_softcapping_lean",
    ]


@pytest.mark.parametrize(
    ("model_type", "flag"), [("llama4_text", "chunks"), ("gemma3", "key_ranges"), ("t5", "distance_bias")]
)
def test_a_feature_of_the_model_is_served_in_every_layout(model_type, flag, plan):
    for layout in ("q_paged_kv", "separate_q_k_v"):
        names = kernels(plan(saved(model_type), options=["--only", f"{flag}=true", f"layout={layout}"]))
        assert {"prefill", "decode"} <= {name.split("_")[0] for name in names}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gemma4_text", "bert"])
def test_every_head_size_takes_any_mask_and_bias_from_transformers(model_type, plan):
    def sizes(*options):
        names = kernels(plan(saved(model_type), options=options))
        return {re.sub("_(tma|gather)", "", name).split("_kv_")[0] for name in names}

    assert sizes("--only", "custom_mask=true", "bias=true", "layout=separate_q_k_v") == sizes()


def test_several_models_ask_for_no_cross_product(plan):
    other = {**LLAMA, "head_dim": 256, "torch_dtype": "float16"}
    assert set(kernels(plan(LLAMA, other))) == {*kernels(plan(LLAMA)), *kernels(plan(other))}


def test_large_groups_and_quantised_caches_are_read(plan):
    assert any(name.endswith("rows32") for name in kernels(plan({**LLAMA, "num_key_value_heads": 1})))
    scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    assert kernels(plan({**LLAMA, "quantization_config": scheme})) == kernels(
        plan(LLAMA, options=["--with", "kv_dtype=fp8"])
    )


def test_with_adds_and_only_narrows(plan):
    options = ["--with", "dtype=fp16", "beams=true", "family=merge", "--only", "dtype=fp16"]
    names = kernels(plan(LLAMA, options=options))
    assert len(names) == 8 and "merge_sm90_portable" in names and "bf16" not in " ".join(names)


def families_of(names):
    return {name.split("_sm90")[0] for name in names}


def with_prefix(prefix, names):
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


DENSE_LATENT = {"prefill", "decode", "append_kv", "merge", "mla", "mla_schedule", "mla_cache"}
SPARSE_LATENT = DENSE_LATENT | {"indexer", "index_cache", "topk"}
V3 = {"model_type": "deepseek_v3", "torch_dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("fields", "expected", "formats"),
    [
        (saved("deepseek_v2", dtype="bfloat16"), DENSE_LATENT, {"same"}),
        ({**V3, "quantization_config": {"quant_method": "fp8"}}, DENSE_LATENT | {"gapped_gemm"}, {"same"}),
        (saved("deepseek_v32", dtype="bfloat16"), SPARSE_LATENT, {"same", "packed"}),
        ({**V3, "model_type": "deepseek_v32"}, SPARSE_LATENT, {"same", "packed"}),
        ({**V3, "index_topk": 2048, "torch_dtype": "float16"}, SPARSE_LATENT, {"same"}),
    ],
    ids=["v2", "v3", "v3.2", "v3.2 without layer_types", "fp16, which has no packed format"],
)
def test_deepseek_gets_the_latent_families(fields, expected, formats, plan):
    result = plan(fields)
    names = kernels(result)
    assert families_of(names) == expected and result.stderr == ""
    assert {
        re.search("kv_([a-z0-9]+)_latent512_rope64", name)[1] for name in with_prefix("mla_sm", names)
    } == formats
    assert all("_d192v128_" in name for name in with_prefix("prefill", names))


@pytest.mark.parametrize(
    ("fields", "rope_dim", "lacks"),
    [
        ({"model_type": "glm_moe_dsa", "layer_types": ["deepseek_sparse_attention"] * 2}, 64, []),
        (
            {
                "model_type": "glm5_next_text",
                "head_dim": 0,
                "layer_types": ["linear_attention", "deepseek_sparse_attention"],
            },
            0,
            ["layer 0 (linear attention)", "the pooling of index keys in layer 1"],
        ),
    ],
)
def test_glm_gets_the_sparse_latent_families(fields, rope_dim, lacks, plan):
    result = plan({**fields, "num_hidden_layers": 2, "dtype": "bfloat16"})
    names = kernels(result)
    assert families_of(names) == SPARSE_LATENT
    assert f"mla_sm90_hopper_bf16_kv_same_latent512_rope{rope_dim}" in names
    assert re.findall(r"cannot serve (.*)\.", result.stderr) == lacks


@pytest.mark.parametrize(("latent_dim", "rope_dim"), WIDTHS)
def test_each_latent_width_has_its_kernel(latent_dim, rope_dim, plan):
    names = kernels(plan({**V3, "kv_lora_rank": latent_dim, "qk_rope_head_dim": rope_dim}))
    assert with_prefix("mla_sm90_hopper_", names) == [f"bf16_kv_same_latent{latent_dim}_rope{rope_dim}"]


@pytest.mark.parametrize("dim", [32, 64, 96, 128])
def test_each_head_size_of_the_indexer_is_served(dim, plan):
    result = plan({**V3, "index_topk": 64, "index_head_dim": dim})
    assert families_of(kernels(result)) == SPARSE_LATENT and result.stderr == ""


def test_other_latent_widths_are_expanded_and_other_indexers_refused(plan):
    result = plan(saved("minicpm3"))
    assert families_of(kernels(result)) == {"prefill", "decode", "append_kv"}
    assert "256 + 32 channels has no kernels" in result.stderr
    result = plan({**V3, "index_topk": 64, "index_n_heads": 96})
    assert result.exit_code == 1 and "an indexer with 96 heads" in result.stderr


@pytest.mark.parametrize(
    ("config", "addition", "gaining"),
    [
        (V3, "kv_dtype=fp8", {"mla"}),
        (V3, "kv_dtype=packed", {"mla"}),
        (V3, "dtype=fp8", {"prefill", "decode"}),
        (LLAMA, "dtype=fp8", {"prefill", "decode"}),
        ({**V3, "index_topk": 2048}, "format=fp4", {"indexer"}),
        (LLAMA, "family=sample,decoder,beam_search,buffers", {"sample", "decoder", "beam_search", "buffers"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_with_reaches_the_families_that_know_the_value(config, addition, gaining, plan):
    before, after = set(kernels(plan(config))), set(kernels(plan(config, options=["--with", addition])))
    assert before < after and families_of(after - before) == gaining


def test_the_written_spec_gives_the_same_plan_and_replaces_no_other_file(plan, tmp_path):
    path = tmp_path / "spec.yaml"
    for config in (LLAMA, saved("gemma3")):
        derived = plan(config, options=["--write-spec", path])
        assert gen_kernels("plan", "--sm", "90", "--json", "--spec", path).stdout == derived.stdout != ""
    assert yaml.safe_load(path.read_text())["decode"][0]["matrix"]["head_dim"] == [256]
    path.write_text("mine")
    assert plan(LLAMA, options=["--write-spec", path]).exit_code == 1 and path.read_text() == "mine"


def test_a_full_disk_is_named_with_the_file(plan):
    result = plan(LLAMA, options=["--write-spec", "/dev/full"])
    assert (result.exit_code, result.stderr) == (1, "Error: /dev/full: No space left on device.\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_is_read_in_any_usual_encoding(encoding, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=1), encoding=encoding, newline="\r\n")
    assert len(kernels(gen_kernels("plan", "--sm", "90", "--json", "--model", tmp_path))) == 6


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (b'{\n"a": 1,,}', [], "0.json:2: this is not JSON"),
        (b"", [], "It is empty"),
        ({**LLAMA, "head_dim": [64]}, [], "a list with one for each layer"),
        (b"\x80\xfe weights", [], "not UTF-8"),
        (b"[" * 100_000, [], "not a model's config"),
        ([LLAMA], [], "not a model's config"),
        ({"bos_token_id": 1}, [], "num_attention_heads is missing"),
        ({**LLAMA, "num_attention_heads": 0}, [], "num_attention_heads is '0'. It must be a positive whole"),
        ({**LLAMA, "num_attention_heads": 7}, [], "7 heads do not divide hidden_size 2048"),
        ({**LLAMA, "text_config": 3}, [], "text_config is '3'. It must be an object"),
        (LLAMA, ["--model", "someone/model"], "hf download someone/model config.json"),
        (LLAMA, ["--spec", "default"], "Give --model or --spec"),
        (LLAMA, ["--with", "kv_type=fp8"], "Did you mean 'kv_dtype'?"),
        (LLAMA, ["--with", "kv_dtype=fp9"], "--with: 'fp9' is not a value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(config, options, message, plan):
    result = plan(config, options=options)
    assert result.exit_code == 1 and message in result.stderr


FIELD_NAMES = st.sampled_from(
    [
        "model_type",
        "head_dim",
        "hidden_size",
        "n_head",
        "num_hidden_layers",
        "layer_types",
        "sliding_window",
        "attn_config",
        "alibi",
        "text_config",
        "vision_config",
        "per_layer_config",
        "quantization_config",
        "kv_cache_scheme",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "kv_lora_rank",
        "index_topk",
        "index_n_heads",
        "compress_ratios",
        "hybrid_layer_pattern",
        "linear_attn_config",
        "kda_layers",
        "sparse_attention_config",
        "sparse_attention_freq",
        "dtype",
        "attn_layer_indices",
        "attn_layer_period",
        "block_types",
        "architectures",
        "encoder_attention_heads",
        "0",
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 70) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELD_NAMES, inner, max_size=3),
    max_leaves=5,
)


@given(st.dictionaries(FIELD_NAMES, VALUES, max_size=3))
def test_any_config_gives_servable_sizes_or_a_message(fields):
    try:
        model = read({**LLAMA, "num_hidden_layers": 2, **fields})
    except UserError as error:
        assert str(error).startswith("config.json")
    else:
        assert all(size in range(8, 513, 8) for attention in model.attention for size in attention.head_dim)
