"""Accuracy on a trained model's q, k and v, whose outliers and first-token sinks random data lacks."""

import functools
import os

import pytest
import torch

from attngen._verification import Call, Case, verify


@functools.cache
def layers():
    if path := os.environ.get("ATTNGEN_TEST_ACTIVATIONS"):
        return torch.load(path, weights_only=True)
    import real_model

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
