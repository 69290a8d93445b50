"""Multi-head latent attention.

A DeepSeek layer calls in one of two forms: absorbed, over the cache's rows, or with keys and values that it
has expanded from them itself, for a prompt or a chunk of its prefix.
"""

from collections.abc import Sequence
from functools import partial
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
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang import layers
from attngen.integrations.sglang.kind import AttentionKind, LayerCall, Result
from attngen.integrations.sglang.steps import Step
from attngen_sglang import NAME

require_members(
    ForwardBatch,
    "attn_attend_prefix_cache mha_one_shot mha_return_lse prefix_chunk_cu_seq_lens prefix_chunk_idx",
)


class LatentAttention(AttentionKind):
    # FlashAttention 3's rule for when to expand suits these kernels too.
    _choose_form = staticmethod(handle_attention_fa3)

    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        super().__init__(runner, is_deterministic)
        self._latent_dim: int = runner.model_config.kv_lora_rank
        self._rope_dim: int = runner.model_config.qk_rope_head_dim
        AttentionBackendRegistry.register(NAME, self._choose_form)

    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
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
                    self.workspace.plan(name, self._append, q[:, :1], self._cache_of(layer), blank(len(q)))
                    self._plan_absorbed(name, layer, q, step, drafts)
                else:
                    self._plan_expanded(name, layer, q, step)

    def _plan_absorbed(
        self, name: str, layer: RadixAttention, q: Tensor, step: Step, drafts: int | None
    ) -> None:
        self.workspace.plan(name, mla.schedule, step.kv_lens)
        forms = [step, step._replace(tree=blank(len(q), drafts))] if step.max_seqlen_q == drafts else [step]
        for form in [*forms, *map(self._with_shared_prefixes, forms)]:
            self.workspace.plan(name, self._attend, q, self._cache_of(layer), form, layer.scaling)

    def _plan_expanded(self, name: str, layer: RadixAttention, q: Tensor, step: Step) -> None:
        v = blank(*q.shape[:2], layer.v_head_dim, dtype=q.dtype)
        for causal in (False, True):
            offsets = {"cu_seqlens_q": step.cu_seqlens_q, "cu_seqlens_k": step.cu_seqlens_q}
            options = {"max_seqlen_q": step.max_seqlen_q, "causal": causal, "return_softmax": "lse"}
            self.workspace.plan(name, attngen.attention, q, q, v, **offsets, **options)

    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        if trees is not None:
            # The prefix is read once for all drafts, and then each draft's own path by its slots.
            slots = self.buffers.copy("paths", batch.out_cache_loc.view(len(trees), 1, -1).expand_as(trees))
            paths = slots.add_(1).mul_(trees).sub_(1)  # -1 for a draft that is not on the path
            step = step._replace(kv_lens=step.kv_lens.sub_(step.max_seqlen_q), tree=paths.flatten(0, 1))
        elif batch.forward_mode.is_extend_without_speculative():
            step = step._replace(cu_seqlens_k=self.buffers.offsets("keys", step.kv_lens))
        lengths = step.kv_lens
        if self._is_deterministic:  # a schedule for lengths of 0 splits no request
            lengths = self.buffers.take("no lengths", len(lengths)).zero_()
        # A draft model's steps are all prepared before the first runs, and each has lengths of its own.
        schedule = self.buffers.take(("schedule", step.draft_level), len(lengths) + 1)
        return self._with_shared_prefixes(step._replace(schedule=mla.schedule(lengths, out=schedule)))

    def run(self, step: Step, call: LayerCall) -> Result:
        call.take()  # it serves no keyword
        if not self._is_absorbed(call.layer):
            return self._attend_expanded(step, call)
        cache = self._cache_with(call, call.batch.out_cache_loc)
        result: Tensor = self.workspace.run(self._attend, call.q, cache, step, call.layer.scaling, call.out)
        return result

    def _is_absorbed(self, layer: RadixAttention) -> bool:
        return bool(layer.tp_k_head_num == 1 and layer.head_dim == self._latent_dim + self._rope_dim)

    def _cache_of(self, layer: RadixAttention) -> Tensor:
        rows: Tensor = self._runner.token_to_kv_pool.layer_router.read(layer.layer_id).key()
        if rows.shape[-1] != self._latent_dim + self._rope_dim:  # FP8 with scales among its bytes
            rows = rows.view(torch.uint8)
        return rows.view(-1, self._runner.page_size, *rows.shape[1:])

    def _cache_with(self, call: LayerCall, slots: Tensor) -> Tensor:
        """The layer's cache, once the call's rows are in it."""
        cache = self._cache_of(call.layer)
        if call.saves:
            self._append(call.k, cache, slots)
        return cache

    def _append(self, k: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Without a scale, as SGLang itself writes the rows of a prompt."""
        latent, k_pe = k[:, 0, : self._latent_dim], k[:, 0, self._latent_dim :]
        mla.append(latent, k_pe if self._rope_dim else None, cache, slot_mapping=slots)

    def _attend(
        self,
        q: Tensor,
        cache: Tensor,
        step: Step,
        scale: float,
        out: Tensor | None = None,
        **options: Any,
    ) -> Any:
        if step.tree is None:
            return self._decode(q, cache, step, scale, causal=True, out=out, **options)
        options["return_softmax"] = "lse"
        (path, path_lse), lse = self._held_results("path", q), self._held_lse("prefix", q)
        out, _ = self._decode(q, cache, step, scale, causal=False, out=out, softmax_out=lse, **options)
        options |= {"out": path, "softmax_out": path_lse}
        mla.sparse(q, cache, step.tree, scale=scale, rope_dim=self._rope_dim, **options)
        return attngen.merge([out, path], [lse, path_lse], out=out, softmax_out=lse)[0]

    def _held_results(self, name: str, q: Tensor) -> tuple[Tensor, Tensor]:
        """Room for the output and the LSE of absorbed queries."""
        take = blank if q.is_meta else partial(self.buffers.take, name)
        return take(*q.shape[:2], self._latent_dim, dtype=q.dtype), self._held_lse(name, q)

    def _held_lse(self, name: str, q: Tensor) -> Tensor:
        take = blank if q.is_meta else partial(self.buffers.take, (name, "lse"))
        return take(*q.shape[:2], dtype=torch.float32)

    def _decode(self, q: Tensor, cache: Tensor, step: Step, scale: float, **options: Any) -> Any:
        return mla.decode(
            q,
            cache,
            step.page_table,
            step.kv_lens,
            cu_seqlens_q=step.cu_seqlens_q,
            max_seqlen_q=step.max_seqlen_q,
            schedule=step.schedule,
            shared_prefixes=step.shared_prefixes,
            scale=scale,
            rope_dim=self._rope_dim,
            **options,
        )

    def _attend_expanded(self, step: Step, call: LayerCall) -> Result:
        batch = call.batch
        if batch.attn_attend_prefix_cache:
            cu_seqlens_k = batch.prefix_chunk_cu_seq_lens[batch.prefix_chunk_idx]
        else:
            cu_seqlens_k = step.cu_seqlens_k if batch.mha_one_shot else step.cu_seqlens_q
        # SGLang keeps the new keys' LSE while it attends the first chunk, and merges each into a new tensor.
        part = "chunk" if batch.attn_attend_prefix_cache else "new keys"
        result: Result = self.workspace.run(
            attngen.attention,
            call.q,
            call.k,
            call.v,
            cu_seqlens_q=step.cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_q=step.max_seqlen_q,
            causal=not batch.attn_attend_prefix_cache,
            scale=call.layer.scaling,
            return_softmax="lse" if batch.mha_return_lse else None,
            out=call.out,
            softmax_out=self._held_lse(part, call.q) if batch.mha_return_lse else None,
        )
        return result
