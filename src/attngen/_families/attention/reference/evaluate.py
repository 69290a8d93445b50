"""The arithmetic of attention: scores, mask, softmax and the weighted sum of values."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.formats import dequantize
from attngen._core.ragged_rows import unrolled
from attngen._families.attention.mask import WORD_BITS
from attngen._families.attention.reference import dropout, patterns, scales, skipping
from attngen._families.attention.reference.key_blocks import keys_to_read, listed_blocks
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sequences import Group, groups, keys_in_use, locate, query_spans
from attngen._families.attention.reference.variant import apply_variant

_MOST_SCORES = 1 << 24  # held at once, unless one query alone has more


class Evaluation(NamedTuple):
    """Results for all of q's tokens, in one flat axis. The softmax figures are at least float32."""

    out: Tensor  # [tokens, heads, dim_v]
    maximum: Tensor  # [tokens, heads]
    total: Tensor  # [tokens, heads]

    def softmax(self, mode: str) -> Tensor:
        if mode == "lse":
            return self.maximum + self.total.log()
        return torch.stack([self.maximum, self.total], dim=-1)


class Piece(NamedTuple):
    """Some queries of a group, with all the keys that they may see."""

    group: Group
    rows: Tensor  # [sequences, queries], among all of q's tokens
    scores: Tensor  # [sequences, heads, queries, keys]; -inf where hidden
    v: Tensor  # [sequences, kv_heads, keys, dim_v]
    q: Tensor  # [sequences, heads, queries, dim]
    k: Tensor  # [sequences, kv_heads, keys, dim]
    queries: Tensor  # their numbers within a sequence
    keys: Tensor  # likewise
    places: tuple[Tensor, ...]  # of the keys in k and v


def evaluate(problem: Problem, dtype: torch.dtype) -> Evaluation:
    """Attends with every intermediate tensor held in `dtype`."""
    result = _without_keys(problem, problem.q.shape[:-2].numel(), dtype)
    for piece in pieces(problem, dtype):
        group, rows, scores, v, *_ = piece
        weights, maximum, total = softmax(scores, sinks_of(problem, rows))
        if problem.dropout:
            kept = dropout.factors(problem, group.sequences, piece.queries, piece.keys)
            weights = weights * kept.to(weights.dtype)
        parts = grouped_product(weights.to(dtype), v), maximum, total
        for whole, part in zip(result, parts, strict=True):
            whole[rows] = part.transpose(1, 2)
    return result


