"""The workloads of mla.yaml."""

import importlib
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attngen import compress_kv, mla, rope
from attngen._core.formats import FP8
from attngen._families.mla.reference.rows import PACKED, PACKED_BYTES, encode_rows
from benchmarks import inputs
from benchmarks.timing import Call
from benchmarks.workloads import Workload
from benchmarks.workloads.buffers import against_copy

_LATENT, _WIDTH, _PAGE_SIZE = 512, 576, 64
_V4_WINDOW = 128
_FLASH_MLA_HEADS = 64  # the fewest that its sparse kernels take
_SCALE = _WIDTH**-0.5
_FLOPS_PER_PAIR = 2 * (_WIDTH + _LATENT)
_COMPUTE_BOUND_ROWS = 128  # query tokens times heads, from which a row is rated in FLOP/s


def decode(batch: int, tokens: int, keys: int, heads: int, fp8: bool = False) -> Workload:
    """As in a model's layers, both sides are given a schedule that was made beforehand."""
    pages = batch * keys // _PAGE_SIZE
    q, cache = inputs.normal(batch, tokens, heads, _WIDTH), inputs.normal(pages, _PAGE_SIZE, 1, _WIDTH)
    table = torch.randperm(pages, dtype=torch.int32, device=inputs.DEVICE).view(batch, -1)
    kv_lens = inputs.indices([keys] * batch)
    attend = partial(mla.decode, scale=_SCALE, causal=True, schedule=mla.schedule(kv_lens))
    stored = cache.to(FP8) if fp8 else cache
    ours: dict[str, Call] = {"attngen": partial(attend, q, stored, table, kv_lens)}
    if fp8:
        ours["bf16"] = partial(attend, q, cache, table, kv_lens)
        return Workload(ours, bytes=stored.nbytes, same_results=False)
    peers = {"flash_mla": lambda: _flash_mla_decode(q, cache, table, kv_lens, causal=True)}
    if tokens * heads < _COMPUTE_BOUND_ROWS:
        return Workload(ours, peers, bytes=cache.nbytes)
    return Workload(ours, peers, flops=batch * tokens * heads * keys * _FLOPS_PER_PAIR)


def sparse_prefill(tokens: int, keys: int, heads: int, topk: int) -> Workload:
    q, cache = inputs.normal(tokens, heads, _WIDTH), inputs.normal(keys, 1, _WIDTH)
    indices = _chosen(tokens, keys, topk)

    def flash_mla() -> Call:
        attend = importlib.import_module("flash_mla").flash_mla_sparse_fwd
        return lambda: attend(q, cache, indices[:, None], _SCALE)[0]

    ours: dict[str, Call] = {"attngen": partial(mla.sparse, q, cache, indices, scale=_SCALE)}
    return Workload(ours, {"flash_mla": flash_mla}, flops=tokens * heads * topk * _FLOPS_PER_PAIR)


