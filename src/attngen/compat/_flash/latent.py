"""FlashAttention-3's `qv`, which adds qv @ v.T to the scores. That is MLA, with v as latent and k as k_pe."""

from dataclasses import replace

import torch
from torch import Tensor

from attngen import mla
from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.several_launches import later, several_launches
from attngen._families.mla.operation import run_each_kv_head
from attngen.compat._flash.options import Options
from attngen.compat._flash.sequences import Tokens, per_sequence
from attngen.compat._flash.tensors import dense_rows, indices
from attngen.compat._flash.visible import listed_slots, visible_keys

_CHEAP_TABLE = 1 << 22  # entries
_ROPE_DIM, _LATENT_DIMS = 64, (256, 448, 512)


@several_launches
def attend_latent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tokens,
    keys: Tokens,
    options: Options,
    pages: Tensor | None,
    kv_starts: Tensor | None,
    batch_invariant: bool,
) -> tuple[Tensor, Tensor | None]:
    """Takes and gives what `launch` does."""
    qv = dense_rows(require_tensor("qv", options.qv))
    dim, dim_v = q.shape[-1], qv.shape[-1]
    scale = (dim + dim_v) ** -0.5 if options.scale is None else options.scale
    if (sizes := _kernel_sizes(dim, dim_v)) != (dim, dim_v):
        q, k, qv, v = _wider(q, sizes[0]), _wider(k, sizes[0]), _wider(qv, sizes[1]), _wider(v, sizes[1])
        inner = replace(options, qv=qv, scale=scale, out=None)
        wide, lse = attend_latent(q, k, v, queries, keys, inner, pages, kv_starts, batch_invariant)
        out = wide.new_empty(*wide.shape[:-1], dim_v) if options.out is None else options.out
        later(lambda: out.copy_(wide[..., :dim_v]))
        return out, lse
    allocate = qv.new_empty if queries.offsets is None else qv.new_zeros  # no kernel writes rows of padding
    out = allocate(qv.shape) if options.out is None else options.out
    lse = allocate(q.shape[:-1], dtype=torch.float32) if options.return_lse else None
    call: Arguments = {"q": qv, "q_rope": q, "out": out, "lse": lse, "scale": scale, "sinks": options.sinks}
    if options.softcap is not None:
        call["softcap"] = options.softcap
    if not queries.batch:
        return out, lse
    if options.lists is not None:
        counts = indices("gather_kv_valid_length", options.lists.counts, len(q))
        call |= {
            "cache": v,
            "cache_rope": k,
            "indices": listed_slots(queries, keys, options),
            "counts": counts,
        }
    else:
        call |= _dense_arguments(q, k, v, queries, keys, options, pages, kv_starts)
        if batch_invariant:
            call["schedule"] = unsplit_schedule(call["kv_lens"])
    if call.get("cu_seqlens_q") is not None and queries.offsets is None:
        call |= {name: _as_ragged(name, call[name]) for name in ("q", "q_rope", "out", "lse")}
    if not q.shape[-1]:
        del call["q_rope"], call["cache_rope"]
    run_each_kv_head(call)
    return out, lse


def _kernel_sizes(dim: int, dim_v: int) -> tuple[int, int]:
    """The least head sizes of a kernel that hold these. Larger ones are left for the library to refuse."""
    if not dim:
        return 0, max(dim_v, _LATENT_DIMS[-1])
    for size in _LATENT_DIMS:
        if dim_v <= size:
            return max(dim, _ROPE_DIM), size
    return dim, dim_v


def _wider(heads: Tensor, size: int) -> Tensor:
    """With zeros up to `size`, which change no score."""
    if heads.shape[-1] == size:
        return heads
    wide = heads.new_zeros(*heads.shape[:-1], size)
    later(lambda: wide[..., : heads.shape[-1]].copy_(heads))  # once it is rotated, or has its new keys
    return wide


def unsplit_schedule(kv_lens: Tensor) -> Tensor:
    """A schedule for empty sequences splits none, and serves any lengths."""
    return mla.schedule(torch.zeros_like(kv_lens))


def without_keys(options: Options, v: Tensor) -> tuple[Tensor, Tensor]:
    """The q and k of `only_qv`, which have no channels."""
    return require_tensor("qv", options.qv)[..., :0], require_tensor("v", v)[..., :0]