def pieces(problem: Problem, dtype: torch.dtype) -> Iterator[Piece]:
    queries = scales.queries(problem, _wide(dtype)).flatten(0, -3)
    for group in groups(problem, _MOST_SCORES):
        blocks = listed_blocks(problem, group)
        keys, wanted = keys_to_read(blocks, keys_in_use(problem, group))
        places = locate(problem, group, keys, wanted)
        k_scale, v_scale = scales.of_keys(problem, group, places), scales.of_values(problem, group)
        k = _read(problem.k, k_scale, problem.k_block_scales, places, dtype)
        v = _read(problem.v, v_scale, problem.v_block_scales, places, dtype)
        if wanted is not None:
            k, v = (stored.masked_fill(~wanted[..., None], 0) for stored in (k, v))
        step = max(1, _MOST_SCORES // max(1, len(group.sequences) * problem.heads * len(keys)))
        if threshold := skipping.threshold(problem, group):
            step += -step % skipping.TILE
        for chunk in torch.split(torch.arange(group.q_len, device=keys.device), step):
            rows = group.rows[:, chunk]
            q = dequantize(
                queries[rows].transpose(1, 2), scales.of_queries(problem, group), None, _wide(dtype)
            )
            scores = capped_scores(problem, q.to(dtype), k)
            scores = _bias_and_mask(problem, group, scores, chunk, keys)
            if blocks is not None:
                scores = scores.masked_fill(~blocks.visible(problem.heads, chunk, keys), -math.inf)
            if threshold:
                scores = skipping.skip_tiles(scores, threshold, problem.skip_counts)
            yield Piece(group, rows, scores, v, q, k, chunk, keys, places)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _without_keys(problem: Problem, tokens: int, dtype: torch.dtype) -> Evaluation:
    maximum = problem.q.new_full((tokens, problem.heads), -math.inf, dtype=_wide(dtype))
    if problem.sinks is not None and problem.sinks.ndim == 1:
        maximum[:] = problem.sinks
    elif problem.sinks is not None:  # a padding token's own is not in use
        spans = query_spans(problem)
        sequences, indices = unrolled(spans.lengths)
        rows = (spans.starts[sequences] + indices).to(maximum.device)
        maximum[rows] = problem.sinks.flatten(0, -2)[rows].to(maximum.dtype)
    out = problem.q.new_zeros((tokens, problem.heads, problem.dim_v), dtype=dtype)
    return Evaluation(out, maximum, (maximum > -math.inf).to(maximum.dtype))


def _read(
    stored: Tensor,
    scale: Tensor | None,
    block_scales: Tensor | None,
    places: tuple[Tensor, ...],
    dtype: torch.dtype,
) -> Tensor:
    """Real keys or values: [sequences, kv_heads, keys, dim]."""
    block_scales = None if block_scales is None else _gather(block_scales, places)
    return dequantize(_gather(stored, places), scale, block_scales, _wide(dtype)).to(dtype).contiguous()


def _gather(stored: Tensor, places: tuple[Tensor, ...]) -> Tensor:
    if stored.element_size() == 1:  # PyTorch cannot index every one-byte format
        return stored.view(torch.uint8)[places].view(stored.dtype).transpose(1, 2)
    return stored[places].transpose(1, 2)


def grouped_product(by_head: Tensor, by_kv_head: Tensor) -> Tensor:
    """[n, heads, rows, a] times [n, kv_heads, a, b], where neighbouring heads share a KV head."""
    count, heads, rows, inner = by_head.shape
    _, kv_heads, _, columns = by_kv_head.shape
    stacked = by_head.reshape(count, kv_heads, heads // kv_heads * rows, inner)
    with torch.autocast(stacked.device.type, enabled=False):  # which would round the operands
        return (stacked @ by_kv_head).view(count, heads, rows, columns)


def capped_scores(problem: Problem, q: Tensor, k: Tensor) -> Tensor:
    scores = grouped_product(q, k.mT) * (problem.scale or q.shape[-1] ** -0.5)
    return problem.cap * torch.tanh(scores / problem.cap) if problem.softcap else scores


def _bias_and_mask(problem: Problem, group: Group, scores: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    query_positions, key_positions, visible = _positions(problem, group, queries, keys)
    scores = _biased(problem, group, scores, queries, keys, key_positions - query_positions)
    scores = apply_variant(problem, group, scores, queries, keys)
    visible = visible & _in_window(problem, group, query_positions, key_positions)
    if problem.key_ranges is not None:
        visible = visible | patterns.in_key_ranges(problem.key_ranges, group, queries, keys)
    if problem.mask_blocks is not None:
        visible = visible & patterns.shown_by_mask(problem, group, queries, keys)
    return scores.masked_fill(~visible, -math.inf)


def _biased(
    problem: Problem, group: Group, scores: Tensor, queries: Tensor, keys: Tensor, ahead: Tensor
) -> Tensor:
    wide = _wide(scores.dtype)
    biased = scores
    if problem.alibi_slopes is not None:
        biased = biased - scales.by_head(problem.alibi_slopes, group).to(wide) * ahead.abs()
    if problem.distance_bias is not None:
        biased = biased + patterns.by_distance(problem.distance_bias, ahead).to(wide)
    if problem.query_distance_bias is not None:
        rows = group.rows[:, queries]
        biased = biased + patterns.by_query_and_distance(problem.query_distance_bias, rows, ahead).to(wide)
    if problem.bias is not None:
        biased = biased + patterns.of_bias(problem.bias, group, queries, keys).to(wide)
    return biased.to(scores.dtype)


def _in_window(problem: Problem, group: Group, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """What causal, the window and chunks leave visible."""
    reach = group.q_len + group.kv_len  # no window needs more, and a huge one would overflow
    sides = problem.window_left, 0 if problem.causal else problem.window_right
    left, right = (reach if side is None else min(side, reach) for side in sides)
    first, last = query_positions - left, query_positions + right
    if problem.chunk:
        start = query_positions - query_positions % problem.chunk
        first, last = first.maximum(start), last.minimum(start + problem.chunk - 1)
        last = last.masked_fill(query_positions < 0, -reach - 1)  # no chunk lies before the first key
    kept = key_positions.clamp(min=0) < min(problem.kept_tokens or 0, reach)
    return (kept | (key_positions >= first)) & (key_positions <= last)


def _positions(
    problem: Problem, group: Group, queries: Tensor, keys: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Where each query and key sits, and which pairs a tree allows. All broadcast against the scores."""
    prefix = group.kv_len - group.q_len
    if problem.tree_mask is None or group.q_len > WORD_BITS * problem.tree_mask.shape[-1]:
        return prefix + queries[:, None], keys, torch.ones_like(keys, dtype=torch.bool)

    drafts = torch.arange(group.q_len, device=keys.device)
    words = problem.tree_mask.flatten(0, -2)[group.rows[:, None, queries]]
    bits = (words[..., drafts // WORD_BITS] >> drafts % WORD_BITS) & 1  # [sequences, 1, queries, drafts]
    is_prompt = 1 - (bits * (drafts == queries[:, None])).sum(-1, keepdim=True)  # it lacks its own bit
    bits = bits | is_prompt
    depths = bits.cumsum(-1) - bits
    own_depths = (bits * (drafts < queries[:, None])).sum(-1, keepdim=True)
    in_prefix, key_drafts = keys < prefix, (keys - prefix).clamp(min=0)
    on_path = bits[..., key_drafts].bool() & (key_drafts <= queries[:, None])
    key_positions = torch.where(in_prefix, keys, prefix + depths[..., key_drafts])
    return prefix + own_depths, key_positions, in_prefix | on_path


def sinks_of(problem: Problem, rows: Tensor) -> Tensor | None:
    """They broadcast against [sequences, heads, queries]."""
    if (sinks := problem.sinks) is None:
        return None
    return sinks[:, None] if sinks.ndim == 1 else sinks.flatten(0, -2)[rows].transpose(1, 2)


def softmax(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, maximum and sum of each row. A sink is one more logit, whose value is zero."""
    wide = _wide(scores.dtype)
    sink = scores.new_full((*scores.shape[:-1], 1), -math.inf, dtype=wide)
    if sinks is not None:
        sink[:] = sinks[..., None]
    logits = torch.cat([scores.to(wide), sink], dim=-1)
    maximum = logits.amax(-1, keepdim=True)
    terms = (logits - maximum.masked_fill(maximum == -math.inf, 0)).exp()
    terms = terms.masked_fill((logits == math.inf) & (sink == math.inf), 1)
    total = terms.sum(-1, keepdim=True)
    weights = terms[..., :-1] / total.masked_fill(total == 0, 1)
    return weights, maximum[..., 0], total[..., 0]
