"""Turns SGLang's batch into the tensors that every layer of a step shares.

It is all device work of fixed shapes in held memory, so a CUDA graph records it, and a replay costs the host
nothing.
"""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.attention.trtllm_mha_page_table import build_trtllm_mha_page_table
from sglang.srt.configs.model_config import is_deepseek_v4
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_parallel, get_spec
from torch import Tensor

from attngen._layer.compression import PackedRows
from attngen.integrations._serving.interface import require_members, require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang.memory import Buffers

require_members(
    ForwardBatch,
    "_attn_output encoder_lens encoder_out_cache_loc extend_seq_lens extend_seq_lens_cpu forward_mode "
    "out_cache_loc req_pool_indices seq_lens spec_info",
)
require_parameters(
    build_trtllm_mha_page_table,
    "req_to_token req_pool_indices cache_seqlens page_table page_size swa_page_table full_to_swa",
)


class Step(NamedTuple):
    page_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor
    max_seqlen_q: int
    # Layers with a sliding window may have a smaller pool, with slots of its own.
    window_page_table: Tensor | None = None
    window_slots: Tensor | None = None
    # An encoder's tokens lie before the decoder's, in the same row of the table.
    encoder_lens: Tensor | None = None
    draft_level: int = 0
    prompts: int = 0  # the requests with more tokens than a decode or its drafts have
    longest: int = 0  # of a batch of prompts, with their cached tokens
    # What a kind of attention adds for its layers.
    shared_prefixes: Tensor | None = None
    tree: Tensor | None = None
    key_ranges: Tensor | None = None
    schedule: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    packed_keys: PackedRows | None = None
    own_slots: Tensor | None = None
    key_blocks: tuple[Tensor, int] | None = None  # each token's lists, and the blocks' size
    of_model: Any = None


class StepBuilder:
    def __init__(self, runner: Any, buffers: Buffers) -> None:
        self._runner = runner
        self._buffers = buffers
        # Under context parallelism SGLang numbers slots and pages across all ranks.
        self._page_size: int = runner.page_size * get_parallel().attn_dcp_size
        self._slots: Tensor = runner.req_to_token_pool.req_to_token
        self._width = -(-self._slots.shape[1] // self._page_size)
        self._has_window_pool = is_deepseek_v4(runner.model_config.hf_config) or (
            runner.token_to_kv_pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
        )
        self._decode_len: int = get_spec().speculative_num_draft_tokens or 1

    def build(self, batch: ForwardBatch) -> Step:
        buffers, mode = self._buffers, batch.forward_mode
        kv_lens = row_lens = buffers.copy("kv_lens", batch.seq_lens)
        prompts = longest = 0
        if mode.is_decode():
            queries, offsets = 1, buffers.numbers("queries", len(kv_lens) + 1)
        elif mode.is_target_verify():
            queries = batch.spec_info.draft_token_num
            offsets = buffers.numbers("queries", len(kv_lens) + 1, queries)
            kv_lens += queries
        else:
            queries = max([1, *batch.extend_seq_lens_cpu])
            prompts = sum(length > self._decode_len for length in batch.extend_seq_lens_cpu)
            offsets = buffers.offsets("queries", batch.extend_seq_lens)
            if mode.is_extend_without_speculative() and batch.extend_prefix_lens_cpu is not None:
                longest = max(
                    map(operator.add, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu), default=0
                )
        encoder_lens = None
        if batch.encoder_lens is not None:
            encoder_lens = buffers.copy("encoder_lens", batch.encoder_lens)
            row_lens = buffers.copy("row_lens", kv_lens).add_(encoder_lens)
        table, window_table = self._tables(batch.req_pool_indices, row_lens)
        window_slots = self._in_window_pool("window slots", batch.out_cache_loc)
        return Step(
            table,
            kv_lens,
            offsets,
            queries,
            window_table,
            window_slots,
            encoder_lens,
            prompts=prompts,
            longest=longest,
        )

    def build_drafts(self, batch: ForwardBatch, branches: int, depth: int) -> list[Step]:
        """The steps of a draft model, in which each branch of a request's tree is a sequence."""
        buffers = self._buffers
        requests, prefix_lens = (
            buffers.copy(name, values[:, None].expand(-1, branches)).flatten()
            for name, values in [("requests", batch.req_pool_indices), ("prefix_lens", batch.seq_lens)]
        )
        table, window_table = self._tables(requests, buffers.copy("row_lens", prefix_lens).add_(depth))
        slots = batch.out_cache_loc.view(-1, depth)
        if branches > 1:
            # SGLang has copied a prefix's last, partly filled page into each branch's first.
            columns = buffers.copy("columns", prefix_lens[:, None].expand_as(slots), torch.int64)
            columns.add_(buffers.numbers("levels", depth)).floor_divide_(self._page_size)
            for pages, own in [(table, slots), (window_table, self._in_window_pool("window slots", slots))]:
                if pages is not None and own is not None:
                    pages.scatter_(1, columns, buffers.copy("own pages", own).floor_divide_(self._page_size))
        offsets = buffers.numbers("queries", len(requests) + 1)
        return [
            Step(
                table,
                buffers.copy(("kv_lens", level), prefix_lens).add_(level + 1),
                offsets,
                1,
                window_table,
                self._in_window_pool(("window slots", level), slots[:, level]),
                draft_level=level,
            )
            for level in range(depth - 1)  # the last level is proposed, but never run
        ]

    def blank(self, batch_size: int, queries: int) -> Step:
        """A step without memory, to plan with."""
        has_encoder = self._runner.model_config.is_encoder_decoder
        table, lengths = blank(batch_size, self._width), blank(batch_size)
        return Step(
            table, lengths, blank(batch_size + 1), queries, encoder_lens=lengths if has_encoder else None
        )

    def _tables(self, requests: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        """Entries past a length are left unwritten."""
        table = self._buffers.take("table", len(lengths), self._width)
        window_table = mapping = None
        if self._has_window_pool:
            window_table = self._buffers.take("window table", *table.shape)
            mapping = self._runner.token_to_kv_pool.full_to_swa_index_mapping
        build_trtllm_mha_page_table(
            self._slots, requests, lengths, table, self._page_size, window_table, mapping
        )
        return table, window_table

    def _in_window_pool(self, name: Hashable, slots: Tensor) -> Tensor | None:
        if not self._has_window_pool:
            return None
        mapping = self._runner.token_to_kv_pool.full_to_swa_index_mapping
        out = self._buffers.take(name, *slots.shape, dtype=mapping.dtype)
        return torch.take(mapping, self._buffers.converted("slots", slots, torch.int64), out=out)