def _dense_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Tokens,
    keys: Tokens,
    options: Options,
    pages: Tensor | None,
    kv_starts: Tensor | None,
) -> Arguments:
    k, v, pages = _paged(keys, k, v, pages, kv_starts)
    if queries.used is None and options.shard is None and not options.is_local():
        return {
            "cache": v,
            "cache_rope": k,
            "page_table": pages,
            "kv_lens": per_sequence(keys.lengths(), queries),
            "causal": options.causal or options.right == 0,
            "cu_seqlens_q": queries.offsets,
            "max_seqlen_q": None if queries.offsets is None else queries.longest or max(len(q), 1),
        }
    # The kernels have no such mask, so each token is a sequence of just the keys that it sees.
    first, seen = (edge.flatten() for edge in visible_keys(queries, keys, options))
    pages = queries.spread(pages).flatten(0, -2)
    if options.left is not None or options.chunk_size is not None:
        k, v, pages = _by_slot(k, v, pages, first, _most_keys(options, pages.shape[1] * k.shape[1]))
    offsets = torch.arange(len(seen) + 1, dtype=torch.int32, device=q.device)
    call = {"cache": v, "cache_rope": k, "page_table": pages, "kv_lens": seen}
    return call | {"cu_seqlens_q": offsets, "max_seqlen_q": 1}


def _as_ragged(name: str, batch: Tensor | None) -> Tensor | None:
    if name == "out" and batch is not None and not batch.is_contiguous():  # or a copy would be written
        raise ValueError("out must be contiguous for qv with window_size, attention_chunk or seqused_q")
    return None if batch is None else batch.flatten(0, 1)


def _most_keys(options: Options, capacity: int) -> int:
    right = 0 if options.causal else options.right
    window = capacity if options.left is None or right is None else options.left + 1 + right
    return min(capacity, window, options.chunk_size or capacity)


def check_latent(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    qv = require_tensor("qv", options.qv)
    lacking = {
        "dynamic_causal": options.dynamic_causal,
        "output_scale": options.output_scale,
        "alibi_slopes": options.alibi_slopes,
        "dropout_p": options.dropout or None,
        "FP8": q.dtype if q.element_size() == 1 else None,
    }
    for name, value in lacking.items():
        if value is not None:
            raise NotImplementedError(f"attngen has no kernel for qv with {name}")
    if qv.dtype != q.dtype or qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(
            f"qv must be {q.dtype} {[*q.shape[:-1], v.shape[-1]]}, got {qv.dtype} {list(qv.shape)}"
        )
    if options.out is not None and options.out.shape != qv.shape:
        raise ValueError(f"out must have qv's shape, {list(qv.shape)}, got {list(options.out.shape)}")
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise ValueError(f"with qv, k and v must have q's dtype, {q.dtype}, got {k.dtype} and {v.dtype}")
    if q.shape[-1] % 8 or v.shape[-1] % 8:  # which padding would hide
        raise ValueError(f"with qv, head sizes must be multiples of 8, got {q.shape[-1]} and {v.shape[-1]}")
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v must have k's leading shape, {list(k.shape[:-1])}, got {list(v.shape)}")
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"k's heads must divide q's {q.shape[-2]}, got {k.shape[-2]}")
    if options.sinks is not None and require_tensor("sinks", options.sinks).shape != q.shape[-2:-1]:
        raise ValueError(f"sinks must have shape [{q.shape[-2]}], got {list(options.sinks.shape)}")


def _paged(
    keys: Tokens, k: Tensor, v: Tensor, pages: Tensor | None, kv_starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """k, v and a page table. Keys that may start inside a page are seen as pages of one token.

    A key that is outside its sequence's room gets a negative page, which is reported if it is in use.
    """
    if keys.offsets is not None:
        # `longest` only keeps the table of a large batch small. A sequence that exceeds it then is reported.
        cheap = min(k.shape[0], _CHEAP_TABLE // max(keys.batch, 1))
        width = max(keys.longest or k.shape[0], cheap)
        slots = keys.offsets[:-1, None] + torch.arange(width, dtype=torch.int32, device=k.device)
        return k[:, None], v[:, None], slots.masked_fill_(keys.own_pages() < 0, -1)
    pages = keys.own_pages() if pages is None else pages
    if kv_starts is None and k.shape[1]:
        return k, v, pages
    starts = pages.new_zeros(len(pages)) if kv_starts is None else kv_starts
    return _by_slot(k, v, pages, starts, pages.shape[1] * k.shape[1])


def _by_slot(
    k: Tensor, v: Tensor, pages: Tensor, starts: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The caches as pages of one token, and a table of `width` of those from each row's start on."""
    size = max(k.shape[1], 1)
    tokens = starts[:, None] + torch.arange(width, device=k.device)
    inside = tokens.clamp(0, pages.shape[1] * size - 1)
    slots = pages.clamp(-1, k.shape[0]).gather(1, inside // size) * size + (inside % size).int()
    return _pages_of_one(k), _pages_of_one(v), slots.masked_fill_(inside != tokens, -1)


def _pages_of_one(cache: Tensor) -> Tensor:
    pages, size = cache.shape[:2]
    if pages > 1 and size > 1 and cache.stride(0) != size * cache.stride(1):
        spread, cache = cache, cache.new_empty(cache.shape)
        later(lambda: cache.copy_(spread))  # once any new keys are in it
    return cache.flatten(0, 1)[:, None]
