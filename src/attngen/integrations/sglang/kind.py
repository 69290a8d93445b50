"""What the kinds of attention share: ordinary, latent, sharded, sparse, and those of single models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_memory, get_spec
from torch import Tensor

import attngen
from attngen.integrations._serving.planning import blank
from attngen.integrations._serving.sharing import can_find_prefixes, may_pay
from attngen.integrations.sglang.memory import Buffers, workspace_for
from attngen.integrations.sglang.steps import Step

Result = Tensor | tuple[Tensor | None, Tensor]


class LayerCall(NamedTuple):
    """`q` is `[tokens, heads, dim]`. A layer that only reads the cache may have None for `k` and `v`."""

    q: Tensor
    k: Tensor
    v: Tensor
    layer: RadixAttention
    batch: ForwardBatch
    saves: bool
    keywords: dict[str, Any]

    @property
    def out(self) -> Tensor | None:
        """Where SGLang wants the result, if it has a place for it."""
        out: Tensor | None = self.batch._attn_output
        return None if out is None else out.view(-1, self.layer.tp_q_head_num, self.layer.v_head_dim)

    def take(self, *names: str) -> list[Any]:
        """The values of these keywords. It refuses others, which first show when SGLang warms up."""
        others = [(name, value) for name, value in self.keywords.items() if name not in names]
        if given := [name for name, value in others if value is not None and value is not False]:
            raise ValueError(f"The attention back end attngen does not serve the layer's {', '.join(given)}.")
        return [self.keywords.get(name) for name in names]


class AttentionKind(ABC):
    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        self._runner = runner
        self._is_deterministic = is_deterministic
        self.buffers = Buffers(torch.device(runner.device))
        self.workspace = workspace_for(runner)
        # The branches of a draft's tree share their request's pages even without the radix cache.
        has_branches = runner.is_draft_worker and (get_spec().speculative_eagle_topk or 1) > 1
        may_share = (has_branches or not get_memory().disable_radix_cache) and not is_deterministic
        self._shares_prefixes = may_share and can_find_prefixes(torch.device(runner.device))

    @abstractmethod
    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        """Plans every layer's calls. `drafts` is the size of the trees to verify, if there are any."""

    @abstractmethod
    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        """Adds to a step what this kind's layers share."""

    @abstractmethod
    def run(self, step: Step, call: LayerCall) -> Result:
        """Caches the layer's keys and values, and attends."""

    def _with_shared_prefixes(self, step: Step) -> Step:
        """A draft model's steps have one page table, so the groups of the first serve them all."""
        requests = len(step.kv_lens)
        if not self._shares_prefixes or not may_pay(requests - step.prompts, requests):
            return step
        if step.kv_lens.is_meta:
            return step._replace(shared_prefixes=blank(requests, 2))
        groups = self.buffers.take("shared prefixes", requests, 2)
        if step.draft_level == 0:
            attngen.find_shared_prefixes(
                step.page_table, step.kv_lens, page_size=self._runner.page_size, out=groups
            )
        return step._replace(shared_prefixes=groups)
