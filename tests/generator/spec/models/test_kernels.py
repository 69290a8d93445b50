"""gen-kernels --model: which kernels a model gets, and what --with adds."""

import json
import re

import pytest
from tests.generator.spec.models.configs import COMPRESSING, LINEAR, LLAMA, V3, families_of, kernels, saved
from tests.support.generator_helpers import gen_kernels

from attngen_generator.spec.models.latent import WIDTHS


def test_a_model_takes_eight_kernels_and_models_share_them(plan):
    assert kernels(plan(LLAMA, {**LLAMA, "sliding_window": 9}, {**LLAMA, "head_dim": 48})) == [
        "agenda_sm90_portable",
        "append_kv_sm90_portable_bf16",
        "decode_sm90_portable_d64_bf16_kv_same_rows16",
        "decode_sm90_portable_d64_bf16_kv_same_rows16_patterns",
        "prefill_sm90_hopper_tma_d64_bf16_kv_same_no_alibi_no_softcapping",
        "prefill_sm90_hopper_tma_d64_bf16_kv_same_patterns",
        "prefill_sm90_hopper_gather_d64_bf16_kv_same_no_alibi_no_softcapping_lean",
        "shared_prefixes_sm90_portable",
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
    assert len(names) == 10 and "merge_sm90_portable" in names and "bf16" not in " ".join(names)


def with_prefix(prefix, names):
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


DECODER = {"prefill", "decode", "agenda", "shared_prefixes", "append_kv"}
DENSE_LATENT = DECODER | {"merge", "mla", "mla_schedule", "mla_cache"}
SPARSE_LATENT = DENSE_LATENT | {"indexer", "index_cache", "topk"}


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
    ("fields", "rope_dim", "more"),
    [
        ({"model_type": "glm_moe_dsa", "layer_types": ["deepseek_sparse_attention"] * 2}, 64, set()),
        (
            {
                "model_type": "glm5_next_text",
                "head_dim": 0,
                "layer_types": ["linear_attention", "deepseek_sparse_attention"],
            },
            0,
            LINEAR | {"compress_kv"},
        ),
    ],
)
def test_glm_gets_the_sparse_latent_families(fields, rope_dim, more, plan):
    result = plan({**fields, "num_hidden_layers": 2, "dtype": "bfloat16"})
    names = kernels(result)
    assert families_of(names) == SPARSE_LATENT | more and result.stderr == ""
    assert f"mla_sm90_hopper_bf16_kv_same_latent512_rope{rope_dim}" in names


@pytest.mark.parametrize(
    ("fields", "formats"),
    [
        (COMPRESSING, ["same", "packed_v4"]),
        (
            {
                **COMPRESSING,
                "model_type": "deepseek_v41",
                "num_key_value_heads": 1,
                "kv_source_layer_ids": [2],
            },
            ["same", "packed_v4", "packed_v41"],
        ),
    ],
)
def test_compressed_layers_get_pooling_and_sparse_mla(fields, formats, plan):
    result = plan(fields)
    names = kernels(result)
    assert families_of(names) == {
        "append_kv",
        "gated_norm",
        "mla",
        "mla_cache",
        "compress_kv",
        "indexer",
        "index_cache",
        "topk",
    }
    assert with_prefix("mla_sm90_hopper_bf16_kv_", names) == [f"{name}_latent512_rope0" for name in formats]
    assert result.stderr == ""


@pytest.mark.parametrize(
    "fields",
    [
        {
            "model_type": "minimax_m3",
            "sparse_attention_config": {"sparse_attention_freq": [0, 1], "sparse_block_size": 4},
        },
        {"model_type": "minimax_m3_vl_text", "layer_types": ["full_attention", "indexed_attention"]},
    ],
)
def test_block_sparse_layers_get_a_scorer_and_lists_of_blocks(fields, plan):
    fields = {**fields, "num_hidden_layers": 2, "dtype": "bfloat16"}
    result = plan(fields)
    assert (
        families_of(kernels(result)) == DECODER | {"query_lists", "topk", "compress_kv", "gated_norm"}
        and result.stderr == ""
    )
    assert with_prefix("decode", kernels(plan(fields, options=["--only", "key_blocks=true"])))


@pytest.mark.parametrize(("latent_dim", "rope_dim"), WIDTHS)
def test_each_latent_width_has_its_kernel(latent_dim, rope_dim, plan):
    names = kernels(plan({**V3, "kv_lora_rank": latent_dim, "qk_rope_head_dim": rope_dim}))
    assert with_prefix("mla_sm90_hopper_", names) == [f"bf16_kv_same_latent{latent_dim}_rope{rope_dim}"]


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
def test_each_head_size_of_the_indexer_is_served(dim, plan):
    result = plan({**V3, "index_topk": 64, "index_head_dim": dim})
    assert families_of(kernels(result)) == SPARSE_LATENT and result.stderr == ""


def test_other_latent_widths_are_expanded_and_other_indexers_refused(plan):
    result = plan(saved("minicpm3"))
    assert families_of(kernels(result)) == DECODER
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


def test_the_plan_names_each_kind_of_layer_with_its_kernels(tmp_path):
    kinds = ["full_attention", "linear_attention", "indexed_attention", "full_attention"]
    fields = {
        "model_type": "minimax_m3_vl_text",
        "num_hidden_layers": 4,
        "layer_types": kinds,
        "dtype": "bfloat16",
    }
    (path := tmp_path / "config.json").write_text(
        json.dumps(fields | {"linear_key_head_dim": 128, "linear_value_head_dim": 128})
    )
    _, *sections = gen_kernels("plan", "--sm", "90", "--model", path).stdout.split(f"{path}: ")
    found = {title: families_of(" ".join(names).split()) for title, *names in map(str.splitlines, sections)}
    assert found == {
        "layers 0, 3 (full attention)": DECODER,
        "layer 2 (sparse attention over blocks of keys)": DECODER
        | {"query_lists", "topk", "compress_kv", "gated_norm"},
        "layer 1 (the mixer gdn)": LINEAR,
    }
