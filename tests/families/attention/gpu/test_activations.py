"""Accuracy on a trained model's q, k and v, whose outliers and first-token sinks random data lacks."""

import functools
import os

import pytest
import torch

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import FP8_BOUND, verify


@functools.cache
def layers():
    if path := os.environ.get("ATTNGEN_TEST_ACTIVATIONS"):
        return torch.load(path, weights_only=True)
    from tests.support import real_model

    return real_model.activations()


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_kernels_are_as_accurate_as_on_random_data(device, backend, queries, dtype):
    for q, k, v in layers():
        (_, tokens, heads, dim), kv_heads = q.shape, k.shape[2]
        lengths = ((1 if queries == 1 else tokens, tokens),)
        case = Case(lengths, dtype=dtype, heads=heads, kv_heads=kv_heads, dim=dim, return_softmax="lse")
        call = Call(case.but(backend=backend), device)
        for target, source in ((call.q, q), (call.k, k), (call.v, v)):
            target.copy_(source[:, -target.shape[1] :])
        verify(call)


def relative_error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def test_fp8_stays_within_its_bound(device, backend):
    for layer in layers():
        q, k, v = (x.to(device).to(torch.float8_e4m3fn) for x in layer)
        exact = attngen.reference.attention(q.double(), k.double(), v.double(), causal=True)
        assert relative_error(attngen.attention(q, k, v, causal=True, backend=backend), exact) < FP8_BOUND


def test_sage_in_int8_stays_within_that_bound_of_the_16_bit_inputs(device, backend):
    for layer in layers():
        q, k, v = (x.to(device) for x in layer)
        exact = attngen.reference.attention(q.double(), k.double(), v.double(), causal=True)
        *narrow, sage = attngen.sage_quantize(q, k, v, smooth_k=True)
        out = attngen.attention(*narrow, sage=sage, causal=True, backend=backend)
        assert relative_error(out, exact) < FP8_BOUND
