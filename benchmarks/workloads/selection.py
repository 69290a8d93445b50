"""The workloads of top-k, selection from queries, and the gapped matrix product."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.formats import FP8
from benchmarks import inputs
from benchmarks.timing import Call
from benchmarks.workloads import Workload

_SPLITS = (128, 64, 128)


def topk(rows: int, columns: int, k: int = 2048, dtype: str = "float32", equal: bool = False) -> Workload:
    """Each call also sums its indices, so that results in different orders can be compared."""
    make: Callable[..., Tensor] = torch.ones if equal else torch.randn
    scores = make(rows, columns, dtype=getattr(torch, dtype), device=inputs.DEVICE)

    def flashinfer() -> Call:
        top_k = importlib.import_module("flashinfer").top_k
        return lambda: top_k(scores, k)[1].sum(-1)

    return Workload(
        {"attngen": lambda: indexer.topk(scores, k).sum(-1)},
        {"torch": lambda: lambda: scores.topk(k, sorted=False).indices.sum(-1), "flashinfer": flashinfer},
        bytes=scores.nbytes,
        same_results=dtype == "float32" and not equal,  # the peers break ties as they like
    )


def select(queries: int, keys: int, k: int = 2048) -> Workload:
    """Against the same two kernels with the whole logits between them."""
    q, packed = indexer.quantize(inputs.normal(queries, 64, 128)), indexer.quantize(inputs.normal(keys, 128))
    weights = inputs.normal(queries, 64).float()
    starts, ends = inputs.indices([0] * queries), inputs.indices(range(keys - queries + 1, keys + 1))
    problem = q, packed, weights, starts, ends
    ours: dict[str, Call] = {
        "attngen": partial(indexer.select, *problem, k),
        "whole logits": lambda: indexer.topk(indexer.logits(*problem, clean=False), k, ends=ends),
    }
    return Workload(ours, flops=2 * int(ends.sum()) * 64 * 128)


def gapped_gemm(m: int, n: int, k: int, backend: Literal["hopper", "portable"] | None = None) -> Workload:
    a = inputs.normal(m, k).to(FP8), torch.rand(m, k // 128, device=inputs.DEVICE)
    b = inputs.normal(n, k).to(FP8), torch.rand(n // 128, k // 128, device=inputs.DEVICE)
    out = torch.zeros(m, n + n // 256 * 64, dtype=torch.bfloat16, device=inputs.DEVICE)

    def deep_gemm() -> Call:
        product, theirs = (
            importlib.import_module("deep_gemm").fp8_gemm_nt_skip_head_mid,
            torch.zeros_like(out),
        )

        def call() -> Tensor:
            product(a, b, theirs, _SPLITS, (1, 128, 128), disable_ue8m0_cast=True)
            return theirs

        return call

    ours = partial(indexer.gapped_gemm, *a, *b, head_splits=_SPLITS, out=out, backend=backend)
    return Workload({"attngen": ours}, {"deep_gemm": deep_gemm}, flops=2 * m * n * k)
