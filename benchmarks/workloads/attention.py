"""The workloads of attention.yaml."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

import attngen
from benchmarks import inputs, patterns, peers
from benchmarks.inputs import Cache
from benchmarks.timing import Call
from benchmarks.training import training_step as training_step
from benchmarks.workloads import Workload

_MOST_DRAFTS = 16  # calls with more queries a request are rated in FLOP/s, not in bytes/s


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


def alibi_expression(**arguments: Any) -> Workload:
    """Needs a library of tests/families/attention/variants/variants.yaml."""
    workload = prefill(alibi=True, **arguments)
    built_in = workload.ours["attngen"]
    assert isinstance(built_in, partial)
    slopes = built_in.keywords["alibi_slopes"]
    call = partial(built_in, alibi_slopes=None, variant=attngen.Variant("alibi")(slope=slopes))
    flex = partial(peers.flex_causal_alibi, *built_in.args, slopes=slopes)
    return replace(workload, ours={"attngen": call, "built-in": built_in}, peers={"flex": flex})


def documents_expression(**arguments: Any) -> Workload:
    """Needs that library too. It is set against an expression that hides nothing."""
    plain = prefill(**arguments).ours["attngen"]
    assert isinstance(plain, partial)
    batch, tokens = plain.args[0].shape[:2]
    packed = attngen.Variant("packed")

    def of_length(length: int) -> Call:
        ids = inputs.indices([token // length for token in range(tokens)]).repeat(batch, 1)
        return partial(plain, variant=packed(q_document=ids, k_document=ids))

    return Workload(
        {"attngen": of_length(patterns.DOCUMENT), "one document": of_length(tokens)}, same_results=False
    )


def portable(**arguments: Any) -> Workload:
    workload = prefill(backend="portable", **arguments)
    return replace(workload, peers={"fa2": workload.peers["fa2"]})


def patterned(pattern: str, **arguments: Any) -> Workload:
    """Prefill with a mask or a bias, against the same call without. Only visible pairs count as work."""
    plain = prefill(**arguments).ours["attngen"]
    assert isinstance(plain, partial)
    q = plain.args[0]
    batch, tokens, heads, dim = q.shape
    options, visible = patterns.PATTERNS[pattern](heads, tokens)
    pairs = int((visible.tril() if plain.keywords["causal"] else visible).sum())
    calls: dict[str, Call] = {"attngen": partial(plain, **options), "plain": plain}
    return Workload(calls, flops=4 * batch * heads * dim * pairs, same_results=False)


def unmasked(batch: int, tokens: int, *, heads: int, dim: int, keys: int | None = None) -> Workload:
    q = inputs.normal(batch, tokens, heads, dim)
    k, v = inputs.normal(2, batch, keys or tokens, heads, dim)
    others = {
        "fa3": partial(peers.fa3_prefill, q, k, v, {"causal": False}),
        "cudnn": partial(peers.pytorch, "cudnn", q, k, v, causal=False),
    }
    call = partial(attngen.attention, q, k, v)
    return Workload({"attngen": call}, dict(others), flops=4 * q.numel() * k.shape[1])


def sage(**shape: Any) -> Workload:
    """Quantising is part of the call."""
    (q, k, v), flops = _inputs_and_flops(**shape)

    def call() -> Any:
        q_codes, k_codes, v_codes, scales = attngen.sage_quantize(q, k, v, smooth_k=True)
        return attngen.attention(q_codes, k_codes, v_codes, sage=scales)

    return Workload({"attngen": call}, flops=flops)


def block_sparse(block: int, one_in: int, **shape: Any) -> Workload:
    """Each head and row of blocks keeps its own random share."""
    (q, k, v), flops = _inputs_and_flops(**shape)
    count = q.shape[1] // block
    kept = torch.rand(1, q.shape[2], count, count, device=q.device).argsort() < count // one_in
    call = partial(attngen.attention, q, k, v, mask=attngen.Mask.from_blocks(kept, (block, block)))
    return Workload({"attngen": call}, flops=flops // one_in)


def biased(**shape: Any) -> Workload:
    """The batch shares a bias for each head."""
    (q, k, v), flops = _inputs_and_flops(**shape)
    bias = inputs.normal(1, q.shape[2], q.shape[1], q.shape[1])
    cudnn = partial(peers.pytorch, "cudnn", q, k, v, causal=False, bias=bias)
    return Workload({"attngen": partial(attngen.attention, q, k, v, bias=bias)}, {"cudnn": cudnn}, flops)


def bit_masked(**shape: Any) -> Workload:
    """All heads share a mask of random bits. Hidden pairs count as work, as no kernel can skip them."""
    (q, k, v), flops = _inputs_and_flops(**shape)
    visible = torch.rand(1, 1, q.shape[1], q.shape[1], device=q.device) < 0.5
    bias = torch.zeros_like(visible, dtype=q.dtype).masked_fill(~visible, -torch.inf)
    cudnn = partial(peers.pytorch, "cudnn", q, k, v, causal=False, bias=bias)
    call = partial(attngen.attention, q, k, v, mask=attngen.Mask.from_bool(visible))
    return Workload({"attngen": call}, {"cudnn": cudnn}, flops)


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


def listed(
    block_size: int, blocks: int, *, by_query: bool = False, overlapping: bool = False, **arguments: Any
) -> Workload:
    """Each KV head attends `blocks` random blocks of keys, against attending all."""
    plain = paged(**arguments).ours["attngen"]
    assert isinstance(plain, partial)
    q, k_cache = plain.args[:2]
    (batch, queries, heads, dim), kv_heads = q.shape, k_cache.shape[2]
    leading = (batch, queries) if by_query else (batch,)
    in_prefix = (arguments["keys"] - queries + 1) // block_size  # so that no listed key is masked
    if overlapping:
        merits = patterns.block_merits(batch, queries, kv_heads, arguments["keys"], block_size)
    else:
        merits = torch.rand(*leading, kv_heads, in_prefix, device=q.device)
    lists = merits.topk(blocks).indices.int()
    options = {"query_key_blocks" if by_query else "key_blocks": lists, "key_block_size": block_size}
    workload = Workload({"attngen": partial(plain, **options), "plain": plain}, same_results=False)
    if queries > _MOST_DRAFTS:
        return replace(workload, flops=4 * batch * queries * heads * dim * blocks * block_size)
    return replace(workload, bytes=2 * lists.numel() * block_size * dim * k_cache.element_size())


def wide(workload: str, **arguments: Any) -> Workload:
    """Head size 512, which no peer has, against size 256 with twice the heads: the same FLOPs and bytes."""
    builders: dict[str, Callable[..., Workload]] = {"prefill": prefill, "paged": paged}
    ours = builders[workload](dim=512, **arguments)
    doubled = {name: 2 * arguments[name] for name in ("heads", "kv_heads")}
    narrow = builders[workload](dim=256, **arguments | doubled).ours["attngen"]
    return replace(ours, ours=ours.ours | {"size 256": narrow}, peers={}, same_results=False)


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


def _inputs_and_flops(batch: int, tokens: int, heads: int, dim: int) -> tuple[Tensor, int]:
    return inputs.normal(3, batch, tokens, heads, dim), 4 * batch * tokens * tokens * heads * dim


def _causal_pairs(queries: int, keys: int) -> int:
    return queries * keys - queries * (queries - 1) // 2
