"""DeepSeek-V4.1's two levels of choice: one indexer nominates blocks of rows, and later ones keep to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen import indexer
from attngen._core.room import Room
from attngen._families.indexer.parts import DEFAULT_BUDGET, Part, parts_of, scratch_for
from attngen._families.indexer.reference.formats import unpack_pair
from attngen._families.indexer.reference.logits import Queries
from attngen._families.indexer.reference.schedule import usual_blocks
from attngen._families.indexer.select import key_counts

_SLACK = 1024  # bytes of a workspace, for the alignment of its pieces


class Candidates(NamedTuple):
    """Stands in for `attngen.indexer`, in calls that give slots."""

    blocks: Tensor  # int32 [tokens, n], which the layers share
    block_size: int
    nominates: bool  # else it chooses among them

    def of_tokens(self, tokens: slice) -> "Candidates":
        return self._replace(blocks=self.blocks[tokens])

    def select(
        self,
        q: Queries,
        keys: tuple[Tensor, Tensor],
        weights: Tensor,
        starts: Tensor,
        ends: Tensor,
        *,
        max_keys: int,
        sequences: Tensor,
        out: Tensor,
        workspace: Tensor | None = None,
        **choice: Any,
    ) -> Tensor:
        if max_keys <= self._listed_keys:  # every block is a candidate
            given: dict[str, Any] = {"max_keys": max_keys, "sequences": sequences, "workspace": workspace}
            return indexer.select(q, keys, weights, starts, ends, out=out, **given, **choice)

        def choose(part: Part, scores: Tensor, maxima: Tensor) -> None:
            first, last = part.of(starts), part.of(ends)
            inputs, own = (part.of_queries(q), keys, part.of(weights), first, last), self._lists(part)
            if self.nominates:
                own = {"starts": first, "ends": last, "compressed": True}
                indexer.logits(
                    *inputs,
                    clean=False,
                    max_keys=max_keys,
                    maxima_out=maxima,
                    out=scores,
                    **self._newest_forced,
                )
            else:
                indexer.logits(*inputs, out=scores, **own)
            indexer.topk(scores, sequences=part.of(sequences), out=part.of(out), **own, **choice)

        self._in_parts(choose, len(out), 1, max_keys, Room(workspace))
        return out

    def paged_select(
        self,
        q: Queries,
        cache: Tensor,
        weights: Tensor,
        page_table: Tensor,
        kv_lens: Tensor,
        *,
        k: int,
        slots: bool,
        out: Tensor,
        workspace: Tensor | None = None,
    ) -> Tensor:
        assert slots
        (batch, each), page_size = unpack_pair("q", q)[0].shape[:2], cache.shape[1]
        if (capacity := page_table.shape[1] * page_size) <= self._listed_keys:
            given: dict[str, Any] = {"slots": True, "out": out, "workspace": workspace}
            return indexer.paged_select(q, cache, weights, page_table, kv_lens, k, **given)
        room = Room(workspace)
        schedule, ends = room.new(kv_lens, usual_blocks(kv_lens) + 1, 2), key_counts(kv_lens, each, room)

        def choose(rows: Part, scores: Tensor, maxima: Tensor) -> None:
            part = Part(rows.first // each, rows.size // each, rows.is_whole)
            table, lengths, own = part.of(page_table), part.of(kv_lens), self._lists(rows)
            inputs = part.of_queries(q), cache, rows.of(weights), table, lengths
            if self.nominates:
                own = {"ends": rows.of(ends)}
                indexer.schedule(lengths, next_n=each, out=schedule)
                indexer.paged_logits(*inputs, clean=False, schedule=schedule, out=scores)
                indexer.logit_maxima(scores, out=maxima, **own, **self._newest_forced)
            else:
                indexer.paged_logits(*inputs, out=scores, **own)
            indexer.topk(scores, k, page_table=table, page_size=page_size, out=rows.of(out), **own)

        self._in_parts(choose, batch, each, capacity, room)
        return out

    @property
    def _listed_keys(self) -> int:
        return self.blocks.shape[1] * self.block_size

    @property
    def _newest_forced(self) -> dict[str, Any]:
        return {"block_size": self.block_size, "last_blocks": 1}

    def _lists(self, rows: Part) -> dict[str, Any]:
        return {"blocks": rows.of(self.blocks), "block_size": self.block_size}

    def _in_parts(
        self, choose: Callable[[Part, Tensor, Tensor], None], groups: int, each: int, keys: int, room: Room
    ) -> None:
        """`choose` gets some groups of `each` rows, and room for their logits and any maxima."""
        budget = DEFAULT_BUDGET if room.left is None else min(DEFAULT_BUDGET, len(room.left) - _SLACK)
        columns, blocks = (keys, -(-keys // self.block_size)) if self.nominates else (self._listed_keys, 0)
        budget = budget * columns // (columns + blocks)
        scores = scratch_for(self.blocks, groups, each, columns, torch.float32, budget, room)
        maxima = room.new(scores, len(scores), blocks)
        for rows in parts_of(groups * each, len(scores)):
            choose(rows, rows.leading(scores), rows.leading(maxima))
            if self.nominates:
                indexer.topk(rows.leading(maxima), self.blocks.shape[1], out=rows.of(self.blocks))


def leaves_enough_keys(config: Any) -> bool:
    """Whether a model's candidates always hold all of a token's picks, even if the newest has one row."""
    count = getattr(config, "candidate_topk_blocks", 0)
    return count <= 0 or bool((count - 1) * config.candidate_block_size + 1 >= config.index_topk)
