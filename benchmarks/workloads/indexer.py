"""The workloads of indexer.yaml."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.formats import FP8
from attngen._families.indexer.logits import Backend
from attngen._families.indexer.reference.formats import Format
from benchmarks import inputs
from benchmarks.timing import Call
from benchmarks.workloads import Workload

_DIM = 128
_SPLITS = (128, 64, 128)


def packed(
    queries: int,
    keys: int,
    *,
    heads: int = 64,
    dim: int = _DIM,
    format: Format = "fp8",
    backend: Backend | None = None,
) -> Workload:
    """The causal queries are the last of one sequence."""
    q, weights = _queries(format, queries, heads, dim=dim)
    k = indexer.quantize(inputs.normal(keys, dim), format=format)
    ends = inputs.indices(range(keys - queries + 1, keys + 1))
    arguments = q, k, weights, torch.zeros_like(ends), ends

    def deep_gemm() -> Call:
        return partial(importlib.import_module("deep_gemm").fp8_mqa_logits, *arguments, clean_logits=True)

    ours = partial(indexer.logits, *arguments, backend=backend)
    flops = 2 * int(ends.sum()) * heads * dim
    return Workload({"attngen": ours}, _if_supported(deep_gemm, format == "fp8" and dim == _DIM), flops=flops)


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


def listed(batch: int, keys: int, heads: int, blocks: int, block_size: int) -> Workload:
    """One query a sequence, against the logits of all its keys."""
    whole = paged(batch, 1, keys, heads=heads).ours["attngen"]
    assert isinstance(whole, partial)
    chosen = indexer.topk(torch.rand(batch, keys // block_size, device=inputs.DEVICE), blocks)
    ours = partial(indexer.paged_logits, *whole.args, blocks=chosen, block_size=block_size)
    moved = batch * blocks * block_size * (_DIM + 4 + 4)
    return Workload({"attngen": ours, "all keys": whole}, bytes=moved, same_results=False)


def block_maxima(queries: int, keys: int, heads: int, block_size: int) -> Workload:
    """Against the plain logits of the same products, in FP4, which is also multiplied in bfloat16."""
    q, cache = inputs.normal(1, queries, heads, _DIM), inputs.normal(keys // block_size, block_size, 1, _DIM)
    table = torch.randperm(len(cache), dtype=torch.int32, device=inputs.DEVICE)[None]
    ours = partial(
        indexer.block_maxima, q, cache, table, inputs.indices([keys]), block_size=block_size, last_blocks=1
    )
    ends = inputs.indices(range(keys - queries + 1, keys + 1))
    folded, weights = _queries("fp4", queries * heads // 64, 64)
    own_ends = ends[64 // heads - 1 :: 64 // heads].contiguous()
    k = indexer.quantize(cache.view(keys, _DIM), format="fp4")
    plain = partial(indexer.logits, folded, k, weights, torch.zeros_like(own_ends), own_ends)
    return Workload(
        {"attngen": ours, "logits": plain}, flops=2 * int(ends.sum()) * heads * _DIM, same_results=False
    )


def logit_maxima(queries: int, keys: int, block_size: int) -> Workload:
    """The logits with their blocks' maxima, against the logits alone."""
    plain, maxima = packed(queries, keys), torch.empty(queries, keys // block_size, device=inputs.DEVICE)
    logits = plain.ours["attngen"]
    ours: dict[str, Call] = {
        "attngen": partial(logits, maxima_out=maxima, block_size=block_size, last_blocks=1),
        "logits": logits,
    }
    return Workload(ours, flops=plain.flops, same_results=False)


def quantize(tokens: int, *, heads: int = 64, format: Format = "fp8") -> Workload:
    x = inputs.normal(tokens, heads, _DIM)
    ours = partial(indexer.quantize, x, format=format)
    return Workload({"attngen": ours}, bytes=x.nbytes + sum(part.nbytes for part in ours()))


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


def gapped_gemm(m: int, n: int, k: int, backend: Backend | None = None) -> Workload:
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


def _queries(format: Format, *shape: int, dim: int = _DIM) -> tuple[Any, Tensor]:
    values, scales = indexer.quantize(inputs.normal(*shape, dim), format=format)
    weights = inputs.normal(*shape).float()
    if format == "fp4":
        return (values, scales), weights.flatten(0, -2)
    return values, (weights * scales).flatten(0, -2)


def _if_supported(deep_gemm: Callable[[], Call], on_hopper: bool) -> dict[str, Callable[[], Call]]:
    return {"deep_gemm": deep_gemm} if on_hopper else {}
