"""gen-kernels --model: the linear layers of hybrid models."""

import re

import pytest
from tests.generator.spec.models.configs import LINEAR, LLAMA, families_of, kernels, read, saved

HYBRID = {**LLAMA, "num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"]}
GDN = {**HYBRID, "linear_key_head_dim": 96, "linear_value_head_dim": 192}
KDA = {**LLAMA, "num_hidden_layers": 3, "linear_attn_config": {"kda_layers": [1, 2], "head_dim": 64}}
MAMBA2 = {**LLAMA, "num_hidden_layers": 3, "hybrid_override_pattern": "MM*"}
MAMBA2 |= {"ssm_state_size": 136, "mamba_head_dim": 80}
SPLIT = {
    "mamba_d_state": 16,
    "mamba_n_groups": 1,
    "mamba_n_heads": 64,
    "mamba_d_head": "auto",
    "mamba_expand": 2,
}


def mixer_kernels(names):
    return {name.removeprefix("linear_sm90_hopper_") for name in names if name.startswith("linear_sm90_")}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (GDN, ("gdn", 96, 192, 4)),
        ({**GDN, "linear_conv_kernel_dim": 2}, ("gdn", 96, 192, 2)),
        ({"model_type": "olmo_hybrid", "hidden_size": 1920}, ("gdn", 48, 96, 4)),
        (KDA, ("kda", 64, 64, 4)),
        ({**HYBRID, "linear_head_dim": 32}, ("kda", 32, 32, 4)),
        ({**LLAMA, "layer_group_size": 4, "kda_lower_bound": -5, "head_dim": 48}, ("kda", 48, 48, 4)),
        (MAMBA2, ("mamba2", 136, 80, 4)),
        ({**HYBRID, **SPLIT}, ("mamba2", 16, 64, 4)),
        ({**LLAMA, **SPLIT, "mamba_d_ssm": 1024, "mamba_d_conv": 3}, ("mamba2", 16, 16, 3)),
        ({"n_layer": 2, "ssm_cfg": {"layer": "Mamba2", "d_state": 64}}, ("mamba2", 64, 64, 4)),
        (saved("mamba2"), ("mamba2", 128, 64, 4)),
        (saved("falcon_h1"), ("mamba2", 256, 8, 4)),
        (saved("zamba2"), ("mamba2", 64, 640, 4)),
    ],
)
def test_the_fields_decide_the_mixer(fields, expected):
    model = read(fields)
    assert model.mixers == [expected] and not any("cannot serve" in warning for warning in model.warnings)


@pytest.mark.parametrize(
    "fields",
    [
        {**GDN, "layer_types": ["full_attention"] * 3},
        {**GDN, "layer_types": ["mamba", "mamba", "full_attention"]},
        saved("jamba"),
        saved("zamba"),
    ],
)
def test_other_layers_get_no_mixer(fields):
    assert read(fields).mixers == []


def test_each_mixer_gets_its_own_kernel_and_the_shared_ones(plan):
    result = plan(GDN, {**KDA, "torch_dtype": "float16"}, MAMBA2)
    names = kernels(result)
    assert mixer_kernels(names) == {"bf16_gdn_k128", "fp16_kda_k128", "bf16_mamba2_k256"}
    assert families_of(names) >= LINEAR | {"prefill", "decode"} and result.stderr == ""


def test_a_model_without_attention(plan):
    names = kernels(plan(saved("mamba2"), options=("--with", "key_dim=256", "--only", "dtype=bf16")))
    assert families_of(names) == LINEAR and mixer_kernels(names) == {"bf16_mamba2_k128", "bf16_mamba2_k256"}


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({**GDN, "linear_key_head_dim": 256}, "Gated DeltaNet with keys of size 256; the largest is 128"),
        ({**GDN, "linear_value_head_dim": 100}, "Gated DeltaNet with values of size 100; sizes must be"),
        ({**HYBRID, "linear_head_dim": 60}, "Kimi Delta Attention with keys of size 60; sizes must be"),
        ({**MAMBA2, "ssm_state_size": 264}, "Mamba-2 with a state of size 264; the largest is 256"),
        ({**MAMBA2, "mamba_head_dim": 4}, "Mamba-2 with heads of size 4; sizes must be multiples of 8"),
    ],
)
def test_a_size_that_the_kernels_refuse_is_named(fields, why, plan):
    result = plan(fields)
    assert not families_of(kernels(result)) & LINEAR and f"cannot serve layers 0-1 ({why}" in result.stderr


def test_a_wide_convolution_is_named_and_the_rest_built(plan):
    result = plan({**GDN, "linear_conv_kernel_dim": 5})
    assert families_of(kernels(result)) & LINEAR == LINEAR - {"causal_conv"}
    assert re.findall(r"cannot serve (.*)\.", result.stderr) == ["the convolution of width 5 in layers 0-1"]


def test_a_wrong_field_is_named(plan):
    result = plan({**MAMBA2, "ssm_state_size": "large"})
    assert result.exit_code == 1 and "ssm_state_size" in result.stderr
