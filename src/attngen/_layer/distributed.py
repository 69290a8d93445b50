"""A layer whose cache is shared out among the ranks of a process group."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Optional, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from attngen import mla
from attngen._core import gradients
from attngen._core.checks import (
    LARGEST_INT,
    REAL,
    expect,
    refuse_fields,
    refuse_given,
    require_count,
    require_tensor,
    require_type,
)
from attngen._core.several_launches import later, several_launches
from attngen._families.attention.merge import merge as merge_results
from attngen._families.attention.options import Softmax
from attngen._families.attention.outputs import Result
from attngen._layer import AttentionLayer, Batch, KVPool
from attngen._layer.settings import NEED_ALL_KEYS

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


_Group = Optional["ProcessGroup"]
_Lengths = TypeVar("_Lengths", int, Tensor)
_VECTOR_BYTES = 16
_UNSHARDED = "does not work on a sharded cache"


class _Shard(Batch):
    """A batch as one rank sees it."""


def local_lens(kv_lens: _Lengths, page_size: int, *, group: _Group = None) -> _Lengths:
    """How many of the first `kv_lens` tokens of a sequence this rank holds. It takes an int or a tensor."""
    require_count("page_size", page_size)
    return _held(kv_lens, page_size, *_rank_and_size(group))


def shard(layer: AttentionLayer, batch: Batch, pool: KVPool, *, group: _Group = None) -> Batch:
    """This rank's part of a step, which serves `attend` for every layer of that kind. It never synchronises.

    Args:
        layer: Any of those layers.
        batch: The step, with the lengths of the whole sequences and this rank's own page table.
        pool: This rank's pool. All have the same page size.
        group: By default, all processes.
    """
    for name, value, kind in (
        ("layer", layer, AttentionLayer),
        ("batch", batch, Batch),
        ("pool", pool, KVPool),
    ):
        require_type(name, value, kind)
    return _shard(layer, batch, pool.page_size, *_rank_and_size(group))


@several_launches
def attend(
    layer: AttentionLayer,
    qkv: Tensor,
    batch: Batch,
    pool: KVPool,
    *,
    group: _Group = None,
    return_softmax: Softmax | None = None,
    **options: Any,
) -> Result:
    """Runs a layer over a sharded cache. Each new token is cached by the one rank that owns it.

    Args:
        layer: The same on every rank, with all heads. The ranks' number divides those.
        qkv: The same on every rank.
        batch: As `shard` takes it, or its result.
        pool: This rank's pool.
        group: By default, all processes.
        return_softmax: "lse" or "stats", as in `attention`.
        **options: `workspace`, and a sparse layer's lists of this rank's own slots.

    Returns:
        `[tokens, heads / ranks, v_dim]`: this rank's run of the heads, ready for a tensor-parallel output
        projection. With `return_softmax`, that and its softmax.
    """
    require_type("layer", layer, AttentionLayer)
    rank, ranks = _rank_and_size(group)
    _require_divisible(layer.heads, ranks)
    _check_layer(layer)
    refuse_given(_UNSHARDED, **{name: options.get(name) for name in ("bias", "key_blocks", "keep", "out")})
    if not isinstance(batch, _Shard):
        batch = shard(layer, batch, pool, group=group)
    if rank and layer.sinks is not None:  # which must count once
        layer = replace(layer, sinks=None)
    out, softmax = layer(qkv, batch, pool, return_softmax=return_softmax or "lse", **options)
    out, softmax = merge(out, softmax, group=group)
    return (out, softmax) if return_softmax else out


@several_launches
def merge(out: Tensor, softmax: Tensor, *, group: _Group = None) -> tuple[Tensor, Tensor]:
    """Joins the ranks' results for the same queries over their own keys, with one all-to-all exchange.

    Args:
        out: `[..., heads, dim]` of this rank. Give sinks to only one rank.
        softmax: Its LSE or stats.
        group: By default, all processes.

    Returns:
        The output and softmax of heads `rank * heads / ranks` to `(rank + 1) * heads / ranks`.
    """
    _, ranks = _rank_and_size(group)
    expect(
        "out",
        require_tensor("out", out),
        REAL,
        ("tokens", "heads", "dim"),
        ("batch", "tokens", "heads", "dim"),
    )
    *leading, heads, _ = rows = out.shape
    expect("softmax", require_tensor("softmax", softmax), (torch.float32,), rows[:-1], (*rows[:-1], 2))
    _require_divisible(heads, ranks)
    axis = len(leading)
    by_rank = [
        torch.unflatten(x.detach(), axis, (ranks, heads // ranks)).movedim(axis, 0) for x in (out, softmax)
    ]

    # One message a rank, of bytes: the outputs, then the softmaxes.
    out_bytes, softmax_bytes = (x[0].numel() * x.element_size() for x in by_rank)
    start = _round_up(out_bytes)
    sent = out.new_empty(ranks, start + _round_up(softmax_bytes), dtype=torch.uint8)
    received = torch.empty_like(sent)

    def parts(message: Tensor) -> list[Tensor]:
        spans = message[:, :out_bytes], message[:, start : start + softmax_bytes]
        return [span.view(x.dtype).view(x.shape) for span, x in zip(spans, by_rank, strict=True)]

    if not sent.numel():
        return by_rank[0][0], by_rank[1][0]

    def exchange() -> None:
        for target, source in zip(parts(sent), by_rank, strict=True):
            target.copy_(source)
        dist.all_to_all_single(received, sent, group=group)

    def forbid_backward() -> None:
        if torch.is_grad_enabled() and (tracked := [x for x in (out, softmax) if x.requires_grad]):
            for result in merged:
                gradients.forbid_backward(result, tracked)

    later(exchange)
    merged = merge_results(*parts(received))
    later(forbid_backward)
    return merged


def _shard(layer: AttentionLayer, batch: Batch, page_size: int, rank: int, ranks: int) -> Batch:
    """Tokens of one step may lie on several ranks, so a rank's keys end at another place for each query."""
    if isinstance(batch, _Shard):
        raise ValueError("batch is a shard already")
    _check_layer(layer)
    refuse_fields(_UNSHARDED, batch, "slot_mapping", "tree_mask", "cache_indirection", "key_ranges", "mask")
    sequences, numbers, is_bad = _tokens(batch)
    visible = _held(numbers + 1, page_size, rank, ranks)
    owned = (numbers >= 0) & (numbers // page_size % ranks == rank)
    last = (visible - 1).clamp(min=0)
    width = batch.page_table.shape[1]
    if batch.tokens and not width:
        raise ValueError("page_table needs at least one page for each sequence, even if unused")
    pages = batch.page_table[sequences, (last // page_size).clamp(max=width - 1)].long()
    # A length past the table, or a negative page, writes nothing here. The attention that follows reports it.
    held = _held(batch.kv_lens.clamp(min=0), page_size, rank, ranks)
    fits = held[sequences] <= width * page_size
    slots = torch.where(owned & fits & (pages >= 0), pages * page_size + last % page_size, -1)

    # A prompt stays one sequence if key ranges can tell those ends. Any other token becomes a sequence.
    is_latent = layer.latent_dim is not None
    prompts, rows = (0, 0) if is_latent else (batch.prompts, batch.prompt_tokens)
    # No kernel sees the offsets and counts of those tokens, so a bad one becomes a length that is reported.
    lengths = torch.where(fits | (numbers < 0), visible, held[sequences]).masked_fill(is_bad, LARGEST_INT)
    kv_lens = torch.cat([held[:prompts], lengths[rows:]])
    return _Shard(
        torch.cat([batch.page_table[:prompts], batch.page_table[sequences[rows:]]]),
        kv_lens,
        cu_seqlens_q=batch.cu_seqlens_q if prompts else None,
        prompt_tokens=rows,
        max_seqlen_q=batch.max_seqlen_q,
        positions=numbers.clamp(min=0) if batch.positions is None else batch.positions,
        slot_mapping=slots,
        key_ranges=torch.nn.functional.pad(visible[:rows, None], (1, 0)) if prompts else None,
        schedule=mla.schedule(kv_lens) if is_latent and not layer.sparse and batch.tokens else None,
        distinct_pages=batch.distinct_pages,
    )


def _tokens(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's sequence, its number there or -1 if it has none, and whether its count of tokens is bad."""
    rows = torch.arange(batch.tokens, dtype=torch.int32, device=batch.kv_lens.device)
    drafts = rows[: batch.tokens - batch.prompt_tokens]
    sequences, steps = drafts // batch.generation_tokens, drafts % batch.generation_tokens
    counts = batch.generation_tokens if batch.q_lens is None else batch.q_lens.clamp(min=0)[sequences]
    to_end, is_bad = counts - steps, torch.full_like(steps, batch.generation_tokens) < counts
    sequences = sequences + batch.prompts
    if (offsets := batch.cu_seqlens_q) is not None and batch.prompts:
        rows = rows[: batch.prompt_tokens]
        # The first prompt that ends after a row has it, which tells even if the offsets do not ascend.
        ends = offsets[1:].cummax(0).values
        prompts = torch.searchsorted(ends[:-1], rows, right=True, out_int32=True)
        begin, end = offsets[prompts], offsets[prompts + 1]
        is_owned = (begin <= rows) & (rows < end)
        is_outside = (begin < 0) | (begin < offsets[(prompts - 1).clamp(min=0)]) | (end > batch.prompt_tokens)
        to_end = torch.cat([torch.where(is_owned, end - rows, 0), to_end])
        is_bad, sequences = torch.cat([is_owned & is_outside, is_bad]), torch.cat([prompts, sequences])
    numbers = (batch.kv_lens.clamp(min=0)[sequences] - to_end).clamp(min=-1)
    return sequences, torch.where((to_end > 0) & ~is_bad, numbers, -1), is_bad


def _held(tokens: _Lengths, page_size: int, rank: int, ranks: int) -> _Lengths:
    turn = page_size * ranks
    rest = tokens % turn - rank * page_size
    in_last_turn = rest.clamp(0, page_size) if isinstance(rest, Tensor) else min(max(rest, 0), page_size)
    return tokens // turn * page_size + in_last_turn


def _check_layer(layer: AttentionLayer) -> None:
    """A rank knows its keys by their order alone, and not by their positions."""
    refuse_fields(_UNSHARDED, layer, *NEED_ALL_KEYS, "cross", "indexer", "out_dtype", "out_scale")
    if not layer.causal:
        raise ValueError(f"causal=False {_UNSHARDED}")


def _rank_and_size(group: _Group) -> tuple[int, int]:
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError("group must include this process")
    return rank, dist.get_world_size(group)


def _require_divisible(heads: int, ranks: int) -> None:
    if heads % ranks:
        raise ValueError(f"heads must be a multiple of the group's {ranks} ranks, got {heads}")


def _round_up(size: int) -> int:
    return -(-size // _VECTOR_BYTES) * _VECTOR_BYTES
