"""The workloads of indexer.yaml."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from attngen import indexer
from attngen._families.indexer.logits import Backend
from attngen._families.indexer.reference.formats import Format
from benchmarks import inputs
from benchmarks.timing import Call
from benchmarks.workloads import Workload

_DIM = 128


def packed(
    queries: int, keys: int, *, heads: int = 64, format: Format = "fp8", backend: Backend | None = None
) -> Workload:
    """The causal queries are the last of one sequence."""
    q, weights = _queries(format, queries, heads)
    k = indexer.quantize(inputs.normal(keys, _DIM), format=format)
    ends = inputs.indices(range(keys - queries + 1, keys + 1))
    arguments = q, k, weights, torch.zeros_like(ends), ends

    def deep_gemm() -> Call:
        return partial(importlib.import_module("deep_gemm").fp8_mqa_logits, *arguments, clean_logits=True)

    ours = partial(indexer.logits, *arguments, backend=backend)
    flops = 2 * int(ends.sum()) * heads * _DIM
    return Workload({"attngen": ours}, _if_supported(deep_gemm, format == "fp8"), flops=flops)


def paged(
    batch: int,
    next_n: int,
    keys: int,
    *,
    heads: int = 64,
    page_size: int = 64,
    format: Format = "fp8",
    backend: Backend | None = None,
) -> Workload:
    """Every query sees all keys. The schedule is not timed, as all layers share it."""
    q, weights = _queries(format, batch, next_n, heads)
    pages = batch * keys // page_size
    page_table = torch.randperm(pages, dtype=torch.int32, device=inputs.DEVICE).view(batch, -1)
    kv_lens = inputs.indices([keys] * batch * next_n).view(batch, next_n)
    cache = indexer.new_cache(pages, page_size, _DIM, format=format, device=inputs.DEVICE)
    indexer.append(inputs.normal(batch, keys, _DIM), cache, page_table, kv_lens[:, 0].contiguous())
    schedule = indexer.schedule(kv_lens)

    def deep_gemm() -> Call:
        peer = importlib.import_module("deep_gemm")
        metadata = peer.get_paged_mqa_logits_metadata(kv_lens, page_size, len(schedule) - 1)
        return partial(peer.fp8_paged_mqa_logits, q, cache, weights, kv_lens, page_table, metadata, keys)

    arguments = q, cache, weights, page_table, kv_lens
    ours = partial(indexer.paged_logits, *arguments, clean=False, schedule=schedule, backend=backend)
    peers = _if_supported(deep_gemm, format == "fp8" and page_size == 64 and next_n <= 2)
    return Workload({"attngen": ours}, peers, bytes=cache.nbytes + 4 * batch * next_n * keys)


def quantize(tokens: int, *, heads: int = 64, format: Format = "fp8") -> Workload:
    x = inputs.normal(tokens, heads, _DIM)
    ours = partial(indexer.quantize, x, format=format)
    return Workload({"attngen": ours}, bytes=x.nbytes + sum(part.nbytes for part in ours()))


def _queries(format: Format, *shape: int) -> tuple[Any, torch.Tensor]:
    values, scales = indexer.quantize(inputs.normal(*shape, _DIM), format=format)
    weights = inputs.normal(*shape).float()
    if format == "fp4":
        return (values, scales), weights.flatten(0, -2)
    return values, (weights * scales).flatten(0, -2)


def _if_supported(deep_gemm: Callable[[], Call], on_hopper: bool) -> dict[str, Callable[[], Call]]:
    return {"deep_gemm": deep_gemm} if on_hopper else {}
