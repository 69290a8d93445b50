"""DeepSeek's sparse attention: the indexer chooses slots, and absorbed MLA attends to them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod
from torch import Tensor

from attngen import indexer, mla
from attngen._layer.compression import PackedRows
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang import layers
from attngen.integrations.sglang.kind import LayerCall, Result
from attngen.integrations.sglang.latent import LatentAttention
from attngen.integrations.sglang.steps import Step

require_parameters(Indexer._get_q_k_bf16, "q_lora x positions enable_dual_stream forward_batch")
require_parameters(Indexer._project_head_gates, "x")
require_parameters(Indexer.forward_k_only, "x positions forward_batch layer_id")

_PLAIN_INDEXER = {"__class__": Indexer, "linear_gate": None, "num_init_tokens": 0, "num_local_tokens": 0}
_SCALE_BYTES = 4


class SparseAttention(LatentAttention):
    @staticmethod
    def _choose_form(attn: object, forward_batch: ForwardBatch) -> AttnForwardMethod:
        return AttnForwardMethod.MLA

    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        super().__init__(runner, is_deterministic)
        modules = runner.model.named_modules()
        self._indexers = {name: module for name, module in modules if name.endswith(".indexer")}
        for name, module in self._indexers.items():
            layers.require_values(name, module, _PLAIN_INDEXER)
            # SGLang's own methods call DeepGEMM, whichever back end is chosen.
            module.forward = partial(self._index, module)
            module.forward_k_only = partial(self._index_keys_only, module)

    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        super().plan(steps, drafts)
        for name, module in list(self._indexers.items())[:1]:
            cache = self._index_cache_of(module)
            for step in steps:
                tokens = len(step.kv_lens) * step.max_seqlen_q
                q = blank(tokens, module.n_heads, module.head_dim, dtype=self._runner.dtype)
                self.workspace.plan(name, indexer.append, q[:, 0], cache, slot_mapping=blank(tokens))
                for form in (
                    step,
                    self._with_packed_keys(step, tokens, [step.max_seqlen_q] * len(step.kv_lens)),
                ):
                    weights = blank(tokens, module.n_heads, dtype=torch.float32)
                    self.workspace.plan(
                        name, self._select, q, weights, cache, form, blank(tokens, module.index_topk)
                    )

    def _plan_absorbed(
        self, name: str, layer: RadixAttention, q: Tensor, step: Step, drafts: int | None
    ) -> None:
        for module in list(self._indexers.values())[:1]:
            call = mla.sparse, q, self._cache_of(layer), blank(len(q), module.index_topk)
            self.workspace.plan(name, *call, **self._options_of(layer))

    def _plan_expanded(self, name: str, layer: RadixAttention, q: Tensor, step: Step) -> None:
        """That form is never chosen."""

    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        if not batch.forward_mode.is_extend_without_speculative():
            return step
        pairs = zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
        return self._with_packed_keys(step, sum(batch.extend_seq_lens_cpu), [old + new for old, new in pairs])

    def run(self, step: Step, call: LayerCall) -> Result:
        (slots,) = call.take("topk_indices")
        cache = self._cache_with(call, call.batch.out_cache_loc)
        result: Tensor = self.workspace.run(
            mla.sparse, call.q, cache, slots, **self._options_of(call.layer), out=call.out
        )
        return result

    def _options_of(self, layer: RadixAttention) -> dict[str, Any]:
        return {"scale": layer.scaling, "rope_dim": self._rope_dim, "batch_invariant": self._is_deterministic}

    def _index(
        self,
        module: Indexer,
        *,
        x: Tensor,
        q_lora: Tensor,
        positions: Tensor,
        forward_batch: ForwardBatch,
        layer_id: int,
        return_indices: bool = True,
    ) -> Tensor | None:
        """Caches the keys, and gives the slots that each token attends."""
        step = get_attn_backend().resolve(forward_batch.forward_mode).forward_metadata
        if forward_batch.forward_mode.is_idle():
            return torch.full((len(x), module.index_topk), -1, dtype=torch.int32, device=x.device)
        q, k, weights = module._get_q_k_bf16(q_lora, x, positions, False, forward_batch)
        cache = self._index_cache_of(module)
        indexer.append(k, cache, slot_mapping=forward_batch.out_cache_loc)
        if not return_indices:
            return None
        # The model also scales the weights by positive constants, which change no choice.
        weights = module._project_head_gates(x) if weights is None else weights
        keys = step.packed_keys  # rows beyond the step's are padding
        rows = len(step.kv_lens) * step.max_seqlen_q if keys is None else len(keys.ends)
        weights = self.buffers.converted("index weights", weights[:rows], torch.float32)
        slots = self.buffers.take("chosen slots", len(q), module.index_topk)
        self.workspace.run(self._select, q[:rows], weights, cache, step, slots[:rows])
        if rows < len(q):
            slots[rows:] = -1
        return slots

    def _index_keys_only(
        self, module: Indexer, *, x: Tensor, positions: Tensor, forward_batch: ForwardBatch, layer_id: int
    ) -> None:
        k = module._get_k_bf16(x, positions)
        indexer.append(k, self._index_cache_of(module), slot_mapping=forward_batch.out_cache_loc)

    def _index_cache_of(self, module: Indexer) -> Tensor:
        pages: Tensor = self._runner.token_to_kv_pool.get_index_k_with_scale_buffer(module.layer_id)
        return pages.view(len(pages), self._runner.page_size, 1, module.head_dim + _SCALE_BYTES)

    def _take(self, like: Tensor, name: str, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return blank(*shape, dtype=dtype) if like.is_meta else self.buffers.take(name, *shape, dtype=dtype)

    def _with_packed_keys(self, step: Step, queries: int, lengths: list[int]) -> Step:
        offsets = (
            step.cu_seqlens_q if step.kv_lens.is_meta else self.buffers.offsets("index keys", step.kv_lens)
        )
        names = "index sequences", "index starts", "index ends"
        sequences, starts, ends = (self._take(offsets, name, queries) for name in names)
        if not offsets.is_meta:
            numbers = self.buffers.numbers("index queries", queries)
            torch.searchsorted(step.cu_seqlens_q[1:], numbers, right=True, out_int32=True, out=sequences)
            torch.index_select(offsets, 0, sequences, out=starts)
            shifts = torch.sub(
                offsets, step.cu_seqlens_q, out=self.buffers.take("index shifts", len(offsets))
            )
            torch.index_select(shifts[1:], 0, sequences, out=ends).add_(numbers).add_(1)
        return step._replace(
            packed_keys=PackedRows(offsets, sum(lengths), max(lengths), sequences, starts, ends)
        )

    def _select(
        self, q: Tensor, weights: Tensor, cache: Tensor, step: Step, out: Tensor, **options: Any
    ) -> None:
        options |= {"k": out.shape[1], "out": out}
        if (keys := step.packed_keys) is None:
            q = torch.unflatten(q, 0, (-1, step.max_seqlen_q))
        queries = indexer.quantize(q, out=self._held_pair(q, "index q", *q.shape))
        if keys is None:
            indexer.paged_select(
                queries, cache, weights, step.page_table, step.kv_lens, slots=True, **options
            )
            return
        held = self._held_pair(q, "index k", keys.total, q.shape[-1])
        indexer.select(
            queries,
            indexer.gather(cache, step.page_table, keys.offsets, keys.total, out=held),
            weights,
            keys.starts,
            keys.ends,
            max_keys=keys.longest,
            sequences=keys.sequences,
            page_table=step.page_table,
            page_size=cache.shape[1],
            **options,
        )

    def _held_pair(self, like: Tensor, name: str, *shape: int) -> tuple[Tensor, Tensor]:
        values = self._take(like, name, *shape, dtype=torch.float8_e4m3fn)
        return values, self._take(like, name, *shape[:-1], dtype=torch.float32)
