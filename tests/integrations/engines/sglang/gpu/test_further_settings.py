"""On a GPU, the models and settings beyond the main ones."""

import dataclasses

import pytest
from tests.integrations.engines import models
from tests.integrations.engines.sglang import cases
from tests.integrations.engines.sglang.gpu import engines
from tests.integrations.engines.sglang.gpu.engines import NO_GRAPHS, OVERLAP, PREFILL_GRAPHS, run

pytestmark = engines.MARKS

NGRAM = {
    "speculative_algorithm": "NGRAM",
    "speculative_num_draft_tokens": 6,
    "speculative_ngram_max_bfs_breadth": 2,
}
CASES = {
    name: case for name, case in cases.CASES.items() if name not in cases.MAIN_NAMES
} | cases.FURTHER_CASES
# Only on a GPU do these drafts come with a mask that spans the prefix too.
CASES["ngram"] = cases.Case("gemma2", ["paged_attention TARGET_VERIFY"], NGRAM)
# A replay cannot allocate, so these attend outside graphs: the first for prompts, the others always.
EAGER_CASES = {
    "gemma2": cases.CASES["gemma2"].but(**OVERLAP, **PREFILL_GRAPHS),
    "tree": cases.CASES["tree"].but(**NO_GRAPHS),
    "kimi": CASES.pop("kimi").but(**NO_GRAPHS),
}


@pytest.mark.parametrize("name", CASES)
def test_answers_match_transformers(cuda, tmp_path, name):
    engines.check(CASES[name], tmp_path)


@pytest.mark.parametrize("name", EAGER_CASES)
def test_a_step_allocates_only_the_results_for_which_sglang_has_no_place(cuda, tmp_path, name):
    reply = engines.check(EAGER_CASES[name], tmp_path)
    methods = "forward_extend", "init_forward_metadata_in_graph", "init_forward_metadata_out_graph"
    assert set(reply["allocations"]) == {f"{method}: 0" for method in methods}


def test_prompts_and_decode_steps_share_a_batch(cuda, tmp_path):
    cases.check_mixed(run(cases.request_for(cases.MIXED, tmp_path / "model", "cuda"), tmp_path), "cuda")


def test_an_e5m2_cache_loses_at_most_twice_what_it_does_with_sglangs_own_back_end(cuda, tmp_path):
    engines.check_fp8_against_sglangs_own_back_end(cases.E5M2, tmp_path)


def test_a_bad_page_is_logged_by_name_and_later_requests_are_served(cuda, tmp_path):
    case = dataclasses.replace(cases.CASES["llama"], variables={"SPOILED_PROMPT_LENGTH": "5"})
    request = cases.request_for(case, tmp_path / "model", "cuda")
    request["rounds"].insert(0, {"prompts": models.prompts(5, seed=2), "tokens": 2, "has_logprobs": False})
    reply = run(request, tmp_path)
    assert "attngen: page_table must name pages of the cache, got -7" in reply["log"], reply["log"][-4000:]
    later = reply["log"].rpartition("results are not valid")[2]
    cases.check(case, reply | {"answers": reply["answers"][1:], "log": later}, "cuda")
