"""Forward and backward together. That needs a library of the spec `training`."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import attngen
from benchmarks import inputs, peers
from benchmarks.timing import Call
from benchmarks.workloads import Workload

_PRODUCTS = 7  # two forward and five backward, whatever a kernel recomputes besides


def training_step(
    batch: int, tokens: int, *, heads: int, kv_heads: int, dim: int, causal: bool = True
) -> Workload:
    """Every call gives the gradient of Q."""
    tensors = [inputs.normal(batch, tokens, count, dim) for count in (heads, kv_heads, kv_heads)]
    upstream = inputs.normal(batch, tokens, heads, dim)

    def both(forward: Callable[..., Tensor]) -> Call:
        def call() -> Tensor:
            leaves = [x.detach().requires_grad_() for x in tensors]  # of the stream that a graph captures
            with torch.enable_grad():
                return torch.autograd.grad(forward(*leaves), leaves, upstream)[0]

        return call

    def pytorch(name: str) -> Call:
        return both(lambda q, k, v: peers.pytorch(name, q, k, v, causal)())

    def fa3() -> Call:
        return both(partial(importlib.import_module("flash_attn_interface").flash_attn_func, causal=causal))

    return Workload(
        {"attngen": both(partial(attngen.attention, causal=causal))},  # type: ignore[arg-type]
        {"fa3": fa3, **{name: partial(pytorch, name) for name in peers.PYTORCH_BACKENDS}},
        flops=2 * _PRODUCTS * batch * heads * tokens**2 * dim // (2 if causal else 1),
    )
