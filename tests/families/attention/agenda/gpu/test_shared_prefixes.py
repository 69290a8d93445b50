"""Decode steps that start with the same pages."""

import random

import pytest
import torch
from tests.support.bad_values import assert_reported, reports_of

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import compare, verify

ONE_GROUP = Case(((1, 4097), (1, 4400), (1, 9000)), repeat=7, shared_keys=(4096,) * 3, layout="q_paged_kv")
GROUPS = ONE_GROUP.but(
    lengths=((1, 5000), (3, 2100), (2, 300), (4, 4900), (0, 0)),
    shared_keys=(4800, 2064, 0, 4800, 0),
    ragged_q=True,
)

CASES = {
    "one group": ONE_GROUP,
    "several, with drafts": GROUPS.but(return_softmax="lse", sinks=True),
    "many tiles": ONE_GROUP.but(repeat=50, heads=32, kv_heads=4, dim=64),
    "pairs": ONE_GROUP.but(
        lengths=tuple((1, 1100 + 16 * i) for i in range(40)),
        repeat=2,
        shared_keys=tuple(1024 + 16 * i for i in range(40)),
    ),
    "beside prompts": GROUPS.but(
        lengths=((1, 5000), (200, 2400), (2, 300), (90, 4900), (1, 6000)),
        shared_keys=(4800, 2064, 0, 4800, 4800),
    ),
    "trees": GROUPS.but(tree_words=1, dtype="fp16", return_softmax="stats"),
    "a window that some outgrow": ONE_GROUP.but(window=(4500, 0), softcap=30.0),
    "pages of 1": ONE_GROUP.but(page_size=1, shared_keys=(4091,) * 3, strided=True),
    "an fp8 cache and output": GROUPS.but(kv_dtype="fp8", cache_scales="head", out_dtype="fp8"),
    "nvfp4": GROUPS.but(kv_dtype="nvfp4", cache_scales="one", out_dtype="nvfp4", repeat=20),
    "fp8 queries": GROUPS.but(dtype="fp8", q_scales="head", cache_scales="one"),
    "size 80, and a ratio of 7": GROUPS.but(dim=80, heads=14),
    "size 256": ONE_GROUP.but(dim=256),
    "portable": GROUPS.but(backend="portable"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_shared_prefix_changes_only_the_rounding(cuda, name):
    call = Call(CASES[name], cuda)
    assert call.explain()[0].startswith("shared_prefixes")
    out, _ = verify(call)
    first = out.clone().view(torch.uint8)
    assert torch.equal(call.run()[0].view(torch.uint8), first)
    assert not torch.equal(call.run(shared_prefixes=None)[0].view(torch.uint8), first)


def test_any_claims_give_the_right_result(cuda):
    call, rng = Call(GROUPS, cuda), random.Random(0)
    claims = call.options["shared_prefixes"]
    for _ in range(12):
        groups, keys = (
            rng.sample(values, 2)
            for values in ([0, 1, 34, 35, -1, 2**31 - 1], [256, 2064, 4800, 4999, -7, 2**31 - 1])
        )
        claims.copy_(torch.tensor([[rng.choice(groups), rng.choice(keys)] for _ in claims]))
        results, reports = reports_of(call.run_guarded)
        assert not reports
        compare(call, *results)


@pytest.mark.parametrize("victim", [0, 5])
def test_a_bad_page_spoils_only_the_request_that_has_it(cuda, victim):
    call = Call(ONE_GROUP, cuda)
    clean = call.run()[0].clone()
    call.options["page_table"][victim, 100] = -3
    (out, _), reports = reports_of(call.run)
    assert_reported(reports, "page_table", victim, -3)
    others = torch.arange(len(out), device=cuda) != victim
    assert out[victim].isnan().all()
    torch.testing.assert_close(out[others], clean[others], rtol=2**-7, atol=2e-3)


def test_groups_are_found_anew_in_each_replay(cuda):
    call = Call(ONE_GROUP.but(lengths=((1, 4400),), shared_keys=(4096,), repeat=20), cuda)
    table, lengths, claims = (call.options[name] for name in ("page_table", "kv_lens", "shared_prefixes"))

    def step():
        attngen.find_shared_prefixes(table, lengths, page_size=16, out=claims)
        return call.run()

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for keys, shared in ((4400, 4096), (2000, 1984), (100, 0)):
        lengths.fill_(keys)
        graph.replay()
        assert claims[:, 1].tolist() == [shared] * 20
        compare(call, *results)
