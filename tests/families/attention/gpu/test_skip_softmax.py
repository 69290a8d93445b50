"""What skip-softmax leaves out, and what it counts. The matrix holds its results to their bound."""

import pytest
import torch

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import compare, verify

KEYS = 24_000


@pytest.fixture(params=["bf16", "fp8"])
def case(request, backend, queries):
    """Every second run of its keys is negligible. In a large batch, no sequence is cut into short pieces."""
    shape = {"heads": 2, "kv_heads": 1, "repeat": 24 if queries == 1 else 1}
    return Case(((queries, KEYS),), dtype=request.param, backend=backend, skip_softmax=(1.0, 1.0), **shape)


def counts(call, **changes):
    call.run(**changes)
    return call.options["skip_counts"].tolist()


def test_negligible_keys_are_skipped(device, case):
    call = Call(case, device)
    verify(call)
    total, skipped = call.options["skip_counts"].tolist()
    assert total / 10 < skipped <= total / 2


def test_a_tiny_factor_skips_nothing_and_is_as_exact_as_none(device, case):
    """Without a mask, as a tile that is visited but wholly hidden counts as skipped."""
    call = Call(case.but(causal=False, return_softmax="lse"), device)
    results = call.run(skip_softmax=1e-30)
    total, skipped = call.options.pop("skip_counts").tolist()
    assert total > 0 and skipped == 0
    del call.options["skip_softmax"]
    compare(call, *results)


def test_each_family_takes_its_own_factor(device, case):
    call = Call(case, device)
    is_decode = case.longest_query == 1 if device.type == "cpu" else "decode" in call.explain()[0]
    own, other = ((0, 1.0), (1.0, 0)) if is_decode else ((1.0, 0), (0, 1.0))
    assert counts(call, skip_softmax=own) == counts(call)
    assert counts(call, skip_softmax=other)[1] == 0


def test_counts_add_up_and_calls_repeat(device, case):
    call = Call(case, device)
    first = call.run()[0].clone()
    once = call.options["skip_counts"].clone()
    tally = once + 2**40
    assert torch.equal(call.run(skip_counts=tally)[0], first)
    assert torch.equal(tally, 2 * once + 2**40)


def test_a_huge_factor_keeps_each_rows_largest_weight(device, case):
    call = Call(case.but(skip_softmax=(1e9, 1e9), return_softmax="stats"), device)
    out, _ = verify(call)
    assert out.isfinite().all()


@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_what_is_skipped_does_not_depend_on_the_sign_of_the_scores(device, backend):
    """Kernels compare positive scores by their bits. A channel of its own moves all of them alike."""
    q, k, v = (torch.randn(1, tokens, 1, 128, device=device).bfloat16() for tokens in (128, 1024, 1024))
    q[..., :2], k[..., 1] = 1, 0
    q[..., 2:] /= 8
    k[0, :, 0, 1] = torch.tensor([0, -20, -20, 0, -20, 0, -20, -20]).repeat_interleave(128) * 8
    found = []
    for shift in (30, -0.5, -30):
        k[..., 0] = 8 * shift
        counts = torch.zeros(2, dtype=torch.int64, device=device)
        options = {"scale": 1 / 8, "backend": backend}
        out = attngen.attention(q, k, v, skip_softmax=1.0, skip_counts=counts, **options)
        torch.testing.assert_close(
            out, attngen.reference.attention(q, k, v, scale=1 / 8), atol=4e-3, rtol=2e-2
        )
        total, skipped = counts.tolist()
        found.append(skipped / total)
    assert found == [5 / 8] * 3
