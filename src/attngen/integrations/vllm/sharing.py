"""The groups of requests that share a prefix, which a builder finds once a step for its layers."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs

import attngen
from attngen.integrations._serving.planning import blank
from attngen.integrations._serving.sharing import FEWEST_KEYS, MOST_REQUESTS, can_find_prefixes, may_pay
from attngen.integrations.vllm.common import engine_device
from attngen.integrations.vllm.steps import Step


def may_share_prefixes(config: Any) -> bool:
    is_wanted = config.cache_config.enable_prefix_caching and not envs.VLLM_BATCH_INVARIANT
    return bool(is_wanted) and can_find_prefixes(engine_device())


def planned_prefixes(step: Step, is_shared: bool) -> list[Tensor | None]:
    """The values of `shared_prefixes` that a layer may get in such a step."""
    requests = len(step.seq_lens)
    return [None, blank(requests, 2)] if is_shared and may_pay(requests, requests) else [None]


class PrefixFinder:
    """Its results lie in one tensor, which graphs follow. One that is left stale only costs them time."""

    def __init__(self, block_size: int, device: torch.device) -> None:
        self._block_size = block_size
        self._held = torch.full((MOST_REQUESTS, 2), -1, dtype=torch.int32, device=device)

    def find_if_it_may_pay(
        self, table: Tensor, seq_lens: Tensor, decodes: int, longest: int
    ) -> Tensor | None:
        """For a capture, vLLM gives the model's limit as `longest`."""
        is_worthwhile = longest > FEWEST_KEYS and may_pay(decodes, len(seq_lens))
        return self.find(table, seq_lens) if is_worthwhile else None

    def find(self, table: Tensor, seq_lens: Tensor) -> Tensor:
        out = self._held[: len(seq_lens)]
        return attngen.find_shared_prefixes(table, seq_lens, page_size=self._block_size, out=out)
