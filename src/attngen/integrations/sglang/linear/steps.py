"""Turns SGLang's batch into the tensors that every linear layer of a step shares, in held memory."""

from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_spec, mamba_cache_chunk_size
from torch import Tensor

from attngen.integrations._serving.interface import require_members
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang.memory import Buffers

require_members(
    ForwardBatch,
    "extend_prefix_lens logical_forward_mode mamba_track_indices mamba_track_mask mamba_track_seqlens",
)

_PAD_SLOT = 0  # SGLang gives it to no request, and its padding names it


class States(NamedTuple):
    """A layer's pool, and the scratch memory for its drafts: `[requests, drafts, ...]`."""

    pool: Tensor
    drafts: Tensor | None


class LinearStep(NamedTuple):
    tokens: int
    queries: int | None  # of each request. None if they differ
    indices: dict[str, Tensor]  # options of the convolution and the mixer alike

    def within(self, rows: int) -> "LinearStep":
        """SGLang may have cut off the rows of requests that only pad the batch."""
        if self.queries is None or rows >= self.tokens:
            return self
        indices = {name: values[: rows // self.queries] for name, values in self.indices.items()}
        return LinearStep(rows, self.queries, indices)

    def shaped(self, rows: Tensor) -> Tensor:
        """Decodes and drafts get an axis of their own, which shows the library that they are short."""
        rows = rows if len(rows) == self.tokens else rows[: self.tokens]
        return rows if self.queries is None else torch.unflatten(rows, 0, (-1, self.queries))

    def options(self, states: States) -> dict[str, Any]:
        if "draft_slots" not in self.indices:
            return {"state": states.pool, "pad_slot": _PAD_SLOT, **self.indices}
        assert states.drafts is not None
        return {"initial_state": states.pool, "state": states.drafts.flatten(0, 1), **self.indices}


class LinearStepBuilder:
    def __init__(self, runner: Any, buffers: Buffers, most_drafts: int) -> None:
        self._buffers = buffers
        self._slots_by_request: Tensor = runner.req_to_token_pool.req_index_to_mamba_index_mapping
        self._most_drafts = most_drafts
        # Of a draft and an earlier one, the latter's number plus 1.
        self._earlier = torch.arange(1, most_drafts + 1, dtype=torch.int32, device=runner.device)
        self._earlier = self._earlier.expand(most_drafts, -1).tril(-1)

    def slots(self, requests: int) -> Tensor:
        """Where `build` puts them, in a graph's replay too."""
        return self._buffers.take("slots", requests, dtype=self._slots_by_request.dtype)

    def build(self, batch: ForwardBatch, trees: Tensor | None) -> LinearStep:
        requests, mode = len(batch.req_pool_indices), batch.logical_forward_mode
        slots = torch.index_select(
            self._slots_by_request, 0, batch.req_pool_indices, out=self.slots(requests)
        )
        if mode.is_target_verify():
            queries = batch.spec_info.draft_token_num
            return LinearStep(requests * queries, queries, self._drafts(slots, queries, trees))
        if mode.is_decode_or_idle():
            return LinearStep(requests, 1, {"slots": slots} | self._checkpoints(batch, is_decode=True))
        has_prefix = self._buffers.take("has prefix", requests, dtype=torch.bool)
        indices = {
            "slots": slots,
            "cu_seqlens": self._buffers.offsets("queries", batch.extend_seq_lens),
            "has_initial_state": torch.gt(batch.extend_prefix_lens, 0, out=has_prefix),
        }
        indices |= self._checkpoints(batch, is_decode=False)
        return LinearStep(int(sum(batch.extend_seq_lens_cpu)), None, indices)

    def _checkpoints(self, batch: ForwardBatch, is_decode: bool) -> dict[str, Tensor]:
        """The states that the radix cache tracks: after a decode's token, or a prompt's last whole chunk."""
        if batch.mamba_track_mask is None or (not is_decode and batch.mamba_track_seqlens is None):
            return {}
        slots = self._buffers.copy("checkpoints", batch.mamba_track_indices).mul_(batch.mamba_track_mask)
        offsets = self._buffers.take("checkpoint offsets", len(slots))
        if is_decode:
            offsets.fill_(1)
        else:
            chunk = mamba_cache_chunk_size()
            offsets.copy_(batch.mamba_track_seqlens).sub_(batch.extend_prefix_lens)
            offsets.floor_divide_(chunk).mul_(chunk)
        return {"checkpoint_slots": slots[:, None], "checkpoint_offsets": offsets[:, None]}

    def _drafts(self, slots: Tensor, queries: int, trees: Tensor | None) -> dict[str, Tensor]:
        """A request's scratch row is its place in the batch. Padding may lie past the last, and is empty."""
        buffers, requests = self._buffers, len(slots)
        scratch = buffers.numbers("draft slots", requests * self._most_drafts).view(requests, -1)
        indices = {
            "read_slots": slots,
            "draft_slots": scratch[:, :queries],
            "seq_lens": buffers.copy("lengths", slots).clamp_(max=1).mul_(queries),
        }
        if trees is not None:  # a draft's parent is the last of its ancestors
            ancestors = buffers.copy("ancestors", trees).mul_(self._earlier[:queries, :queries])
            indices["parents"] = torch.amax(ancestors, -1, out=buffers.take("parents", requests, queries))
            indices["parents"].sub_(1)
        return indices


def blank_steps(requests: int, tokens: int) -> list[LinearStep]:
    """Steps of every form without memory, to plan with. Each comes with one request, and with the most."""
    steps, drafts = [], get_spec().speculative_num_draft_tokens
    for count in sorted({1, requests}):
        each, column = blank(count), blank(count, 1)
        plain = {"slots": each}
        ragged = {"cu_seqlens": blank(count + 1), "has_initial_state": blank(count, dtype=torch.bool)}
        for indices in (plain, plain | {"checkpoint_slots": column, "checkpoint_offsets": column}):
            steps.append(LinearStep(count, 1, indices))
            steps += [LinearStep(n, None, indices | ragged) for n in (count, max(count, tokens))]
        if drafts:
            chains = {"read_slots": each, "draft_slots": blank(count, drafts), "seq_lens": each}
            forms = chains, chains | {"parents": blank(count, drafts)}
            steps += [LinearStep(count * drafts, drafts, indices) for indices in forms]
    return steps
