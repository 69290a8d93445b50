"""SGLang on the CPU. One process imports it, and starts it for every case of this file."""

import contextlib
from pathlib import Path

import pytest
import transformers
from tests.integrations.engines import processes
from tests.integrations.engines.sglang import cases, hybrids, sparse_cases
from tests.support import real_model

pytestmark = pytest.mark.engine

LLAMA = cases.CASES["llama"]
# Each with what its error must say.
REFUSED = {
    "e5m2 rows": (
        cases.CASES["deepseek_v3"].but(kv_cache_dtype="fp8_e5m2"),
        "attngen does not serve --kv-cache-dtype fp8_e5m2 with MLA",
    ),
    "draft window": (
        cases.FURTHER_CASES["eagle"].but(speculative_draft_window_size=16),
        "attngen does not serve --speculative-draft-window-size",
    ),
    "page size": (LLAMA.but(page_size=48), "attngen does not serve --page-size 48"),
    "cached encoder": (cases.CASES["bert"].but(disable_radix_cache=False), "needs --disable-radix-cache"),
    "no kernel": (cases.Case("llama", [], variables={"PLANNED_SM": "80"}), "gen-kernels"),
}
# Each with the reason that the log must give.
DECLINED = {
    "named": (
        hybrids.GDN.but(linear_attn_decode_backend="triton"),
        "--linear-attn-decode-backend names them",
    ),
    "wide convolution": (hybrids.Hybrid("nemotron_h", config={"conv_kernel": 5}), "attngen cannot serve"),
}
SPARSE = "deepseek_v4", "deepseek_v41", "minimax_m3"
QUESTIONS = ["What is the capital of France?", "Count from one to ten."]
TOKENS = 7


def ask_trained_model(folder):
    tokenizer, _ = real_model.load()
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    request = cases.request_for(LLAMA, folder, "cpu")
    config = transformers.utils.cached_file(real_model.NAME, "config.json")
    request["arguments"]["model_path"] = str(Path(config).parent)
    return request | {"rounds": [{"prompts": prompts, "tokens": TOKENS, "has_logprobs": False}]}


@pytest.fixture(scope="module")
def replies(tmp_path_factory, library_dir):
    processes.folders_of("sglang")
    folder = tmp_path_factory.mktemp("sglang")
    wanted = cases.CASES | {name: case for name, (case, _) in REFUSED.items()}
    wanted |= {
        "mixed": cases.MIXED,
        "sharded": cases.SHARDED,
        "fp8": cases.FP8,
        "own fp8": cases.FP8.but(attention_backend="torch_native"),
    }
    requests = {
        name: cases.request_for(case, folder / "models" / name, "cpu") for name, case in wanted.items()
    }
    linear = (
        hybrids.CASES | {"mixed linear": hybrids.MIXED} | {name: case for name, (case, _) in DECLINED.items()}
    )
    for name, case in linear.items():
        requests[name] = hybrids.request_for(case, folder / "models" / name, "cpu")
        requests[name] |= {"rounds": []} if name in DECLINED else {}
    for name in SPARSE:
        requests[name] = sparse_cases.request_for(sparse_cases.CASES[name], folder / "models" / name, "cpu")
    with contextlib.suppress(pytest.skip.Exception):  # which its own test does
        requests["trained"] = ask_trained_model(folder / "models/trained")
    return cases.run(requests, folder, "cpu")


@pytest.mark.parametrize("name", cases.CASES)
def test_answers_match_transformers(replies, name):
    cases.check(cases.CASES[name], replies[name], "cpu")


@pytest.mark.parametrize("name", hybrids.CASES)
def test_hybrid_models_match_transformers(replies, name):
    hybrids.check(hybrids.CASES[name], replies[name], "cpu")


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_models_match_transformers(replies, name):
    sparse_cases.check(sparse_cases.CASES[name], replies[name], "cpu")


def test_prompts_and_decode_steps_share_a_call_of_a_linear_layer(replies):
    hybrids.check_mixed(replies["mixed linear"], "cpu")


@pytest.mark.parametrize("name", DECLINED)
def test_linear_layers_keep_sglangs_kernels_and_the_log_says_why(replies, name):
    assert f"the linear layers keep SGLang's kernels, because {DECLINED[name][1]}" in replies[name]["log"]
    (backend,) = (line for line in replies[name]["calls"] if line.startswith("linear layers in "))
    assert backend.startswith("linear layers in sglang.")


def test_two_ranks_merge_their_shares_of_the_keys_by_the_lse(replies):
    cases.check(cases.SHARDED, replies["sharded"], "cpu")


def test_prompts_and_decode_steps_share_a_batch(replies):
    cases.check_mixed(replies["mixed"], "cpu")


def test_an_fp8_cache_loses_at_most_twice_what_it_does_with_sglangs_own_back_end(replies):
    cases.assert_served_by_attngen(cases.FP8, replies["fp8"], "cpu")
    assert cases.error_of(cases.FP8, replies["fp8"]) <= 2 * cases.error_of(cases.FP8, replies["own fp8"])


def test_a_trained_model_gives_transformers_tokens(replies):
    tokenizer, model = real_model.load()
    model.set_attn_implementation("eager")
    texts = []
    for question, answer in zip(QUESTIONS, cases.answers_of(replies["trained"]), strict=True):
        chat = [{"role": "user", "content": question}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected = model.generate(**given, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
        assert answer["tokens"] == expected[0, -TOKENS:].tolist()
        texts.append(tokenizer.decode(answer["tokens"]))
    assert "Paris" in texts[0]
    kinds = [call.partition(":")[0] for call in replies["trained"]["calls"]]
    expected = [
        f"{name} {mode}" for name in ("append_kv", "paged_attention") for mode in ("EXTEND", "DECODE")
    ]
    assert sorted(kinds) == sorted(expected * model.config.num_hidden_layers)


@pytest.mark.parametrize("name", REFUSED)
def test_start_up_refuses_by_name(replies, name):
    assert "answers" not in replies[name]
    assert REFUSED[name][1] in replies[name]["log"]
    assert "Prefill batch" not in replies[name]["log"]


def test_the_command_line_takes_the_name(replies):
    roles = ("", "prefill-", "decode-", "mm-")
    assert {f"--{role}attention-backend" for role in roles} <= set(replies["llama"]["flags"])


def test_the_entry_point_does_not_import_attngen(replies):
    assert not replies["own fp8"]["is_loaded_unasked"]
    assert not replies["own fp8"]["calls"]
