"""The workloads of sweep.yaml: causal, with head size 128, against FlashAttention-3."""

from dataclasses import replace
from functools import partial

import torch

import attngen
from benchmarks import inputs, peers
from benchmarks.workloads import Workload

_DIM = 128
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def prompts(batch: int, tokens: int, heads: int = 32, kv_heads: int = 8, dtype: str = "bf16") -> Workload:
    q, k, v = (inputs.normal(batch, tokens, n, _DIM).to(_DTYPES[dtype]) for n in (heads, kv_heads, kv_heads))
    call = partial(attngen.attention, q, k, v, causal=True)
    return Workload({"attngen": call}, {"fa3": partial(peers.fa3_prefill, q, k, v, call.keywords)})


def cached(
    batch: int,
    keys: int,
    queries: int = 1,
    heads: int = 32,
    kv_heads: int = 8,
    page_size: int = 16,
    dtype: str = "bf16",
) -> Workload:
    q = inputs.normal(batch, queries, heads, _DIM).to(_DTYPES[dtype])
    cache = inputs.Cache.random([keys] * batch, kv_heads, _DIM, page_size)
    cache = replace(cache, pool=cache.pool.to(q.dtype))
    call = partial(attngen.paged_attention, q, *cache.arguments(), causal=True)
    return Workload({"attngen": call}, {"fa3": partial(peers.fa3_paged, q, cache)})
