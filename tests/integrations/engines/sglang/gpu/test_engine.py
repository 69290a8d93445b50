"""SGLang on a GPU, with graphs on. Each test starts its own engine, which takes little memory."""

import concurrent.futures
import dataclasses

import pytest
from tests.integrations.engines import models, processes
from tests.integrations.engines.sglang import cases

pytestmark = [pytest.mark.engine, pytest.mark.timeout(processes.SECONDS + 60)]

# SGLang's defaults: the scheduler runs ahead of the GPU, and prompts replay graphs that break at attention.
OVERLAP = {"disable_overlap_schedule": False}
PREFILL_GRAPHS = {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [16, 64]}
NGRAM = {
    "speculative_algorithm": "NGRAM",
    "speculative_num_draft_tokens": 6,
    "speculative_ngram_max_bfs_breadth": 2,
}
NO_GRAPHS = {"disable_decode_cuda_graph": True}
CASES = cases.CASES | cases.FURTHER_CASES
CASES |= {
    "tree": CASES["tree"].but(**OVERLAP),
    # Only on a GPU do these drafts come with a mask that spans the prefix too.
    "ngram": cases.Case("gemma2", ["paged_attention TARGET_VERIFY"], NGRAM),
}
# A replay cannot allocate, so these attend outside graphs: the first for prompts, the others always.
EAGER_CASES = {
    "gemma2": CASES.pop("gemma2").but(**OVERLAP, **PREFILL_GRAPHS),
    "tree": cases.CASES["tree"].but(**NO_GRAPHS),
    "kimi": CASES.pop("kimi").but(**NO_GRAPHS),
}


def run(request, folder):
    return cases.run({"case": request}, folder, "cuda")["case"]


@pytest.mark.parametrize("name", CASES)
def test_answers_match_transformers(cuda, tmp_path, name):
    request = cases.request_for(CASES[name], tmp_path / "model", "cuda")
    cases.check(CASES[name], run(request, tmp_path), "cuda")


@pytest.mark.parametrize("name", EAGER_CASES)
def test_a_step_allocates_only_the_results_for_which_sglang_has_no_place(cuda, tmp_path, name):
    reply = run(cases.request_for(EAGER_CASES[name], tmp_path / "model", "cuda"), tmp_path)
    cases.check(EAGER_CASES[name], reply, "cuda")
    methods = "forward_extend", "init_forward_metadata_in_graph", "init_forward_metadata_out_graph"
    assert set(reply["allocations"]) == {f"{method}: 0" for method in methods}


def test_prompts_and_decode_steps_share_a_batch(cuda, tmp_path):
    cases.check_mixed(run(cases.request_for(cases.MIXED, tmp_path / "model", "cuda"), tmp_path), "cuda")


@pytest.mark.parametrize("fp8", [cases.FP8, cases.E5M2], ids=["e4m3", "e5m2"])
def test_an_fp8_cache_loses_at_most_twice_what_it_does_with_sglangs_own_back_end(cuda, tmp_path, fp8):
    pair = {"ours": fp8, "own": fp8.but(attention_backend="triton")}
    requests = [cases.request_for(case, tmp_path / name / "model", "cuda") for name, case in pair.items()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ours, own = pool.map(run, requests, [tmp_path / name for name in pair])
    cases.assert_served_by_attngen(fp8, ours, "cuda")
    assert cases.error_of(fp8, ours) <= 2 * cases.error_of(fp8, own)
    cases.assert_quiet(ours)


def test_a_bad_page_is_logged_by_name_and_later_requests_are_served(cuda, tmp_path):
    case = dataclasses.replace(cases.CASES["llama"], variables={"SPOILED_PROMPT_LENGTH": "5"})
    request = cases.request_for(case, tmp_path / "model", "cuda")
    request["rounds"].insert(0, {"prompts": models.prompts(5, seed=2), "tokens": 2, "has_logprobs": False})
    reply = run(request, tmp_path)
    assert "attngen: page_table must name pages of the cache, got -7" in reply["log"], reply["log"][-4000:]
    later = reply["log"].rpartition("results are not valid")[2]
    cases.check(case, reply | {"answers": reply["answers"][1:], "log": later}, "cuda")
