"""Finds a model's linear layers, and plans their calls before their pool exists."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.configs.hybrid_arch import hybrid_gdn_config, hybrid_kda_config, mamba2_config
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.runtime_context import get_exec, get_schedule, get_spec
from torch import nn

import attngen
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang.linear import norms
from attngen.integrations.sglang.linear.layers import DeltaRuleLayer, Mamba2Layer
from attngen.integrations.sglang.linear.steps import States, blank_steps

_PLANNED_REQUESTS = 256  # where SGLang has yet to derive its limit


class LinearModel:
    """`layers` is empty if they are of a kind that attngen lacks."""

    def __init__(self, runner: Any) -> None:
        self._dtype = runner.model_config.dtype
        gdn, kda, mamba = (
            find(runner.model_config) for find in (hybrid_gdn_config, hybrid_kda_config, mamba2_config)
        )
        self.config, self.is_mamba2 = gdn or kda or mamba, not (gdn or kda)
        is_deterministic = get_exec().deterministic.enable_deterministic_inference
        self.layers: dict[nn.Module, Any] = {}
        self._first: tuple[str, Any] | None = None  # all have one pool, and so the same sizes
        self._norms: list[Any] = []
        for name, module in runner.model.named_modules():
            if mamba and type(module) is MambaMixer2:
                self.layers[module] = Mamba2Layer(module, is_deterministic)
            elif (gdn or kda) and type(module) is RadixLinearAttention:
                self.layers[module] = DeltaRuleLayer(module, is_deterministic, is_kda=not gdn)
                self._norms += norms.norms_of(runner.model.get_submodule(name.rpartition(".")[0]))
            else:
                continue
            self._first = self._first or (name, self.layers[module])

    def plan(self, plan: Callable[..., object]) -> None:
        """Hands `plan` each call, after its purpose."""
        assert self._first is not None
        (name, layer), drafts = self._first, get_spec().speculative_num_draft_tokens
        plan, cache = partial(plan, name), self.config.mamba2_cache_params
        conv, mixer = (
            States(blank(2, *shape, dtype=dtype), blank(2, drafts, *shape, dtype=dtype) if drafts else None)
            for shape, dtype in [
                (cache.shape.conv[0], cache.dtype.conv),
                (cache.shape.temporal, cache.dtype.temporal),
            ]
        )
        schedule = get_schedule()
        tokens = max(schedule.chunked_prefill_size or 0, 0) or schedule.max_prefill_tokens
        for step in blank_steps(schedule.max_running_requests or _PLANNED_REQUESTS, tokens):
            layer.plan(step, conv, mixer, self._dtype, plan)
        for norm in self._norms[:1]:
            rows = blank(1, *cache.shape.temporal[:2], dtype=self._dtype)
            norms.normalize(norm, rows, rows, plan)
        if drafts:
            plan(attngen.buffers.copy_batch, mixer.drafts, mixer.pool, blank(1), blank(1), blank(1))

    def take_over_norms(self) -> None:
        for norm in self._norms:
            norm.forward = partial(norms.normalize, norm)
