"""`block_maxima`, `logit_maxima` and `expand` in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attngen._core.checks import expect_within, require_count, require_tensor
from attngen._core.declared import checked
from attngen._core.page_map import PageMap
from attngen._core.ragged_rows import ragged_rows
from attngen._families.indexer.reference.checks import expect_size
from attngen._families.indexer.reference.formats import expect_dim
from attngen._families.indexer.reference.topk import expect_shared_out, ranges_in, sequence_of_rows, slots_of
from attngen_families.indexer.indexer import IndexerLogits
from attngen_families.indexer.key_blocks import MOST_RATIO, BlockMaxima, ExpandGroups, LogitMaxima

_MOST_SCORES = 1 << 24  # at a time


def block_maxima(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    block_size: int,
    cu_seqlens_q: Tensor | None = None,
    max_keys: int | None = None,
    first_blocks: int = 0,
    last_blocks: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """As `attngen.indexer.block_maxima`."""
    return find_maxima(**with_maxima(dict(locals())))


def with_maxima(given: dict[str, Any]) -> dict[str, Any]:
    """Makes `out` from `max_keys`, unless it is given."""
    max_keys = given.pop("max_keys", None)
    if given.get("out") is not None:
        return given
    q, cache, table = (require_tensor(name, given[name]) for name in ("q", "cache", "page_table"))
    require_count("block_size", given.get("block_size"))
    if max_keys is None:  # the operation refuses other ranks
        max_keys = table.shape[1] * cache.shape[1] if (table.ndim, cache.ndim) == (2, 4) else 0
    expect_size("max_keys", max_keys)
    out = q.new_empty(
        (*q.shape[:-1], -(-max_keys // given["block_size"])),
        dtype=torch.float64 if q.dtype == torch.float64 else torch.float32,
    )
    return given | {"out": out if given.get("cu_seqlens_q") is None else out.fill_(-torch.inf)}


def find_maxima(**arguments: Any) -> Tensor:
    call = checked(BlockMaxima, arguments)
    expect_dim("q", call.size.dim, None)
    q, out, tokens = call.q.detach(), call.out, call.size.tokens
    if not call.size.page_size:
        raise ValueError("cache must have a page size of at least 1, got 0")
    if not q.numel():
        return out
    if call.cu_seqlens_q is None:
        parts = list(zip(q, out, strict=True))
    else:
        firsts, counts = (x.tolist() for x in ragged_rows("cu_seqlens_q", call.cu_seqlens_q, tokens))
        parts = [
            (q[first : first + n], out[first : first + n]) for first, n in zip(firsts, counts, strict=True)
        ]
    lengths = [
        max(length, 0) * bool(len(part))
        for length, (part, _) in zip(call.kv_lens.tolist(), parts, strict=True)
    ]
    expect_within("kv_lens", torch.tensor(lengths), 0, call.size.blocks * call.block_size + 1)
    page_map, places = (
        PageMap.of(call.cache, call.page_table),
        [torch.arange(n, device=q.device) for n in lengths],
    )
    slots = [page_map.slots(torch.full_like(keys, i), keys, "kv_lens") for i, keys in enumerate(places)]

    for (queries, results), own in zip(parts, slots, strict=True):
        keys = call.cache[:, :, 0][own].to(out.dtype)
        positions = torch.arange(len(keys) - len(queries), len(keys), device=q.device)
        step = max(_MOST_SCORES // (call.size.heads * (len(keys) + call.block_size)), 1)
        for first in range(0, len(queries), step):
            some = slice(first, first + step)
            results[some] = _maxima(call, queries[some].to(out.dtype) @ keys.T, positions[some, None, None])
    return out


def _maxima(call: BlockMaxima, scores: Tensor, positions: Tensor) -> Tensor:
    size, keys = call.block_size, torch.arange(scores.shape[-1], device=scores.device)
    scores = scores.masked_fill((keys > positions) | scores.isnan(), -torch.inf)
    blocks = -(-len(keys) // size)
    padded = F.pad(scores, (0, -len(keys) % size), value=-torch.inf)
    maxima = _with_forced(call, torch.unflatten(padded, -1, (blocks, size)).amax(-1), positions // size)
    return F.pad(maxima, (0, call.size.blocks - blocks), value=-torch.inf)


def logit_maxima(
    scores: Tensor,
    *,
    block_size: int,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    compressed: bool = False,
    first_blocks: int = 0,
    last_blocks: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """As `attngen.indexer.logit_maxima`."""
    return find_logit_maxima(**with_logit_maxima(dict(locals())))


def with_logit_maxima(given: dict[str, Any]) -> dict[str, Any]:
    """Makes `out`, unless it is given."""
    if given.get("out") is not None:
        return given
    if (scores := require_tensor("scores", given["scores"])).ndim != 2:
        raise ValueError(f"scores must have shape [rows, columns], got {list(scores.shape)}")
    require_count("block_size", given.get("block_size"))
    dtype = torch.float64 if scores.dtype == torch.float64 else torch.float32
    return given | {
        "out": scores.new_empty(scores.shape[0], -(-scores.shape[1] // given["block_size"]), dtype=dtype)
    }


def find_logit_maxima(**arguments: Any) -> Tensor:
    call = checked(LogitMaxima, arguments)
    expect_blocks_in_row("out", call.out, call.size.columns, call.block_size)
    return maxima_in(call, call.scores, call.starts, call.ends, call.out)


def expect_blocks_in_row(name: str, out: Tensor, columns: int, block_size: int | None) -> None:
    assert block_size
    if out.shape[1] != (count := -(-columns // block_size)):
        raise ValueError(f"{name} must have {count} blocks in a row, got {out.shape[1]}")


def maxima_in(
    call: LogitMaxima | IndexerLogits, scores: Tensor, starts: Tensor | None, ends: Tensor | None, out: Tensor
) -> Tensor:
    scores, size = scores.detach().to(out.dtype), call.block_size
    assert size
    _, tokens, is_in_range = ranges_in(scores, starts, ends, call.compressed)
    maxima = torch.full_like(out, -torch.inf).scatter_reduce(
        1, tokens.clamp(min=0) // size, scores.where(is_in_range & ~scores.isnan(), -torch.inf), "amax"
    )
    return out.copy_(_with_forced(call, maxima, (is_in_range.sum(1, keepdim=True) - 1) // size))


def _with_forced(call: BlockMaxima | LogitMaxima | IndexerLogits, maxima: Tensor, last: Tensor) -> Tensor:
    blocks = torch.arange(maxima.shape[-1], device=maxima.device)
    is_forced = (blocks < (call.first_blocks or 0)) | (last - blocks < (call.last_blocks or 0))
    return maxima.masked_fill(is_forced & (blocks <= last), torch.inf)


def expand(
    groups: Tensor,
    lengths: Tensor,
    *,
    ratio: int,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    sequences: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `attngen.indexer.expand`."""
    return list_tokens(**with_places({"chosen": groups, **locals()}))


