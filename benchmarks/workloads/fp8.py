"""The workloads of fp8.yaml."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import attngen
from attngen._core.formats import FP8
from benchmarks import inputs, peers
from benchmarks.timing import Call
from benchmarks.workloads import Workload, attention


def prefill(fast: bool = False, **arguments: Any) -> Workload:
    wide = attention.prefill(**arguments)
    call = _own_call(wide)
    q, k, v = (x.to(FP8) for x in call.args)
    fa3 = partial(peers.fa3_prefill, q, k, v, {"causal": call.keywords["causal"]})
    ours = partial(attngen.attention, q, k, v, fast_fp8=fast, **call.keywords)
    return replace(wide, ours={"attngen": ours}, peers={"fa3": fa3})


def sage(**arguments: Any) -> Workload:
    wide = attention.prefill(**arguments)
    call = _own_call(wide)

    def quantize_and_attend() -> Any:
        q, k, v, scales = attngen.sage_quantize(*call.args, smooth_k=True)
        return attngen.attention(q, k, v, sage=scales, **call.keywords)

    return replace(wide, ours={"attngen": quantize_and_attend, "bf16": call}, peers={})


def quantize(**arguments: Any) -> Workload:
    """Counts one read and one write of each value."""
    tensors = _own_call(attention.prefill(**arguments)).args
    moved = sum(3 * x.numel() for x in tensors)
    source = inputs.normal(moved // 4)
    copy = partial(torch.empty_like(source).copy_, source)
    call = partial(attngen.sage_quantize, *tensors, smooth_k=True)
    return Workload({"attngen": call, "copy": copy}, bytes=moved)


def decode(**arguments: Any) -> Workload:
    wide = attention.paged(cache="fp8", **arguments)
    call = _own_call(wide)
    q, *cache = call.args
    narrow = partial(attngen.paged_attention, q.to(FP8), *cache, **call.keywords)
    return replace(wide, ours={"attngen": narrow, "bf16 q": call})


def skipping_prefill(factor: float, batch: int, dim: int) -> Workload:
    def layer(q: Tensor, k: Tensor, v: Tensor) -> Call:
        return partial(attngen.attention, *(x.repeat(batch, 1, 1, 1) for x in (q, k, v)), causal=True)

    return _with_and_without(layer, factor, dim)


def skipping_nothing(**arguments: Any) -> Workload:
    """Random keys all weigh about the same, so none is negligible."""
    exact = attention.prefill(**arguments)
    call = _own_call(exact)
    return replace(exact, ours={"attngen": partial(call, skip_softmax=1.0), "exact": call}, peers={})


def skipping_decode(factor: float, batch: int, dim: int) -> Workload:
    """Each sequence is a copy of the text, which ends one token before the next does."""

    def layer(q: Tensor, k: Tensor, v: Tensor) -> Call:
        k, v = (x.repeat(batch, 1, 1, 1) for x in (k, v))
        kv_lens = inputs.indices(range(k.shape[1] - batch + 1, k.shape[1] + 1))
        return partial(attngen.attention, q[0, -batch:, None], k, v, causal=True, kv_lens=kv_lens)

    return _with_and_without(layer, factor, dim)


def _with_and_without(layer: Callable[..., Call], factor: float, dim: int) -> Workload:
    """A call for each saved layer. Heads are padded with zeros to `dim`, which changes no score."""
    path = os.environ.get("ATTNGEN_TEST_ACTIVATIONS")
    if not path:
        raise RuntimeError(
            "needs ATTNGEN_TEST_ACTIVATIONS=FILE, from `tests/support/real_model.py FILE 8192`"
        )
    layers = torch.load(path, map_location=inputs.DEVICE, weights_only=True)
    own_dim = layers[0][0].shape[-1]
    calls = [layer(*(pad(x, (0, dim - own_dim)) for x in tensors)) for tensors in layers]

    def attend(out: Tensor, **options: Any) -> Tensor:
        for call, part in zip(calls, out, strict=True):
            call(out=part, scale=own_dim**-0.5, **options)
        return out

    exact, skipping = inputs.normal(2, len(calls), *calls[0]().shape)
    return Workload(
        {"attngen": partial(attend, skipping, skip_softmax=factor), "exact": partial(attend, exact)}
    )


def _own_call(workload: Workload) -> partial[Any]:
    call = workload.ours["attngen"]
    assert isinstance(call, partial)
    return call
