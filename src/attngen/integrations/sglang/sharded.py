"""MLA under decode context parallelism, where the ranks take turns at holding a request's tokens.

In decode each rank attends its own tokens, and SGLang merges the results by their LSE. For a prompt SGLang
gathers the prefix itself, and expands it.
"""

import math
from typing import Any

import torch
from sglang.srt.layers.dcp.layout import get_dcp_lens, is_mla_dcp_lse_base_on_e, localize_dcp_indices
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from attngen.integrations.sglang import layers
from attngen.integrations.sglang.latent import LatentAttention
from attngen.integrations.sglang.steps import Step
from attngen_sglang import NAME


class ShardedLatentAttention(LatentAttention):
    @staticmethod
    def _choose_form(attn: object, forward_batch: ForwardBatch) -> AttnForwardMethod:
        is_decode = forward_batch.forward_mode.is_decode_or_idle()
        return AttnForwardMethod.MLA if is_decode else AttnForwardMethod.MHA_CHUNKED_KV

    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        super().__init__(runner, is_deterministic)
        # SGLang takes an LSE only from these, and hands them the rotated parts of q and k apart.
        FORWARD_ABSORB_CORE_ATTENTION_BACKENDS.append(NAME)

    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        if batch.forward_mode.is_decode():
            place = get_parallel().attn_dcp_size, get_parallel().attn_dcp_rank
            own_slots = localize_dcp_indices(batch.out_cache_loc, *place)
            step = step._replace(kv_lens=get_dcp_lens(step.kv_lens, *place), own_slots=own_slots)
        return super().prepare(step, batch, trees)

    def run(
        self,
        step: Step,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        batch: ForwardBatch,
        save_kv_cache: bool,
        **others: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if step.own_slots is None:
            return super().run(step, q, k, v, layer, batch, save_kv_cache, **others)
        q, k = torch.cat([q, others.pop("q_rope")], -1), torch.cat([k, others.pop("k_rope")], -1)
        layers.refuse_keywords(others)
        cache = self._cache_of(layer)
        if save_kv_cache:
            self._append(k, cache, step.own_slots)
        out, lse = self._decode(q, cache, step, layer.scaling, causal=False, return_softmax="lse")
        return out.flatten(1), lse if is_mla_dcp_lse_base_on_e(NAME) else lse * math.log2(math.e)