def with_places(given: dict[str, Any]) -> dict[str, Any]:
    """Makes `out`, unless it is given."""
    if given.get("out") is not None:
        return given
    if (groups := require_tensor("groups", given["chosen"])).ndim != 2:
        raise ValueError(f"groups must have shape [rows, k], got {list(groups.shape)}")
    require_count("ratio", given.get("ratio"))
    if (ratio := given["ratio"]) > MOST_RATIO:
        raise ValueError(f"ratio must be from 1 to {MOST_RATIO}, got {ratio}")
    return given | {"out": groups.new_empty(groups.shape[0], (groups.shape[1] + 1) * ratio - 1)}


def list_tokens(**arguments: Any) -> Tensor:
    call = checked(ExpandGroups, arguments)
    ratio, table, rows = call.ratio, call.page_table, call.size.rows
    if call.size.places != (places := (call.size.k + 1) * ratio - 1):
        raise ValueError(f"out must have {places} places in a row, got {call.size.places}")
    expect_shared_out(rows, table, call.sequences)
    lengths = call.lengths.long().clamp(min=0)[:, None]
    complete = lengths // ratio
    groups = torch.cat([call.chosen.long().masked_fill(call.chosen >= complete, -1), complete], 1)
    tokens = (groups[..., None] * ratio + torch.arange(ratio, device=groups.device)).flatten(1)[:, :-1]
    exists = (tokens >= 0) & (tokens < lengths)
    if table is not None and call.page_size:
        owners = sequence_of_rows(rows, table) if call.sequences is None else call.sequences
        tokens[exists] = slots_of(table, call.page_size, owners[exists.nonzero()[:, 0]], tokens[exists])
    return call.out.copy_(tokens.where(exists, -1))
