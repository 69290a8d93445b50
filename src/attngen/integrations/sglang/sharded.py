"""MLA under decode context parallelism, where the ranks take turns at holding a request's tokens.

In decode each rank attends its own tokens, and SGLang merges the results by their LSE. For a prompt SGLang
gathers the prefix itself, and expands it.
"""

import math
from typing import Any

import torch
from sglang.srt.layers.dcp.layout import get_dcp_lens, is_mla_dcp_lse_base_on_e, localize_dcp_indices
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from sglang.srt.models.deepseek_common.utils import FORWARD_ABSORB_CORE_ATTENTION_BACKENDS
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from attngen.integrations.sglang.kind import LayerCall, Result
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

    def run(self, step: Step, call: LayerCall) -> Result:
        if step.own_slots is None:
            return super().run(step, call)
        q_rope, k_rope = call.take("q_rope", "k_rope")
        q, k = self._joined("q", call.q, q_rope), self._joined("k", call.k, k_rope)
        cache = self._cache_with(call._replace(k=k), step.own_slots)
        out, lse = self._held_results("share", q)
        results = {"return_softmax": "lse", "out": out, "softmax_out": lse}
        self.workspace.run(self._decode, q, cache, step, call.layer.scaling, causal=False, **results)
        return out.flatten(1), lse if is_mla_dcp_lse_base_on_e(NAME) else lse.mul_(math.log2(math.e))

    def _joined(self, name: str, latent: Tensor, rotated: Tensor) -> Tensor:
        shape = *latent.shape[:-1], self._latent_dim + self._rope_dim
        return torch.cat([latent, rotated], -1, out=self.buffers.take(name, *shape, dtype=latent.dtype))
