"""The workloads of engine.yaml, and of benchmarks.steps: calls as a serving engine makes them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

import attngen
from benchmarks import inputs, peers
from benchmarks.inputs import CACHE_DTYPES, PAGE_SIZE, Cache, Reservoir
from benchmarks.timing import Call
from benchmarks.workloads import Workload, mla

_LARGEST_FA3_DIM = 256
_MOST_DRAFTS = 16  # steps with more queries a request are rated in FLOP/s, not in bytes/s


def step(
    requests: Sequence[Sequence[int]],
    *,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    window_left: int | None = None,
    cache: str = "bf16",
    queries: str = "bf16",
    page_size: int = PAGE_SIZE,
    reservoir: Reservoir | None = None,
) -> Workload:
    """One ragged, paged call. Each entry of `requests` is (count, queries, keys)."""
    each = [(new, keys) for count, new, keys in requests for _ in range(count)]
    q_lens, kv_lens = zip(*each, strict=True)
    table, pages = inputs.shuffled_pages(kv_lens, page_size)
    pool = (reservoir or Reservoir()).view(2, pages, page_size, kv_heads, dim, dtype=CACHE_DTYPES[cache])
    stored = Cache(pool.transpose(0, 1), table, inputs.indices(kv_lens), {})
    q = inputs.normal(sum(q_lens), heads, dim).to(CACHE_DTYPES[queries])
    ragged: dict[str, Any] = {"cu_seqlens_q": inputs.offsets(q_lens), "max_seqlen_q": max(q_lens)}
    window = None if window_left is None else (window_left, 0)
    ours = partial(attngen.paged_attention, q, *stored.arguments(), causal=True, window=window, **ragged)

    others: dict[str, Callable[[], Call]] = {}
    if dim <= _LARGEST_FA3_DIM:
        sides = window or (-1, -1)
        if cache == "bf16":  # in FP8 this build's sums drift, which makes it no rival
            others["fa3"] = partial(peers.fa3_paged, q, stored, window_size=sides, **ragged)
        paging = {"block_table": table, "seqused_k": stored.kv_lens, "max_seqlen_k": max(kv_lens)}
        others["vllm_fa3"] = partial(
            peers.vllm_fa3, q, pool[0], pool[1], causal=True, window_size=list(sides), **ragged, **paging
        )

    reach = max(kv_lens) if window_left is None else window_left + 1
    if max(q_lens) > _MOST_DRAFTS:
        pairs = sum(_pairs_of_prompt(keys, reach) - _pairs_of_prompt(keys - new, reach) for new, keys in each)
        return Workload({"attngen": ours}, others, flops=4 * heads * dim * pairs)
    read = sum(min(keys, reach + new - 1) for new, keys in each)
    return Workload({"attngen": ours}, others, bytes=read * stored.bytes_per_token)


def chat(prompts: Sequence[Sequence[int]], batch: int, keys: int) -> Workload:
    """Prompts, and decode steps over ragged lengths."""
    return step([*prompts, *((1, 1, length) for length in inputs.lengths(batch, keys, ragged=True))])


def fresh_prompts(batch: int, tokens: int) -> Workload:
    return step([(1, length, length) for length in inputs.lengths(batch, tokens, ragged=True)])


def shared_prefix(
    batch: int, prefix: int, own: int, *, heads: int = 32, kv_heads: int = 8, dim: int = 128
) -> Workload:
    """Finding the prefix is not timed, as all layers share it. Counts each key's bytes once."""
    common, private = prefix // PAGE_SIZE, own // PAGE_SIZE
    pages = inputs.indices(range(common + batch * private))
    table = torch.cat([pages[:common].expand(batch, -1), pages[common:].view(batch, -1)], 1)
    pool = inputs.normal(2, len(pages), PAGE_SIZE, kv_heads, dim)
    stored = Cache(pool.transpose(0, 1), table, inputs.indices([prefix + own] * batch), {})
    q = inputs.normal(batch, 1, heads, dim)
    found = attngen.find_shared_prefixes(table, stored.kv_lens, page_size=PAGE_SIZE)
    ours = partial(attngen.paged_attention, q, *stored.arguments(), causal=True, shared_prefixes=found)
    others: dict[str, Callable[[], Call]] = {
        "fa3": partial(peers.fa3_paged, q, stored),
        "fa3_cascade": partial(peers.fa3_cascade, q, stored, prefix),
    }
    return Workload({"attngen": ours}, others, bytes=pool.nbytes)


def unpaged(
    batch: int,
    tokens: int,
    *,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    causal: bool = True,
    dtype: str = "bf16",
) -> Workload:
    q, k, v = (
        inputs.normal(batch * tokens, n, dim).to(CACHE_DTYPES[dtype]) for n in (heads, kv_heads, kv_heads)
    )
    offsets = inputs.offsets([tokens] * batch)
    options: dict[str, Any] = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": tokens}
    ours = partial(attngen.attention, q, k, v, causal=causal, **options)
    vllm = partial(peers.vllm_fa3, q, k, v, causal=causal, max_seqlen_k=tokens, **options)
    pairs = _pairs_of_prompt(tokens, tokens) if causal else tokens * tokens
    return Workload(
        {"attngen": ours},
        {"vllm_fa3": vllm} if dim <= _LARGEST_FA3_DIM else {},
        flops=4 * batch * heads * dim * pairs,
    )


mla_decode = mla.decode


def _pairs_of_prompt(tokens: int, reach: int) -> int:
    """Each token sees itself and those before it, up to `reach` in all."""
    first = min(tokens, reach)
    return first * (first + 1) // 2 + (tokens - first) * reach
