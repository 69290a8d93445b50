"""Draws a case's key ranges and key lists, and finds the keys that its call may read. All on the CPU."""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.ragged_rows import unrolled
from attngen._families.attention.cases.case import Case

_INT32_MAX = 2**31 - 1
_SPAN_TOKENS = 45
_LONGEST_RANGE = 200
_MOST_QUERY_BLOCKS = 5  # few, so that even many queries leave blocks that none of them lists


class Tokens(NamedTuple):
    sequences: Tensor
    indices: Tensor  # within those

    @staticmethod
    def of(lengths: Tensor) -> "Tokens":
        return Tokens(*unrolled(lengths))


class KeyChoice:
    """Rows of q that hold no query get ranges and lists that lead to keys not in use."""

    def __init__(
        self, case: Case, q_shape: tuple[int, ...], q_used: tuple[Tensor, ...], random: torch.Generator
    ) -> None:
        self._case, self._q_shape, self._q_used, self._random = case, q_shape, q_used, random
        q_lens, self._kv_lens = case.length_columns()
        self._queries, self._prefixes = Tokens.of(q_lens), self._kv_lens - q_lens
        self.options: dict[str, Tensor] = {}

        sequences, keys = Tokens.of(self._kv_lens)
        used = (keys < case.kept_tokens) | (keys >= self._first_keys()[sequences])
        self.keys = Tokens(sequences[used], keys[used])
        self.heads: Tensor | None = None  # [keys, kv_heads | 1]: which read each key, if not all
        if case.key_lists:
            heads = self._draw_lists()[self.keys.sequences, :, self.keys.indices // case.key_block_size]
            used = heads.any(1)
            self.keys, self.heads = Tokens(*(column[used] for column in self.keys)), heads[used]

    def _first_keys(self) -> Tensor:
        case, prefixes = self._case, self._prefixes.clamp(min=0)
        first = torch.zeros_like(prefixes)
        if case.window and case.window[0] is not None:
            first = prefixes - case.window[0]
        if case.chunk_size:
            first = first.maximum(prefixes - prefixes % case.chunk_size)
        if not case.key_ranges:
            return first
        ranges = self._image_spans() if case.key_ranges == "spans" else self._scattered_ranges()
        self.options["key_ranges"] = torch.tensor([0, _INT32_MAX]).repeat(*self._q_shape, 1)
        self.options["key_ranges"][self._q_used] = ranges
        sequences = self._queries.sequences
        begins, ends = ranges.clamp(min=0).minimum(self._kv_lens[sequences, None]).T
        return first.scatter_reduce(0, sequences[begins < ends], begins[begins < ends], "amin")

    def _image_spans(self) -> Tensor:
        """Two of every three runs of positions attend to themselves both ways."""
        runs = (self._prefixes[self._queries.sequences] + self._queries.indices) // _SPAN_TOKENS
        return torch.stack([runs, runs + (runs % 3 != 1)], dim=-1) * _SPAN_TOKENS

    def _scattered_ranges(self) -> Tensor:
        """Some are reversed, and some reach past the sequence: every second one's also before its start."""
        sequences = self._queries.sequences
        lengths = self._kv_lens[sequences]
        lowest = torch.where(sequences % 2 == 0, lengths // 3, -9)
        begins = lowest + self._below(lengths + 9 - lowest)
        ends = begins - 20 + self._below(torch.full_like(begins, _LONGEST_RANGE))
        begins[(begins < 0) & (begins % 2 == 0)] = -_INT32_MAX - 1
        ends[6::23] = _INT32_MAX
        return torch.stack([begins, ends], dim=-1)

    def _draw_lists(self) -> Tensor:
        """Returns which blocks are listed: bool [batch, kv_heads | 1, blocks]."""
        case = self._case
        heads, count = (
            case.kv_heads if case.lists_by_head else 1,
            case.longest_keys // case.key_block_size + 2,
        )
        by_query = case.key_lists == "query"
        leading = self._q_shape if by_query else (case.batch,)
        length = min(count - 1, _MOST_QUERY_BLOCKS) if by_query else 2 * count // 3
        # Low blocks are favoured, as short sequences have no others.
        keenness = torch.rand((*leading, heads, count), generator=self._random) + 0.5 / (
            1 + torch.arange(count)
        )
        blocks = keenness.topk(length).indices[..., torch.randperm(length, generator=self._random)]
        skips = torch.tensor([-1, -_INT32_MAX - 1, _INT32_MAX, 2**28])
        draws = self._below(torch.full_like(blocks, 6 * len(skips)))
        skipped = draws < len(skips)
        self.options["query_key_blocks" if by_query else "key_blocks"] = torch.where(
            skipped, skips[draws % len(skips)], blocks
        )

        blocks = blocks.masked_fill(skipped, count)
        sequences = self._queries.sequences if by_query else torch.arange(case.batch)
        listed = torch.zeros(case.batch, heads, count + 1, dtype=torch.bool)
        blocks = blocks[self._q_used] if by_query else blocks
        listed[sequences[:, None, None], torch.arange(heads)[:, None], blocks] = True
        return listed

    def _below(self, limits: Tensor) -> Tensor:
        return torch.randint(2**40, limits.shape, generator=self._random) % limits
