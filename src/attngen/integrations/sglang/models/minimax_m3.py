"""MiniMax-M3: ordinary attention, in which the sparse layers first choose each token's blocks of keys."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.layers.attention import minimax_sparse
from sglang.srt.layers.attention.minimax_sparse.base import MiniMaxSparseBaseBackend
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

import attngen
from attngen._layer.block_choice import BlockIndexer, choose_blocks
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang import layers
from attngen.integrations.sglang.kind import LayerCall, Result
from attngen.integrations.sglang.linear.hooks import wrap
from attngen.integrations.sglang.ordinary import OrdinaryAttention
from attngen.integrations.sglang.steps import Step


class _Sizes(MiniMaxSparseBaseBackend):
    """Of SGLang's back ends for these layers, only the reading of the model's settings."""


class BlockSparseAttention(OrdinaryAttention):
    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        super().__init__(runner, is_deterministic)
        sizes = _Sizes(runner)
        layers.require_values("the model", sizes, {"score_type": "max"})
        counts = sizes.topk_blocks, sizes.init_blocks, sizes.local_blocks
        self._choice = BlockIndexer(sizes.idx_head_dim, sizes.block_size_k, *counts)
        self._sparse: dict[RadixAttention, str] = {}
        for name, layer, caller in layers.layers_of(runner.model):
            if getattr(caller, "is_sparse_attention_layer", False):
                layers.require_values(
                    name, caller, {"disable_index_value": True, "num_idx_heads": layer.tp_k_head_num}
                )
                self._sparse[layer] = name
        _leave_unwrapped()

    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        listing = []
        for layer, name in list(self._sparse.items())[:1]:
            for step in steps:
                rows = len(step.kv_lens) * step.max_seqlen_q, layer.tp_k_head_num
                q, blocks = (
                    blank(*rows, self._choice.head_dim, dtype=self._runner.dtype),
                    blank(*rows, self._choice.topk),
                )
                self.workspace.plan(name, self._append_index_keys, q[:, 0], layer, step)
                self.workspace.plan(name, self._choose, q, self._index_cache_of(layer), step, blocks)
                listing.append(self._with_blocks(step, blocks))
        super().plan([*steps, *listing], drafts)

    def run(self, step: Step, call: LayerCall) -> Result:
        if call.layer not in self._sparse:
            return super().run(step, call)
        q, k, _ = (call.keywords.pop(name) for name in ("idx_q", "idx_k", "idx_v"))
        self._append_index_keys(k[:, 0], call.layer, step)
        if not self._choice.takes_all(self._longest(step)):
            blocks = self.buffers.take("chosen blocks", *q.shape[:2], self._choice.topk)
            self.workspace.run(self._choose, q, self._index_cache_of(call.layer), step, blocks)
            step = self._with_blocks(step, blocks)
        out = super().run(step, call)
        assert isinstance(out, Tensor)
        return None, out.flatten(1)  # the first would be the indexer's own result

    def _with_blocks(self, step: Step, blocks: Tensor) -> Step:
        return step._replace(key_blocks=(blocks, self._choice.block_size), shared_prefixes=None)

    def _longest(self, step: Step) -> int:
        longest: int = step.longest or step.page_table.shape[1] * self._runner.page_size
        return longest

    def _index_cache_of(self, layer: RadixAttention) -> Tensor:
        keys: Tensor = self._runner.token_to_kv_pool.get_index_k_buffer(layer.layer_id)
        return keys.view(-1, self._runner.page_size, 1, self._choice.head_dim)

    def _append_index_keys(self, k: Tensor, layer: RadixAttention, step: Step) -> None:
        paging = self._index_cache_of(layer), step.page_table, step.kv_lens
        attngen.compress_kv(k, None, *paging, ratio=1, cu_seqlens_q=step.cu_seqlens_q)

    def _choose(
        self, q: Tensor, cache: Tensor, step: Step, out: Tensor, workspace: Tensor | None = None
    ) -> None:
        paging = step.page_table, step.kv_lens, step.cu_seqlens_q
        choose_blocks(
            q, cache, *paging, self._choice, max_keys=self._longest(step), out=out, workspace=workspace
        )


@functools.cache
def _leave_unwrapped() -> None:
    """SGLang would put its own back end for the sparse layers around this one."""

    def build(theirs: Callable[[Any, Any], Any], runner: Any, backend: Any) -> Any:
        is_ours = isinstance(getattr(backend, "attention", None), BlockSparseAttention)
        return backend if is_ours else theirs(runner, backend)

    wrap(minimax_sparse.build_minimax_attn_backend, build)
