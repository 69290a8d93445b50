"""vLLM's linear layers on the kernels, with CUDA graphs and prefix caching: one engine for each mixer."""

import pytest
from tests.integrations.engines.vllm import cases, hybrids

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

LENGTHS, TOKENS = (7, 1, 100, 700, 33), 12
CASES = {
    # With this drafter, checkpoints fall on multiples of 256. The long prompt's last chunk crosses one.
    "qwen3.5-drafts": (
        "qwen3_5_text",
        cases.graphs("FULL_DECODE_ONLY") | {"lengths": (7, 1, 100, 530, 33), "drafts": 2, "layers": "linear"},
    ),
    # vLLM's default for this model: full graphs for decodes, and broken ones around the layers for prompts.
    "kimi-linear-drafts": ("kimi_linear", {"compilation_config": cases.SIZES, "drafts": 2}),
    # With full graphs for prompts and their checkpoints too. Only the first step is too large for one.
    "nemotron-h-compiled": (
        "nemotron_h",
        {"compilation_config": {"cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 4, 8, 96, 224]}},
    ),
}


def engines(name, folder):
    kind, options = CASES[name]
    return {name: hybrids.case(kind, folder, tokens=TOKENS, **{"lengths": LENGTHS} | options)}


@pytest.mark.parametrize("name", CASES)
def test_a_hybrid_model_matches_transformers(served, name):
    case, reply = served(name)
    hybrids.assert_matches_transformers(case, reply)
    assert reply["replays"]


@pytest.mark.parametrize("name", CASES)
def test_a_step_allocates_and_compiles_nothing_in_linear_layers(served, name):
    cases.assert_nothing_was_allocated(reply := served(name)[1])
    assert not reply["linear_triton_kernels"]


@pytest.mark.parametrize("name", ["qwen3.5-drafts"])
def test_linear_layers_without_a_model(served, name):
    cases.assert_layer_checks_pass(served(name)[1])
