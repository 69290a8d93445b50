"""vLLM on the CPU, with the reference in the kernels' place. One process serves every case."""

import contextlib

import huggingface_hub
import pytest
import torch
from tests.integrations.engines import processes
from tests.integrations.engines.vllm import cases, hybrids, sparse_cases
from tests.support import real_model

pytestmark = pytest.mark.engine

LENGTHS = (5, 1, 90, 33)
TWO_RANKS = {
    "tensor_parallel_size": 2,
    "decode_context_parallel_size": 2,
    "distributed_executor_backend": "mp",
    "block_size": 16,
    "max_num_batched_tokens": 24,
    "lengths": (3, 34),  # vLLM joins the ranks' results in a kernel that is slow to interpret
}
SHARING = {"sharers": 8, "lengths": (5, 1, 260, 33), "max_model_len": 512}
CASES = {
    "context-parallel": ("llama", TWO_RANKS),  # first, since it forks
    "llama-drafts": ("llama", {"drafts": 2, "layers": "ordinary"}),
    "llama-fp8": ("llama", {"kv_cache_dtype": "fp8"}),
    "gemma": ("gemma2", {"block_size": 32, "variables": {"VLLM_KV_CACHE_LAYOUT": "BLHNC"}}),
    "qwen3": ("qwen3", {}),
    "gpt-oss": ("gpt_oss", SHARING | {"block_size": 16}),
    "alibi-invariant": ("bloom", {"variables": {"VLLM_BATCH_INVARIANT": "1"}}),
    "encoder": ("bert", {}),
    "deepseek-v3-drafts": ("deepseek_v3", SHARING | {"drafts": 2}),
    "deepseek-v3.2-invariant": ("deepseek_v32", {"variables": {"VLLM_BATCH_INVARIANT": "1"}}),
}
# Blocks have 128 tokens, and the long prompt's second chunk ends past one, where it leaves a checkpoint.
BLOCKS = {"lengths": (5, 1, 270), "max_model_len": 384, "max_num_batched_tokens": 192}
HYBRIDS = {
    "qwen3.5-drafts": ("qwen3_5_text", BLOCKS | {"tokens": 6, "drafts": 2, "layers": "linear"}),
    "kimi-linear": ("kimi_linear", BLOCKS | {"tokens": 2}),
    "nemotron-h": ("nemotron_h", BLOCKS | {"tokens": 2}),
    "olmo-hybrid": ("olmo_hybrid", {"lengths": (1, 70), "tokens": 2, "enable_prefix_caching": False}),
}
# Decodes cross the ends of a heavily compressed group and of a block, and chunks end within groups.
LONG = {"lengths": (5, 1, 30, 47, 126, 510), "max_model_len": 640, "max_num_batched_tokens": 203}
SPARSE = {
    "deepseek-v4": ("deepseek_v4", LONG | {"tokens": 4, "layers": "windows"}),
    "deepseek-v4.1": ("deepseek_v41", LONG | {"tokens": 4}),
    "minimax-m3": ("minimax_m3", LONG | {"tokens": 5}),
}
QUESTION = "What is the capital of France?"
ANSWER_TOKENS = 7


def trained_case():
    tokenizer, _ = real_model.load()
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    weights = huggingface_hub.try_to_load_from_cache(real_model.NAME, "model.safetensors")
    folder = weights.rpartition("/")[0]
    return {"model": folder, "rounds": [[prompt]], "tokens": ANSWER_TOKENS, "logprobs": False}


@pytest.fixture(scope="module")
def served(tmp_path_factory, library_dir):
    processes.folders_of("vllm")
    folder = tmp_path_factory.mktemp("vllm")
    asked = {
        name: cases.case(
            kind, folder, tokens=6 if "drafts" in options else 3, **{"lengths": LENGTHS} | options
        )
        for name, (kind, options) in CASES.items()
    }
    asked |= {name: hybrids.case(kind, folder, **options) for name, (kind, options) in HYBRIDS.items()}
    asked |= {name: sparse_cases.case(kind, folder, **options) for name, (kind, options) in SPARSE.items()}
    with contextlib.suppress(pytest.skip.Exception):  # its own test then skips
        asked["trained"] = trained_case()
    return asked, cases.serve(asked, folder / "run", "cpu")


@pytest.mark.parametrize("name", CASES)
def test_a_random_model_matches_transformers(served, name):
    asked, replies = served
    cases.assert_matches_transformers(asked[name], replies[name])


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_model_matches_transformers(served, name):
    asked, replies = served
    hybrids.assert_matches_transformers(asked[name], replies[name])


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_model_matches_transformers(served, name):
    asked, replies = served
    sparse_cases.assert_matches_transformers(asked[name], replies[name])


@pytest.mark.parametrize("name", CASES | HYBRIDS | SPARSE)
def test_every_call_is_given_a_workspace(served, name):
    cases.assert_nothing_was_allocated(served[1][name])


def test_layers_that_need_other_inputs_than_tokens(served):
    cases.assert_layer_checks_pass(served[1]["llama-drafts"])


def test_a_window_for_drafts_that_see_one_another(served):
    cases.assert_layer_checks_pass(served[1]["deepseek-v4"])


def test_linear_layers_without_a_model(served):
    cases.assert_layer_checks_pass(served[1]["qwen3.5-drafts"])


def test_a_trained_model_gives_transformers_tokens(served):
    tokenizer, model = real_model.load()
    model.set_attn_implementation("eager")
    asked, replies = served
    prompt, reply = torch.tensor(asked["trained"]["rounds"][0]), cases.succeeded(replies["trained"])
    expected = model.generate(prompt, max_new_tokens=ANSWER_TOKENS, do_sample=False)[:, prompt.shape[1] :]
    assert reply["answers"] == expected.tolist()
    assert "Paris" in tokenizer.decode(expected[0])
    assert len(reply["calls"]["paged_attention"]) == model.config.num_hidden_layers


def test_loading_the_plug_in_imports_nothing_of_attngen(served):
    assert not served[1]["imported_unasked"]
