"""MiniMax-M3's sparse layers. vLLM's own kernel has prepared the heads and written both caches."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.models.minimax_m3.common.indexer import MiniMaxM3IndexerBackend
from vllm.models.minimax_m3.common.sparse_attention import MiniMaxM3SparseBackend
from vllm.models.minimax_m3.nvidia.model import MiniMaxM3SparseAttention

import attngen
from attngen._layer.block_choice import BlockIndexer, choose_blocks
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import CACHES, SCALED_CACHES, stored_dtype
from attngen.integrations.vllm.models.pages import Pages, Served, refuse
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.workspace import Workspace

require_parameters(MiniMaxM3SparseAttention._run_attention, "query index_query output layer_name")


class Backend(Served, MiniMaxM3SparseBackend):
    pass


class IndexBackend(Served, MiniMaxM3IndexerBackend):
    pass


class Attention(MiniMaxM3SparseAttention):
    def __init__(self, *args: Any, **options: Any) -> None:
        self._config = config = get_current_vllm_config()
        cache_format, index_format = (
            config.cache_config.cache_dtype,
            config.attention_config.resolve_indexer_kv_dtype("bf16"),
        )
        unserved = {
            f"--kv-cache-dtype {cache_format}": cache_format not in CACHES,
            f"indexer_kv_dtype={index_format}": index_format != "bf16",
            f"--dtype {config.model_config.dtype}": config.model_config.dtype != torch.bfloat16,
            "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
        }
        refuse("MiniMax-M3", config, unserved)
        super().__init__(*args, **options)
        theirs = self.indexer.impl
        sizes = theirs.index_head_dim, theirs.block_size, theirs.topk_blocks
        self._choice = BlockIndexer(*sizes, theirs.init_blocks, theirs.local_blocks)
        self._workspace = Workspace()
        self.attn_backend, self.indexer.index_cache.backend_cls = Backend, IndexBackend
        self.impl.use_cutlass_decode = False  # for which vLLM would round the queries to FP8
        self.indexer.reserve_workspace = self._plan  # all that the run that measures memory calls

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    @maybe_transfer_kv_layer  # type: ignore[untyped-decorator]
    def _run_attention(self, query: Tensor, index_query: Tensor, output: Tensor, layer_name: str) -> Tensor:
        steps, keys = get_forward_context().attn_metadata, self.indexer.index_cache
        if not isinstance(steps, dict):
            return output.zero_()
        step = steps[layer_name]
        tokens, blocks = step.num_actual_tokens, None
        if not self._choice.takes_all(step.max_seq_len):
            blocks = self.topk_indices_buffer[:tokens]
            self._choose(index_query[:tokens], keys.kv_cache, steps[keys.prefix], blocks)
        self._attend(query[:tokens], self.kv_cache, step, blocks, output[:tokens])
        return output

    def _choose(self, q: Tensor, cache: Tensor, step: Pages, out: Tensor) -> None:
        self._workspace.run(
            choose_blocks,
            q.view(len(q), self.num_idx_heads, self.idx_head_dim),
            cache.unsqueeze(2),
            step.block_table,
            step.seq_lens,
            step.query_start_loc,
            self._choice,
            max_keys=step.max_seq_len,
            out=out,
        )

    def _attend(self, q: Tensor, kv_cache: Tensor, step: Pages, blocks: Tensor | None, out: Tensor) -> None:
        options: dict[str, Any] = {}
        if blocks is not None:
            options = {"query_key_blocks": blocks, "key_block_size": self._choice.block_size}
        if self.kv_cache_dtype in SCALED_CACHES:  # vLLM's kernel has written it without the layer's scales
            kv_cache = kv_cache.view(SCALED_CACHES[self.kv_cache_dtype])
        self._workspace.run(
            attngen.paged_attention,
            q.view(len(q), self.num_heads, self.head_dim),
            *kv_cache.transpose(1, 2).chunk(2, -1),
            step.block_table,
            step.seq_lens,
            causal=True,
            scale=self.scaling,
            cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len,
            out=out.view(len(q), self.num_heads, self.head_dim),
            **options,
        )

    def _plan(self) -> None:
        """Plans the layer's calls, and reserves their scratch memory."""
        limits = Limits.of(self._config, self._choice.block_size)
        form = self._choice, self.num_heads, self.num_kv_heads, self.kv_cache_dtype
        purpose = f"layer {self.layer_name}"
        choice = plan(
            purpose, (*form, "choice"), limits, partial(self._rehearse_choice, limits), Limits.extremes
        )
        self._workspace.reserve(max(choice, plan(purpose, form, limits, partial(self._rehearse, limits))))

    def _rehearse_choice(self, limits: Limits, step: Step) -> None:
        q = blank(step.tokens, self.index_q_size, dtype=torch.bfloat16)
        cache = blank(limits.blocks, limits.block_size, self.idx_head_dim, dtype=q.dtype)
        self._choose(q, cache, Pages(*step, limits.keys), self._blank_blocks(step))

    def _rehearse(self, limits: Limits, step: Step) -> None:
        q, out = (blank(step.tokens, self.q_size, dtype=torch.bfloat16) for _ in range(2))
        page = self.num_kv_heads, limits.block_size, 2 * self.head_dim
        cache = blank(limits.blocks, *page, dtype=stored_dtype(self.kv_cache_dtype, q.dtype))
        for blocks in (None, self._blank_blocks(step)):
            self._attend(q, cache, Pages(*step, limits.keys), blocks, out)

    def _blank_blocks(self, step: Step) -> Tensor:
        return blank(step.tokens, self.num_kv_heads, self._choice.topk)
