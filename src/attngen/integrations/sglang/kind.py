"""What the kinds of attention share: ordinary, latent, sharded and sparse."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from attngen.integrations.sglang.memory import Buffers, workspace_for
from attngen.integrations.sglang.steps import Step

Result = Tensor | tuple[Tensor, Tensor]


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

    @abstractmethod
    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        """Plans every layer's calls. `drafts` is the size of the trees to verify, if there are any."""

    @abstractmethod
    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        """Adds to a step what this kind's layers share."""

    @abstractmethod
    def run(self, step: Step, call: LayerCall) -> Result:
        """Caches the layer's keys and values, and attends."""
