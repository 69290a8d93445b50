"""gen-kernels --model: the files that it reads and writes, and bad input."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tests.generator.spec.models.configs import (
    LLAMA,
    kernels,
    read,
    saved,
)
from tests.support.generator_helpers import gen_kernels

from attngen_families.errors import UserError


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
    assert len(kernels(gen_kernels("plan", "--sm", "90", "--json", "--model", tmp_path))) == 8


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
