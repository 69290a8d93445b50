"""ATTNGEN_LIBRARY must name a build of tests/variants.yaml. test_variants.py sees to that."""

import pytest
import torch

import attngen
from attngen._verification import verify_kernel
from attngen._verification.calls import Call
from attngen._verification.case import Case
from attngen._verification.comparison import compare, verify


def test_kernel(attention_kernel, device):
    verify_kernel(attention_kernel, device)


def alibi_call(queries, device):
    call = Call(Case(((queries, 700),) * 2), device)
    return call, torch.logspace(-1, -8, call.case.heads, base=2, device=device)


def test_alibi_as_an_expression_is_the_built_in_one(queries, device):
    call, slopes = alibi_call(queries, device)
    out, _ = call.run(variant=attngen.Variant("alibi")(slope=slopes))
    call.options["alibi_slopes"] = slopes
    compare(call, out)


@pytest.mark.parametrize("length", [0, 37])
def test_keys_past_the_end_of_an_array_read_zero(length, queries, device):
    call = Call(Case(((queries, 400),) * 2, causal=False), device)
    ones = torch.ones(2, 400, device=device)
    priors = torch.full((2, 400), torch.nan, device=device)
    priors[:, :length] = 1
    call.options["variant"] = attngen.Variant("reals")(
        warmth=1, gain=ones[0, :2], focus=ones[:, :queries], prior=priors[:, :length]
    )
    verify(call)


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
