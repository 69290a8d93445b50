"""Multi-head latent attention.

A DeepSeek layer calls in one of two forms: absorbed, over the cache's rows, or with keys and values that it
has expanded from them itself, for a prompt or a chunk of its prefix.
"""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.models.deepseek_common.attention_backend_handler import (
    AttentionBackendRegistry,
    handle_attention_fa3,
)
from torch import Tensor

import attngen
from attngen import mla
from attngen.integrations._serving.interface import require_members
from attngen.integrations._serving.planning import blank, require_kernels
from attngen.integrations.sglang import layers
from attngen.integrations.sglang.steps import Step, offsets_of
from attngen_sglang import NAME

require_members(
    ForwardBatch,
    "attn_attend_prefix_cache mha_one_shot mha_return_lse prefix_chunk_cu_seq_lens prefix_chunk_idx",
)


class LatentAttention:
    # FlashAttention 3's rule for when to expand suits these kernels too.
    _choose_form = staticmethod(handle_attention_fa3)

    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        self._runner = runner
        self._is_deterministic = is_deterministic
        self._latent_dim: int = runner.model_config.kv_lora_rank
        self._rope_dim: int = runner.model_config.qk_rope_head_dim
        AttentionBackendRegistry.register(NAME, self._choose_form)

    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        """`drafts` is the size of the trees to verify, if there are any."""
        runner, planned = self._runner, set()
        for name, layer, caller in layers.layers_of(runner.model):
            layers.require_values(name, layer, layers.PLAIN_LATENT_LAYER)
            if layers.has_sinks(caller):
                raise ValueError(f"The attention back end attngen does not serve sinks with MLA, in {name}.")
            if (shape := (layer.tp_q_head_num, layer.head_dim, layer.v_head_dim)) in planned:
                continue
            planned.add(shape)
            for step in steps:
                q = blank(len(step.kv_lens) * step.max_seqlen_q, *shape[:2], dtype=runner.dtype)
                if self._is_absorbed(layer):
                    self._require(name, self._append, q[:, :1], self._cache_of(layer), blank(len(q)))
                    self._plan_absorbed(name, layer, q, step, drafts)
                else:
                    self._plan_expanded(name, layer, q, step)

    def _plan_absorbed(
        self, name: str, layer: RadixAttention, q: Tensor, step: Step, drafts: int | None
    ) -> None:
        self._require(name, mla.schedule, step.kv_lens)
        self._require(name, self._attend, q, self._cache_of(layer), step, layer.scaling)
        if step.max_seqlen_q == drafts:
            step = step._replace(tree=blank(len(q), drafts))
            self._require(name, self._attend, q, self._cache_of(layer), step, layer.scaling)

    def _plan_expanded(self, name: str, layer: RadixAttention, q: Tensor, step: Step) -> None:
        v = blank(*q.shape[:2], layer.v_head_dim, dtype=q.dtype)
        for causal in (False, True):
            offsets = {"cu_seqlens_q": step.cu_seqlens_q, "cu_seqlens_k": step.cu_seqlens_q}
            options = {"max_seqlen_q": step.max_seqlen_q, "causal": causal, "return_softmax": "lse"}
            self._require(name, attngen.attention, q, q, v, **offsets, **options)

    def _require(self, name: str, /, *call: Any, **options: Any) -> None:
        require_kernels(name, torch.device(self._runner.device), *call, **options)

    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        if trees is not None:
            # The prefix is read once for all drafts, and then each draft's own path by its slots.
            slots = batch.out_cache_loc.view(len(trees), 1, -1).int()
            tree = torch.where(trees, slots, -1).flatten(0, 1)
            step = step._replace(kv_lens=step.kv_lens - step.max_seqlen_q, tree=tree)
        elif batch.forward_mode.is_extend_without_speculative():
            step = step._replace(cu_seqlens_k=offsets_of(step.kv_lens))
        # A schedule for lengths of 0 splits no request.
        lengths = torch.zeros_like(step.kv_lens) if self._is_deterministic else step.kv_lens
        return step._replace(schedule=mla.schedule(lengths))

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
        layers.refuse_keywords(others)
        q, out = q.reshape(-1, layer.tp_q_head_num, layer.head_dim), layers.output_of(layer, batch)
        if not self._is_absorbed(layer):
            return self._attend_expanded(q, k, v, step, batch, layer.scaling, out)
        cache = self._cache_of(layer)
        if save_kv_cache:
            self._append(k, cache, batch.out_cache_loc)
        return self._attend(q, cache, step, layer.scaling, out).flatten(1)

    def _is_absorbed(self, layer: RadixAttention) -> bool:
        return bool(layer.tp_k_head_num == 1 and layer.head_dim == self._latent_dim + self._rope_dim)

    def _cache_of(self, layer: RadixAttention) -> Tensor:
        rows: Tensor = self._runner.token_to_kv_pool.layer_router.read(layer.layer_id).key()
        if rows.shape[-1] != self._latent_dim + self._rope_dim:  # FP8 with scales among its bytes
            rows = rows.view(torch.uint8)
        return rows.view(-1, self._runner.page_size, *rows.shape[1:])

    def _append(self, k: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Without a scale, as SGLang itself writes the rows of a prompt."""
        latent, k_pe = k[:, 0, : self._latent_dim], k[:, 0, self._latent_dim :]
        mla.append(latent, k_pe if self._rope_dim else None, cache, slot_mapping=slots)

    def _attend(
        self, q: Tensor, cache: Tensor, step: Step, scale: float, out: Tensor | None = None
    ) -> Tensor:
        if step.tree is None:
            result: Tensor = self._decode(q, cache, step, scale, causal=True, out=out)
            return result
        prefix = self._decode(q, cache, step, scale, causal=False, return_softmax="lse")
        path = mla.sparse(q, cache, step.tree, scale=scale, rope_dim=self._rope_dim, return_softmax="lse")
        return attngen.merge([prefix[0], path[0]], [prefix[1], path[1]], out=out)[0]

    def _decode(self, q: Tensor, cache: Tensor, step: Step, scale: float, **options: Any) -> Any:
        return mla.decode(
            q,
            cache,
            step.page_table,
            step.kv_lens,
            cu_seqlens_q=step.cu_seqlens_q,
            max_seqlen_q=step.max_seqlen_q,
            schedule=step.schedule,
            scale=scale,
            rope_dim=self._rope_dim,
            **options,
        )

    def _attend_expanded(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        step: Step,
        batch: ForwardBatch,
        scale: float,
        out: Tensor | None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if batch.attn_attend_prefix_cache:
            cu_seqlens_k = batch.prefix_chunk_cu_seq_lens[batch.prefix_chunk_idx]
        else:
            cu_seqlens_k = step.cu_seqlens_k if batch.mha_one_shot else step.cu_seqlens_q
        return attngen.attention(
            q,
            k,
            v,
            cu_seqlens_q=step.cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=step.max_seqlen_q,
            causal=not batch.attn_attend_prefix_cache,
            scale=scale,
            return_softmax="lse" if batch.mha_return_lse else None,
            out=out,
        )
