"""Starts SGLang on a GPU, with graphs on. Each test has its own engine, which takes little memory."""

import concurrent.futures

import pytest
from tests.integrations.engines import processes
from tests.integrations.engines.sglang import cases

MARKS = [pytest.mark.engine, pytest.mark.timeout(processes.SECONDS + 60)]

# SGLang's defaults: the scheduler runs ahead of the GPU, and prompts replay graphs that break at attention.
OVERLAP = {"disable_overlap_schedule": False}
PREFILL_GRAPHS = {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [16, 64]}
NO_GRAPHS = {"disable_decode_cuda_graph": True}


def run(request, folder):
    return cases.run({"case": request}, folder, "cuda")["case"]


def check(case, folder, kind=cases):
    reply = run(kind.request_for(case, folder / "model", "cuda"), folder)
    kind.check(case, reply, "cuda")
    return reply


def check_fp8_against_sglangs_own_back_end(fp8, folder):
    pair = {"ours": fp8, "own": fp8.but(attention_backend="triton", **NO_GRAPHS)}
    requests = [cases.request_for(case, folder / name / "model", "cuda") for name, case in pair.items()]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ours, own = pool.map(run, requests, [folder / name for name in pair])
    cases.assert_served_by_attngen(fp8, ours, "cuda")
    assert cases.error_of(fp8, ours) <= 2 * cases.error_of(fp8, own)
    cases.assert_quiet(ours)
