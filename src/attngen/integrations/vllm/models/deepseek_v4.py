"""DeepSeek-V4's attention between its projections, for prompts, decodes and drafts alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

import attngen
from attngen._layer.compression import Compressor, Paged, compress, index_queries
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import PACKED_CACHE
from attngen.integrations.vllm.indexer import Indexer
from attngen.integrations.vllm.models import deepseek_v4_caches as caches
from attngen.integrations.vllm.models.pages import Pages, refuse
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.workspace import Workspace

require_parameters(
    DeepseekV4FlashMLAAttention._prepare_and_attn,
    "hidden_states qr kv qr_scale kv_score indexer_kv_score indexer_weights positions o_padded",
)

_CACHE_FORMATS = ("auto", "bfloat16", "fp8", "fp8_e4m3", PACKED_CACHE)
_BLOCK_SIZE, _PACKED_BYTES = 256, 584


class _Projected(NamedTuple):
    """Each has a row for each token."""

    q: Tensor
    kv: Tensor
    positions: Tensor
    out: Tensor
    pooled: Tensor | None  # values and gates
    index_pooled: Tensor | None
    index_q: Tensor | None
    index_weights: Tensor | None


class _IndexerWeights(DeepseekV4Indexer):
    def _get_attn_cls(self) -> Callable[..., None]:
        return lambda *args, **options: None  # vLLM's scorer would ask for DeepGEMM


class Attention(DeepseekV4FlashMLAAttention):
    """The output projection stays vLLM's, which rotates the heads back as it quantises them."""

    backend_cls = caches.CompressedBackend
    swa_backend_cls = caches.WindowBackend

    def __init__(self, vllm_config: Any, *args: Any, **options: Any) -> None:
        self._config, cache_format = vllm_config, vllm_config.cache_config.cache_dtype
        index_format = vllm_config.attention_config.resolve_indexer_kv_dtype("fp8")
        unserved = {
            f"--kv-cache-dtype {cache_format}": cache_format not in _CACHE_FORMATS,
            f"indexer_kv_dtype={index_format}": index_format != "fp8",
            "image spans": getattr(vllm_config.model_config.hf_config, "vision_n_layers", 0),
        }
        refuse("DeepSeek-V4", vllm_config, unserved)
        super().__init__(vllm_config, *args, **options)
        self._workspace, self._is_invariant = Workspace(), bool(envs.VLLM_BATCH_INVARIANT)
        self._shares_blocks = False
        for compressor in self._compressors():
            compressor.norm.float()
            compressor.state_cache.get_attn_backend = lambda: caches.StateBackend
        if (indexer := self.indexer) is not None:
            indexer.k_cache.get_attn_backend = lambda: caches.IndexBackend
            sizes = indexer.n_head, indexer.head_dim, indexer.topk_tokens
            indexer.k_cache.attngen_indexer = Indexer(*sizes, torch.float32, self.compress_ratio)

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _uses_fp8_ds_mla_layout(self) -> bool:
        return bool(self._config.cache_config.cache_dtype != "bfloat16")

    def _get_indexer_cls(self, vllm_config: Any) -> type[DeepseekV4Indexer]:
        return _IndexerWeights

    def _compressors(self) -> list[Any]:
        return [x for x in (self.compressor, self.indexer and self.indexer.compressor) if x is not None]

    @property
    def _rope(self) -> Any:
        return self.rotary_emb.cos_sin_cache.chunk(2, -1)

    def _prepare_and_attn(
        self,
        hidden_states: Tensor,
        qr: Tensor,
        kv: Tensor,
        qr_scale: None,
        kv_score: Tensor | None,
        indexer_kv_score: Tensor | None,
        indexer_weights: Tensor | None,
        positions: Tensor,
        o_padded: Tensor,
    ) -> None:
        q, index_q = self._wq_b_proj(qr).view_as(o_padded), None
        attngen.linear.gated_norm(q, eps=self.eps, out=q)
        if (indexer := self.indexer) is not None:
            heads = indexer._wq_b_proj(qr).view(len(qr), indexer.n_head, indexer.head_dim)
            index_q, scales = index_queries(heads, self._rope, positions)
            assert indexer_weights is not None
            # The model also scales the weights by positive constants, which change no choice.
            indexer_weights = scales.mul_(indexer_weights)
        self._serve(q, kv, positions, o_padded, kv_score, indexer_kv_score, index_q, indexer_weights)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _serve(self, *tensors: Any) -> None:
        if not self._workspace.size:
            self._plan()
        new, steps = _Projected(*tensors), get_forward_context().attn_metadata
        if not isinstance(steps, dict):  # the run that measures memory
            new.out.zero_()
            return
        if (tokens := steps[self.swa_cache_layer.prefix].num_actual_tokens) != len(new.q):
            leading: list[Any] = [x if x is None else x[:tokens] for x in tensors]
            new = _Projected(*leading)
        self._append(new, steps, _bound_cache)
        slots = None if self.indexer is None else self._choose(new, steps)
        self._attend(new, steps, _bound_cache, slots)

    def _append(self, new: _Projected, steps: Mapping[str, Any], cache_of: Callable[[Any], Tensor]) -> None:
        window, rope, plain = self.swa_cache_layer, self._rope, self.nope_head_dim
        attngen.mla.append(
            new.kv[:, :plain],
            new.kv[:, plain:],
            cache_of(window),
            slot_mapping=steps[window.prefix].slot_mapping[: len(new.q)],
            q_pe=new.q[..., plain:],
            rope=rope,
            rope_interleaved=True,
            positions=new.positions,
        )
        for compressor, projected in zip(self._compressors(), (new.pooled, new.index_pooled), strict=False):
            assert projected is not None
            is_index, step = compressor is not self.compressor, steps[compressor.state_cache.prefix]
            state = Paged(cache_of(compressor.state_cache), step.block_table)
            target = self.indexer.k_cache if is_index else self
            # Every token's state is kept, as any block may be found in the prefix cache.
            spare = state.table.shape[1] * state.cache.shape[1] - compressor.coff * self.compress_ratio + 1
            weights = compressor.ape.data, compressor.norm.weight.data
            compress(
                Compressor(self.compress_ratio, compressor.overlap, *weights, min(step.max_query_len, spare)),
                projected,
                Paged(cache_of(target), steps[target.prefix].block_table),
                state,
                step.seq_lens,
                rope,
                cu_seqlens_q=step.query_start_loc,
                norm_eps=self.eps,
                power_of_two=is_index,
            )

    def _choose(self, new: _Projected, steps: Mapping[str, Any]) -> Tensor:
        keys = self.indexer.k_cache
        if not self._shares_blocks:  # the first step, which shows that, is of the warm-up
            if steps[keys.prefix].block_table.data_ptr() != steps[self.prefix].block_table.data_ptr():
                raise ValueError("attngen needs DeepSeek-V4's index keys in the same group as their rows")
            self._shares_blocks = True
        slots: Tensor = self.topk_indices_buffer[: len(new.q)]
        keys.attngen_indexer.choose(
            steps[keys.prefix], keys.kv_cache, new.index_q, None, new.index_weights, slots
        )
        return slots

    def _attend(
        self,
        new: _Projected,
        steps: Mapping[str, Any],
        cache_of: Callable[[Any], Tensor],
        slots: Tensor | None,
    ) -> None:
        window, rows = steps[self.swa_cache_layer.prefix], {}
        if self.compressor is not None:
            chosen = _ranges_of(steps[self.prefix]) if slots is None else slots
            rows = {"extra_cache": cache_of(self), "extra_indices": chosen}
        self._workspace.run(
            attngen.mla.sparse,
            new.q,
            cache_of(self.swa_cache_layer),
            _ranges_of(window),
            scale=self.scale,
            rope_dim=0,
            sinks=self.attn_sink.data,
            sequences=window.sequences,
            batch_invariant=self._is_invariant,
            out=new.out,
            **rows,
        )

    def _plan(self) -> None:
        """Plans the layer's calls, and reserves their scratch memory."""
        limits = Limits.of(self._config, _BLOCK_SIZE)
        form = "DeepSeek-V4", self.n_local_heads, self.compress_ratio, self.kv_cache_dtype, self._is_invariant
        self._workspace.reserve(
            plan(f"layer {self.prefix}", form, limits, lambda step: self._rehearse(limits, step))
        )
        if self.indexer is not None:
            self.indexer.k_cache.attngen_indexer.reserve(limits.keys)

    def _rehearse(self, limits: Limits, step: Step) -> None:
        """Makes the layer's calls on tensors without memory. The indexer's builder plans its own."""
        tokens, dtype, ratio = step.tokens, self._config.model_config.dtype, self.compress_ratio
        row = _PACKED_BYTES if self.kv_cache_dtype == PACKED_CACHE else self.head_dim
        window, stored = self.swa_cache_layer, self.kv_cache_torch_dtype
        # By cache: the tokens and rows of a page, a row's width and type, and the longest range that is read.
        forms = {window: (window.block_size, window.block_size, row, stored, self.window_size)}
        forms[self] = _BLOCK_SIZE, _BLOCK_SIZE // ratio, row, stored, max(limits.keys // ratio, 1)
        pooled: list[Tensor | None] = [None, None]
        for i, state in enumerate(compressor.state_cache for compressor in self._compressors()):
            forms[state] = state.block_size, state.block_size, state.state_dim, state.dtype, 0
            pooled[i] = blank(tokens, state.state_dim, dtype=torch.float32)
        q, out = (blank(tokens, self.n_local_heads, self.head_dim, dtype=dtype) for _ in range(2))
        new = _Projected(
            q,
            blank(tokens, self.head_dim, dtype=dtype),
            step.slot_mapping,
            out,
            pooled[0],
            pooled[1],
            None,
            None,
        )
        attngen.linear.gated_norm(q, eps=self.eps, out=q)
        slots = None
        if (indexer := self.indexer) is not None:
            forms[indexer.k_cache] = (
                _BLOCK_SIZE,
                _BLOCK_SIZE // ratio,
                indexer.k_cache.head_dim,
                torch.uint8,
                0,
            )
            index_queries(
                blank(tokens, indexer.n_head, indexer.head_dim, dtype=dtype), self._rope, new.positions
            )
            slots = blank(tokens, indexer.topk_tokens)
        steps, blanks = {}, {}
        for cache, (block_size, rows, width, element, longest) in forms.items():
            own = step._replace(block_table=blank(len(step.seq_lens), -(-limits.keys // block_size)))
            steps[cache.prefix] = Pages(*own, limits.keys, True, blank(tokens), blank(tokens, 2), longest)
            blanks[cache] = blank(limits.blocks, rows, 1, width, dtype=element)
        self._append(new, steps, blanks.__getitem__)
        self._attend(new, steps, blanks.__getitem__, slots)


def _bound_cache(layer: Any) -> Tensor:
    cache: Tensor = layer.kv_cache.unsqueeze(2)
    return cache


def _ranges_of(pages: Pages) -> attngen.mla.Ranges:
    assert pages.bounds is not None
    return attngen.mla.Ranges(pages.block_table, pages.bounds, pages.longest)
