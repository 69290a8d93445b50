"""The batches that each layer plans its calls for at start-up."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.v1.attention.backend import max_decode_query_len

from attngen.integrations._serving.planning import blank, require_kernels
from attngen.integrations.vllm.common import engine_device

_PLANNED_SLOTS = 1 << 24
_planned: dict[Hashable, int] = {}


class Step(NamedTuple):
    """A batch without memory."""

    tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor


class Limits(NamedTuple):
    """Of the batches that the engine may form."""

    requests: int
    tokens: int
    decode_len: int  # with drafts
    keys: int  # of one request
    block_size: int

    @classmethod
    def of(cls, config: Any, block_size: int) -> "Limits":
        batches = config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens
        return cls(*batches, max_decode_query_len(config), config.model_config.max_model_len, block_size)

    @property
    def blocks(self) -> int:
        """Stands for the size of the cache, which is not known yet."""
        return max(self.keys, _PLANNED_SLOTS) // self.block_size + 1

    def step(self, requests: int, length: int) -> Step:
        tokens, columns = min(requests * length, self.tokens), -(-self.keys // self.block_size)
        indices = blank(requests + 1), blank(requests), blank(requests, columns)
        return Step(tokens, length, *indices, blank(tokens, dtype=torch.int64))

    def extremes(self) -> list[Step]:
        """The smallest and largest batches of decodes, drafts and prompts."""
        lengths = {1, self.decode_len, self.tokens}
        return [self.step(requests, length) for requests in {1, self.requests} for length in lengths]

    def steps(self) -> list[Step]:
        """Batches of middling size may take other kernels, and more scratch memory, than the extremes."""
        lengths = {*range(1, self.decode_len + 1), *_ladder(self.tokens)}
        return [self.step(requests, length) for requests in _ladder(self.requests) for length in lengths]


def _ladder(most: int) -> set[int]:
    """1, 2, 3, 4, 6, 8, 12 and so on."""
    return {min(first << power, most) for first in (1, 3) for power in range(most.bit_length() + 1)}


def plan(
    purpose: str,
    form: Hashable,
    limits: Limits,
    rehearse: Callable[[Step], object],
    steps: Callable[[Limits], list[Step]] = Limits.steps,
) -> int:
    """Requires the kernels of all that `rehearse` calls, and gives the bytes of workspace to hold for it.

    Args:
        form: All that tells this layer's calls from another's. Layers of one form are planned once.
    """
    if (key := (form, limits)) not in _planned:
        device = engine_device()
        most = max(require_kernels(purpose, device, rehearse, step) for step in steps(limits))
        _planned[key] = most + most // 8  # for the batches between those that are planned
    return _planned[key]
