"""Builds the inputs of a row, and the calls that compete on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import attngen

from . import inputs, peers
from .inputs import Cache
from .timing import Call

_MOST_DRAFTS = 16  # calls with more queries a request are rated in FLOP/s, not in bytes/s


@dataclass(frozen=True)
class Workload:
    """`ours["attngen"]` is judged against all other calls. A peer is a function that sets its call up.

    Most calls are `functools.partial` objects, so `call.args` and `call.keywords` are the inputs.
    """

    ours: dict[str, Call]
    peers: dict[str, Callable[[], Call]] = field(default_factory=dict)
    flops: int | None = None
    bytes: int | None = None


def prefill(
    batch: int,
    tokens: int,
    *,
    ragged: bool = False,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    dim_v: int | None = None,
    causal: bool = True,
    softcap: float | None = None,
    alibi: bool = False,
    window_left: int | None = None,
    backend: Literal["hopper", "portable"] | None = None,
) -> Workload:
    dim_v, lengths = dim_v or dim, inputs.lengths(batch, tokens, ragged)
    leading = (sum(lengths),) if ragged else (batch, tokens)
    q, k, v = (
        inputs.normal(*leading, *shape) for shape in ((heads, dim), (kv_heads, dim), (kv_heads, dim_v))
    )

    options: dict[str, Any] = {"causal": causal}
    if ragged:
        offsets = inputs.offsets(lengths)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": tokens}
    if softcap:
        options["softcap"] = softcap
    if alibi:
        options["alibi_slopes"] = torch.logspace(-8 / heads, -8, heads, base=2, device=q.device)
    if window_left is not None:
        options["window"] = (window_left, 0)

    others: dict[str, Callable[[], Call]] = (
        {} if alibi else {"fa3": partial(peers.fa3_prefill, q, k, v, options)}
    )
    if list(options) == ["causal"]:
        names = ("cudnn", "fa2") if dim == dim_v else ("cudnn",)
        others |= {name: partial(peers.pytorch, name, q, k, v, causal) for name in names}
    reach = tokens if window_left is None else window_left + 1
    pairs = sum(
        _causal_pairs(n, n) - _causal_pairs(*[max(0, n - reach)] * 2) if causal else n * n for n in lengths
    )
    call = partial(attngen.attention, q, k, v, backend=backend, **options)
    return Workload({"attngen": call}, others, flops=2 * pairs * heads * (dim + dim_v))


def portable(**arguments: Any) -> Workload:
    workload = prefill(backend="portable", **arguments)
    return replace(workload, peers={"fa2": workload.peers["fa2"]})


def paged(
    batch: int,
    keys: int,
    *,
    queries: int = 1,
    ragged: bool = False,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
    cache: str = "bf16",
) -> Workload:
    lengths = inputs.lengths(batch, keys, ragged)
    q, stored = (
        inputs.normal(batch, queries, heads, dim),
        Cache.random(lengths, kv_heads, dim).stored_as(cache),
    )
    call = partial(attngen.paged_attention, q, *stored.arguments(), causal=True, **stored.scales)
    workload = Workload({"attngen": call}, {"fa3": partial(peers.fa3_paged, q, stored)})
    if queries > _MOST_DRAFTS:
        return replace(workload, flops=4 * heads * dim * sum(_causal_pairs(queries, n) for n in lengths))
    return replace(workload, bytes=sum(lengths) * stored.bytes_per_token)


def cache_format(cache: str, **arguments: Any) -> Workload:
    with torch.random.fork_rng():  # so that both caches hold the same values
        plain = paged(**arguments).ours["attngen"]
    workload = paged(cache=cache, **arguments)
    return replace(workload, ours=workload.ours | {"bf16": plain}, peers={})


def invariant(**arguments: Any) -> Workload:
    workload = paged(**arguments)
    default = workload.ours["attngen"]
    return replace(
        workload, ours={"attngen": partial(default, batch_invariant=True), "default": default}, peers={}
    )


def mixed(
    first: Sequence[int], second: Sequence[int], *, heads: int = 32, kv_heads: int = 8, dim: int = 128
) -> Workload:
    """One ragged call against a batched call for each half. A half is (count, queries, keys)."""
    q_lens = [queries for count, queries, _ in (first, second) for _ in range(count)]
    cache = Cache.random([keys for count, _, keys in (first, second) for _ in range(count)], kv_heads, dim)
    q, out = inputs.normal(sum(q_lens), heads, dim), inputs.normal(sum(q_lens), heads, dim)
    attend = partial(attngen.paged_attention, causal=True)

    def half(rows: slice, sequences: slice, count: int, queries: int, keys: int) -> Call:
        k, v, page_table, kv_lens = cache.arguments(sequences)
        page_table = page_table[:, : -(-keys // inputs.PAGE_SIZE)]
        shape = (count, queries, heads, dim)
        return partial(attend, q[rows].view(shape), k, v, page_table, kv_lens, out=out[rows].view(shape))

    count, rows = first[0], first[0] * first[1]
    halves = half(slice(rows), slice(count), *first), half(slice(rows, None), slice(count, None), *second)

    def apart() -> Tensor:
        for call in halves:
            call()
        return out

    together = partial(
        attend, q, *cache.arguments(), cu_seqlens_q=inputs.offsets(q_lens), max_seqlen_q=max(q_lens)
    )
    return Workload({"attngen": together, "apart": apart})


def append(
    tokens: int, *, rope: bool = True, cache: str = "bf16", heads: int = 32, kv_heads: int = 8, dim: int = 128
) -> Workload:
    """Counts the bytes of Q, K and V, read and written, but not those of the RoPE table."""
    k, v = inputs.normal(1, tokens, kv_heads, dim), inputs.normal(1, tokens, kv_heads, dim)
    stored = Cache.random([tokens], kv_heads, dim).stored_as(cache)
    options: dict[str, Any] = dict(stored.scales)
    moved = k.nbytes + v.nbytes + tokens * stored.bytes_per_token
    if rope:
        q = inputs.normal(1, tokens, heads, dim)
        options |= {"q": q, "rope": attngen.rope.plain(dim, tokens, base=10000.0, device=q.device)}
        moved += 2 * q.nbytes
    source = inputs.normal(moved // 4)
    target = torch.empty_like(source)

    def copy() -> None:
        target.copy_(source)

    call = partial(attngen.append_kv, k, v, *stored.arguments(), **options)
    return Workload({"attngen": call, "copy": copy}, bytes=moved)


def _causal_pairs(queries: int, keys: int) -> int:
    return queries * keys - queries * (queries - 1) // 2
