"""ATTNGEN_LIBRARY must name a build of variants.yaml. test_variants.py sees to that."""

import pytest
import torch
from tests.support.bad_values import assert_reported, reports_of
from tests.support.gpu import attention_kernels

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED, Case
from attngen._families.attention.cases.comparison import compare
from attngen._harness.kernels import verify_kernel


def pytest_generate_tests(metafunc):
    if "variant_kernel" in metafunc.fixturenames:
        kernels = attention_kernels(metafunc.config)
        metafunc.parametrize("variant_kernel", kernels, ids=[kernel["name"] for kernel in kernels])


def test_kernel(variant_kernel, device):
    verify_kernel(variant_kernel, device)


def alibi_call(queries, device):
    call = Call(Case(((queries, 700),) * 2), device)
    return call, torch.logspace(-1, -8, call.case.heads, base=2, device=device)


def test_alibi_as_an_expression_is_the_built_in_one(queries, device):
    call, slopes = alibi_call(queries, device)
    out, _ = call.run(variant=attngen.Variant("alibi")(slope=slopes))
    call.options["alibi_slopes"] = slopes
    compare(call, out)


def with_priors(keys, queries, device):
    """NaN follows the `keys` priors of each request."""
    ones = torch.ones(2, 400, device=device)
    priors = torch.full((2, 400), torch.nan, device=device)
    priors[:, :keys] = 1
    return attngen.Variant("reals")(
        warmth=1, gain=ones[0, :2], focus=ones[:, :queries], prior=priors[:, :keys]
    )


@pytest.mark.parametrize("keys", [0, 37])
def test_an_array_shorter_than_the_keys_is_refused(keys, queries, device):
    call = Call(Case(((queries, 400),) * 2, causal=False), device)
    with pytest.raises(ValueError, match=f"cover.* 400.* but covers {keys}"):
        call.run(variant=with_priors(keys, queries, device))


def test_a_request_longer_than_an_array_is_spoiled_alone(queries, cuda):
    call = Call(Case(((queries, 400), (queries, 37)), causal=False, layout=PAGED), cuda)
    covered = call.run(variant=with_priors(400, queries, cuda))[0].clone()
    (out, _), reports = reports_of(lambda: call.run(variant=with_priors(37, queries, cuda)))
    assert_reported(reports, "variant", 0, 400)
    assert out[0].isnan().all()
    torch.testing.assert_close(out[1], covered[1])


@pytest.mark.parametrize("layout", ["separate_q_k_v", PAGED])
def test_prefill_never_reads_the_steps_that_a_mask_hides(layout, cuda):
    # Invariant, as each part of a split tile takes at least one step.
    call = Call(Case(((512, 2048),), causal=False, layout=layout, batch_invariant=True), cuda)
    documents = torch.arange(2048, dtype=torch.int32, device=cuda)[None] // 700
    far = torch.full((8,), 2**20, dtype=torch.int32, device=cuda)
    call.options["variant"] = attngen.Variant("documents")(
        shared=0, stride=far // 2**19, phase=far[:1], q_document=documents[:, -512:], k_document=documents
    )
    out = call.run()[0].clone()
    compare(call, out)
    hidden = call.options["page_table"][0, : 1024 // 16] if layout == PAGED else (0, slice(1024))
    call.v[hidden] = torch.nan
    assert call.run()[0].equal(out)


def test_a_compiled_call_gives_the_same_bits(queries, device):
    call, slopes = alibi_call(queries, device)
    alibi = attngen.Variant("alibi")

    def attend(q, k, v, slopes):
        return attngen.attention(q, k, v, causal=True, variant=alibi(slope=slopes))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(call.q, call.k, call.v, slopes), attend(call.q, call.k, call.v, slopes))


def test_a_graph_reads_arrays_anew_at_each_replay(queries, cuda):
    call, slopes = alibi_call(queries, cuda)
    call.options["variant"] = attngen.Variant("alibi")(slope=slopes)
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, _ = call.run()
    slopes.mul_(3)
    graph.replay()
    compare(call, out)
