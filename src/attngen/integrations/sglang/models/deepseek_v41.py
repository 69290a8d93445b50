"""DeepSeek-V4.1. Only some layers compress, and only some choose. The others attend the rows and picks of the
nearest one below.
"""

from typing import Any

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.models.deepseek_v4 import MQALayer
from torch import Tensor

from attngen._layer.compression import Compressor, Paged, compress
from attngen._layer.tokens import Tokens
from attngen.integrations._serving.candidates import Candidates
from attngen.integrations._serving.index_keys import append_index_keys
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang.models.deepseek_v4 import CompressedAttention, Projected, Rows
from attngen.integrations.sglang.models.deepseek_v4_pools import Caches
from attngen.integrations.sglang.steps import Step


class SharedRowsAttention(CompressedAttention):
    index_format = "fp4"

    def _take_over(self, name: str, module: MQALayer) -> None:
        if module.compressor is not None:
            module.compressor.norm.float()

    def _is_chosen(self, ratio: int) -> bool:
        return True

    def _rows_of(self, ratio: int, step: Step, tokens: Tokens, *others: Any) -> Rows:
        slots = tokens.row_slots(step.page_table, self._runner.page_size, ratio)
        return super()._rows_of(ratio, step, tokens, *others)._replace(slots=slots)

    def _caches(self, module: MQALayer) -> Caches:
        return self._pools.shared_caches(module)

    def project_pooled(self, module: MQALayer, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        if (compressor := module.compressor) is None:
            return []
        if compressor.use_fused_gate:
            return [compressor.project_fused(x)]
        values, gates = compressor.project(x)
        return [values if gates is None else torch.cat([values, gates], -1)]

    def _blank_pooled(self, module: MQALayer, tokens: int) -> list[Tensor]:
        width = module.head_dim * (1 + (module.compress_ratio > 1))
        return [] if module.compressor is None else [blank(tokens, width, dtype=torch.float32)]

    def _compress(self, module: MQALayer, new: Projected, caches: Caches, step: Step) -> None:
        if new.pooled is None:
            return
        ratio, rope, pooled = module.compress_ratio, self._rope_of(module), new.pooled.new_empty(new.kv.shape)
        rows = step.of_model.rows[ratio]
        compress(
            Compressor(ratio, norm_weight=module.compressor.norm.weight.data, rewind=self._drafts),
            new.pooled,
            Paged(caches.rows[0], step.page_table),
            Paged(caches.states[0], rows.state_table) if caches.states else None,
            step.kv_lens,
            rope,
            cu_seqlens_q=step.cu_seqlens_q,
            norm_eps=module.eps,
            out=pooled,
        )
        if (indexer := module.indexer) is not None:
            placement = caches.rows[1], rows.slots, step.of_model.positions, ratio
            append_index_keys(pooled, indexer.wk.weight, indexer.k_norm.weight, module.eps, rope, *placement)

    def _candidates(self, indexer: Any, like: Tensor) -> Candidates | None:
        if not (indexer.is_candidate_source or indexer.uses_candidates):
            return None
        blocks = self._shared_indices("candidates", like, indexer.candidate_topk_blocks)
        return Candidates(blocks, indexer.candidate_block_size, indexer.is_candidate_source)
