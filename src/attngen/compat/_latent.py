"""FlashAttention-3's `qv`, which adds qv @ v.T to the scores. That is MLA, with v as latent and k as k_pe."""

import torch
from torch import Tensor

from attngen import mla
from attngen._core.checks import require_tensor
from attngen._core.several_launches import several_launches
from attngen._families.mla.operation import run_each_kv_head
from attngen.compat._options import Options
from attngen.compat._sequences import Tokens, per_sequence
from attngen.compat._tensors import dense_rows

_CHEAP_TABLE = 1 << 22  # entries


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
    if queries.used is not None:
        raise NotImplementedError("attngen has no kernel for qv with seqused_q")
    qv = dense_rows(require_tensor("qv", options.qv))
    k, v, pages = _paged(keys, v, pages, kv_starts)
    kv_lens = per_sequence(keys.lengths(), queries)
    allocate = qv.new_empty if queries.offsets is None else qv.new_zeros  # no kernel writes rows of padding
    out = allocate(qv.shape) if options.out is None else options.out
    lse = allocate(q.shape[:-1], dtype=torch.float32) if options.return_lse else None
    scale = (q.shape[-1] + qv.shape[-1]) ** -0.5 if options.scale is None else options.scale
    longest = None if queries.offsets is None else queries.longest or max(len(q), 1)

    arguments = {
        "q": qv,
        "q_rope": q,
        "cache": v,
        "cache_rope": k,
        "out": out,
        "lse": lse,
        "scale": scale,
        "sinks": options.sinks,
        "page_table": pages,
        "kv_lens": kv_lens,
        "causal": options.causal or options.right == 0,
        "cu_seqlens_q": queries.offsets,
        "max_seqlen_q": longest,
        # A schedule for empty sequences splits none, and serves any lengths.
        "schedule": mla.schedule(torch.zeros_like(kv_lens)) if batch_invariant else None,
    }
    run_each_kv_head(arguments)
    return out, lse


def check_latent(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    qv = require_tensor("qv", options.qv)
    has_window = options.left is not None or (options.right and not options.causal)
    lacking = {
        "window_size": options.window if has_window else None,
        "attention_chunk": options.chunk_size,
        "softcap": options.softcap,
        "alibi_slopes": options.alibi_slopes,
        "FP8": q.dtype if q.element_size() == 1 else None,
    }
    for name, value in lacking.items():
        if value is not None:
            raise NotImplementedError(f"attngen has no kernel for qv with {name}")
    if qv.dtype != q.dtype or qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise ValueError(
            f"qv must be {q.dtype} {[*q.shape[:-1], v.shape[-1]]}, got {qv.dtype} {list(qv.shape)}"
        )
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
    keys: Tokens, v: Tensor, pages: Tensor | None, kv_starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """k, v and a page table. Keys that may start inside a page are seen as pages of one token.

    A key that is outside its sequence's room gets a negative page, which is reported if it is in use.
    """
    k = keys.heads
    if keys.offsets is not None:
        # `longest` only keeps the table of a large batch small. A sequence that exceeds it then is reported.
        cheap = min(k.shape[0], _CHEAP_TABLE // max(keys.batch, 1))
        width = max(keys.longest or k.shape[0], cheap)
        slots = keys.offsets[:-1, None] + torch.arange(width, dtype=torch.int32, device=k.device)
        return k[:, None], v[:, None], slots.masked_fill_(keys.own_pages() < 0, -1)
    pages = keys.own_pages() if pages is None else pages
    if kv_starts is None and k.shape[1]:
        return k, v, pages
    offsets = torch.arange(k.shape[1], dtype=torch.int32, device=k.device)
    slots = (pages.clamp(-1, k.shape[0])[..., None] * k.shape[1] + offsets).flatten(1)
    if kv_starts is not None:
        tokens = torch.arange(slots.shape[1], device=k.device) + kv_starts[:, None]
        inside = tokens.clamp(0, slots.shape[1] - 1)
        slots = slots.gather(1, inside).masked_fill_(inside != tokens, -1)
    return k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None], slots