def sparse_decode(batch: int, tokens: int, keys: int, heads: int, topk: int) -> Workload:
    q = inputs.normal(batch, tokens, heads, _WIDTH)
    sequence = encode_rows(inputs.normal(keys // _PAGE_SIZE, _PAGE_SIZE, 1, _WIDTH), PACKED)
    cache = sequence.repeat(batch, 1, 1, 1)
    firsts = inputs.indices(range(0, batch * keys, keys))
    indices = _chosen(batch * tokens, keys, topk).view(batch, tokens, topk) + firsts[:, None, None]
    ours: dict[str, Call] = {"attngen": partial(mla.sparse, q, cache, indices, scale=_SCALE)}
    peers = {
        "flash_mla": lambda: _flash_mla_decode(q, cache, None, None, is_fp8_kvcache=True, indices=indices)
    }
    return Workload(ours, peers, flops=batch * tokens * heads * topk * _FLOPS_PER_PAIR)


def v4_decode(batch: int, tokens: int, rows: int, heads: int, topk: int) -> Workload:
    """A window and chosen compressed rows, with a sink. Both sides read what `mla.append` wrote."""
    q, sinks = inputs.normal(batch, tokens, heads, _LATENT), inputs.normal(heads).float()
    window, compressed = _v4_cache(batch * _V4_WINDOW), _v4_cache(batch * rows)
    sequences = inputs.indices(range(batch))[:, None, None]
    near = (_V4_WINDOW * sequences + inputs.indices(range(_V4_WINDOW))).repeat(1, tokens, 1)
    far = rows * sequences + _chosen(batch * tokens, rows, topk).view(batch, tokens, topk)
    options: dict[str, Any] = {"scale": _LATENT**-0.5, "rope_dim": 0, "sinks": sinks}
    ours: dict[str, Call] = {
        "attngen": partial(mla.sparse, q, window, near, extra_cache=compressed, extra_indices=far, **options)
    }
    theirs = {
        "indices": near,
        "attn_sink": sinks,
        "extra_k_cache": compressed,
        "extra_indices_in_kvcache": far,
    }
    peers = {
        "vllm_flash_mla": lambda: _flash_mla_decode(
            q, window, None, None, module="vllm_flashmla", is_fp8_kvcache=True, **theirs
        )
    }
    return Workload(
        ours,
        peers if heads >= _FLASH_MLA_HEADS else {},
        flops=4 * batch * tokens * heads * (_V4_WINDOW + topk) * _LATENT,
    )


def pooling(tokens: int, ratio: int, overlap: bool) -> Workload:
    """One prompt into a packed cache, with gates, the norm and RoPE."""
    width, device = _LATENT << overlap, inputs.DEVICE
    both, cache = inputs.normal(1, tokens, 2 * width), _v4_cache(max(tokens // ratio, _PAGE_SIZE))
    call = partial(
        compress_kv,
        *both.chunk(2, -1),
        cache,
        inputs.indices(range(len(cache)))[None],
        inputs.indices([tokens]),
        ratio=ratio,
        overlap=overlap,
        gate_bias=inputs.normal(ratio, width).float(),
        state=torch.empty(1, ratio << overlap, 1, 2 * width, device=device),
        state_page_table=inputs.indices([0])[None],
        norm_eps=1e-6,
        norm_weight=inputs.normal(_LATENT).float(),
        rope=rope.plain(64, tokens, device=device),
        rope_interleaved=True,
        rope_start=_LATENT - 64,
    )
    return against_copy(call, both.nbytes + cache.nbytes)


def chunked_prefill(batch: int, tokens: int, prefix: int, heads: int, budget: int) -> Workload:
    """Against one pass over all the prefixes, whose memory grows with them."""
    pages = batch * prefix // _PAGE_SIZE
    q, rows = inputs.normal(batch, tokens, heads, 192), inputs.normal(batch, tokens, _WIDTH)
    attend = partial(
        mla.prefill,
        q,
        *rows.tensor_split([_LATENT], -1),
        inputs.normal(heads * 256, _LATENT) * _LATENT**-0.5,
        scale=192**-0.5,
        cache=inputs.normal(pages, _PAGE_SIZE, 1, _WIDTH),
        page_table=torch.randperm(pages, dtype=torch.int32, device=inputs.DEVICE).view(batch, -1),
        kv_lens=inputs.indices([prefix + tokens] * batch),
    )
    ours: dict[str, Call] = {"attngen": partial(attend, budget=budget)}
    ours["one_pass"] = partial(attend, budget=batch * prefix)
    attention_flops = 2 * tokens * (prefix + tokens // 2) * (192 + 128)
    return Workload(ours, flops=batch * heads * (attention_flops + 2 * (prefix + tokens) * _LATENT * 256))


def append(tokens: int, heads: int) -> Workload:
    """Into a packed cache, rotating q_pe in place."""
    q, rows = inputs.normal(tokens, heads, 192), inputs.normal(tokens, _WIDTH)
    cache = torch.empty(tokens, 1, 1, PACKED_BYTES, dtype=PACKED, device=inputs.DEVICE)
    slots = torch.randperm(tokens, device=inputs.DEVICE)
    rotation: dict[str, Any] = {"rope": rope.plain(64, tokens, device=inputs.DEVICE), "positions": slots}
    rotation |= {"rope_interleaved": True, "q_pe": q[..., 128:]}
    call = partial(mla.append, *rows.tensor_split([_LATENT], -1), cache, slot_mapping=slots, **rotation)
    return Workload({"attngen": call}, bytes=2 * q[..., 128:].nbytes + rows.nbytes + cache.nbytes)


def _v4_cache(rows: int) -> Tensor:
    """Its pages are padded as in vLLM."""
    pages, page_bytes = rows // _PAGE_SIZE, _PAGE_SIZE * 584
    memory = torch.empty(pages, -(-page_bytes // 576) * 576, dtype=PACKED, device=inputs.DEVICE)
    cache = memory[:, :page_bytes].view(pages, _PAGE_SIZE, 1, 584)
    mla.append(
        inputs.normal(rows, _LATENT), None, cache, slot_mapping=torch.arange(rows, device=inputs.DEVICE)
    )
    return cache


def _chosen(rows: int, keys: int, topk: int) -> Tensor:
    return torch.rand(rows, keys, device=inputs.DEVICE).topk(topk).indices.int()


def _flash_mla_decode(*tensors: Tensor | None, module: str = "flash_mla", **options: Any) -> Call:
    flash_mla = importlib.import_module(module)
    schedule, _ = flash_mla.get_mla_metadata()
    return lambda: flash_mla.flash_mla_with_kvcache(*tensors, _LATENT, schedule, **options)[0]
