"""vLLM on the kernels, with CUDA graphs. `-k "not extra"` leaves each main kind of model and setting."""

import pytest
from tests.integrations.engines.vllm import cases
from tests.integrations.engines.vllm.cases import SIZES, graphs

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

LENGTHS, TOKENS = (7, 1, 100, 700, 33), 12
FULL, DECODES, FP8 = graphs("FULL"), graphs("FULL_DECODE_ONLY"), {"kv_cache_dtype": "fp8"}
INVARIANT = {"variables": {"VLLM_BATCH_INVARIANT": "1"}}
# With the longest prompt as their prefix, enough for the library to share it, and room for all to start soon.
SHARING = {"sharers": 32, "max_num_batched_tokens": 512}
GENERIC_MODEL = {"hf_overrides": {"architectures": ["DeepseekV3ForCausalLM"]}}
CASES = {
    "llama": ("llama", FULL | SHARING | {"layers": "ordinary"}),
    "llama-compiled": ("llama", SHARING | {"compilation_config": SIZES}),
    "qwen3-compiled": ("qwen3", {"compilation_config": SIZES}),
    "llama-drafts": ("llama", DECODES | SHARING | {"drafts": 2}),
    "extra-llama-eagle-e5m2": ("llama", DECODES | {"drafts": 2, "eagle": True, "kv_cache_dtype": "fp8_e5m2"}),
    "llama-fp8": ("llama", FULL | FP8),
    "gemma": ("gemma2", FULL | {"block_size": 32, "variables": {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}}),
    "extra-gemma-4": ("gemma4_text", FULL | {"block_size": 16}),
    "gpt-oss": ("gpt_oss", FULL | {"block_size": 16}),
    "extra-alibi-invariant": ("bloom", FULL | INVARIANT),
    # vLLM gives an encoder no full graph, only those of the compiled mode.
    "encoder": ("bert", {"compilation_config": {"cudagraph_capture_sizes": [1024]}}),
    "deepseek-v3-drafts": ("deepseek_v3", DECODES | {"drafts": 2}),
    "extra-deepseek-v3-invariant": ("deepseek_v3", DECODES | INVARIANT | {"layers": "latent"}),
    "kimi-fp8": ("kimi_k2", DECODES | FP8),
    "deepseek-v3.2-drafts": ("deepseek_v32", DECODES | {"drafts": 2}),
    "extra-deepseek-v3.2-invariant": ("deepseek_v32", DECODES | INVARIANT),
    "extra-deepseek-v3.2-generic-packed": (
        "deepseek_v32",
        DECODES | GENERIC_MODEL | {"kv_cache_dtype": "fp8_ds_mla"},
    ),
}
# vLLM's own back ends. Those for MLA's prompts need kernels that may be absent, so there it is attngen's.
OWN_FP8 = {
    "llama-fp8": {"attention_backend": "TRITON_ATTN"},
    "kimi-fp8": {
        "attention_backend": "TRITON_MLA",
        "attention_config": {"mla_prefill_backend": "ATTNGEN"},
    },
}


def engines(name, folder):
    asked = {name: (case := cases.case(CASES[name][0], folder, LENGTHS, TOKENS, **CASES[name][1]))}
    if name in OWN_FP8:
        asked[f"{name}-own"] = case | {"settings": case["settings"] | OWN_FP8[name] | graphs("NONE")}
    return asked


@pytest.mark.parametrize("name", CASES)
def test_a_random_model_matches_transformers(served, name):
    case, reply = served(name)
    cases.assert_matches_transformers(case, reply)
    assert reply["replays"]


@pytest.mark.parametrize("name", CASES)
def test_a_step_allocates_nothing_in_attngen_s_layers(served, name):
    cases.assert_nothing_was_allocated(served(name)[1])


@pytest.mark.parametrize("name", OWN_FP8)
def test_an_fp8_cache_has_at_most_twice_the_error_of_vllm_s_own(served, name):
    assert cases.error_of(*served(name)) <= 2 * cases.error_of(*served(f"{name}-own"))


@pytest.mark.parametrize("name", ["llama", "extra-deepseek-v3-invariant"])
def test_layers_that_need_other_inputs_than_tokens(served, name):
    cases.assert_layer_checks_pass(served(name)[1])
