"""How a report of a bad value reaches the caller."""

import pytest
import torch

import attngen
from attngen._core import operation


@pytest.fixture
def step(cuda):
    q = torch.randn(3, 1, 8, 128, dtype=torch.bfloat16, device=cuda)
    cache = torch.randn(6, 16, 2, 128, dtype=torch.bfloat16, device=cuda)
    table = torch.arange(6, dtype=torch.int32, device=cuda).view(3, 2)
    return q, cache, cache, table, torch.full((3,), 24, dtype=torch.int32, device=cuda)


def attend(*step, **options):
    return attngen.paged_attention(*step, causal=True, **options)


def spoiled_requests(out):
    return out.isnan().flatten(1).all(1).tolist()


def test_the_next_call_raises_once_and_launches_nothing(step):
    good = attend(*step)
    step[3][1, 1] = -1
    out = attend(*step)
    assert spoiled_requests(out) == [False, True, False]
    step[3][1, 1] = 3
    with pytest.raises(attngen.BadValueError, match=r"page_table .* got -1 for request 1 ") as caught:
        attend(*step, out=out)
    assert (caught.value.operation, caught.value.request, caught.value.value) == ("attention", 1, -1)
    assert out[1].isnan().all()
    assert torch.equal(attend(*step, out=out), good)
    attngen.check()


def test_check_waits_unless_told_not_to(step):
    attend(*step)  # loading the kernel would wait
    step[4][2] = 33
    torch.cuda._sleep(400_000_000)
    attend(*step)
    attngen.check(wait=False)
    with pytest.raises(ValueError, match=r"kv_lens .* got 33 for request 2"):
        attngen.check()
    attngen.check()


def test_every_bad_request_is_named(step):
    step[3][0, 0], step[4][2] = 6, 33
    attend(*step)
    with pytest.raises(attngen.BadValueError, match="and 1 more") as caught:
        attngen.check()
    assert [(e.argument, e.request) for e in (caught.value, *caught.value.others)] == [
        ("page_table", 0),
        ("kv_lens", 2),
    ]


def test_a_graph_reports_at_each_replay(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend(*step)
    for page in (-7, 0, 99):
        step[3][0, 0] = page
        graph.replay()
        assert spoiled_requests(out) == [page != 0, False, False]
        if page:
            with pytest.raises(ValueError, match=f"got {page} for request 0"):
                attngen.check()
        attngen.check()


def test_a_compiled_call_reports_and_raises(step):
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    step[3][2, 0] = 6
    assert spoiled_requests(compiled(*step)) == [False, False, True]
    with pytest.raises(attngen.BadValueError, match="request 2"):
        compiled(*step)


def test_with_a_handler_the_call_goes_on(step):
    seen = []
    step[4][0] = 33
    attend(*step)
    step[4][0] = 24
    torch.cuda.synchronize()
    attngen.on_bad_value(seen.append)
    try:
        assert not attend(*step).isnan().any()
    finally:
        assert attngen.on_bad_value(None) == seen.append
    assert [(error.argument, error.request) for error in seen] == [("kv_lens", 0)]


def test_attngen_check_raises_at_the_call_itself(step, monkeypatch):
    monkeypatch.setattr(operation, "CHECK_VALUES", True)
    out = attend(*step)
    step[3][1, 0] = -1
    with pytest.raises(ValueError, match="page_table"):
        attend(*step, out=out)
    assert spoiled_requests(out) == [False, True, False]
