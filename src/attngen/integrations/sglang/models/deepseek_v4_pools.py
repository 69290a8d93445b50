"""DeepSeek-V4's pools in SGLang, as attngen's calls take them.

A compressor's state is a small ring. Without overlap each request has one. With overlap each page of the
window's pool has one, which the radix cache keeps with the page.
"""

from typing import Any, NamedTuple

import torch
from sglang.kernels.ops.attention.dsv4.kv_layout import KVLayout
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from attngen._families.mla.reference.v4_rows import MIXED_BYTES
from attngen.integrations.sglang import layers
from attngen.integrations.sglang.steps import Step

OVERLAPPING_RATIO = 4
_INDEX_SCALE_BYTES = 4
_PLAIN_POOL = {
    "kv_layout": KVLayout.V4,
    "uniform_fp8": False,
    "request_window": None,
    "swa_req_ring_size": None,
}


class PageEnds(NamedTuple):
    """The new tokens in the last group of a page, which a later request may start after."""

    rows: Tensor
    slots: Tensor  # in a state
    places: Tensor  # in their group


class Caches(NamedTuple):
    """A layer's. `rows` are the compressed rows, and then any index keys. Each compressor has a state."""

    window: Tensor
    rows: list[Tensor]
    states: list[Tensor]


class Pools:
    def __init__(self, runner: Any) -> None:
        self._pool = pool = runner.token_to_kv_pool
        self._page_size: int = runner.page_size
        layers.require_values("the cache", pool, _PLAIN_POOL | {"swa_page_size": self._page_size})
        layers.require_values("the window's cache", pool.swa_kv_pool, {"page_size": self._page_size})

    def caches(self, layer_id: int, compressors: list[Any]) -> Caches:
        return Caches(
            self._window(layer_id), [*map(self._rows, compressors)], [*map(self._state, compressors)]
        )

    def shared_caches(self, module: Any) -> Caches:
        """Those of DeepSeek-V4.1. A few of its small pages of index keys make one of ours."""
        pool, layer_id, caches = self._pool, module.layer_id, Caches(self._window(module.layer_id), [], [])
        if ratio := module.compress_ratio:
            page_size = self._page_size // ratio
            caches.rows.append(_as_pages(pool.get_extra_key_buffer(layer_id), page_size, MIXED_BYTES))
        if module.indexer is not None:
            keys = pool.get_index_k_with_scale_buffer(layer_id).view(torch.uint8).view(-1)
            page_bytes = page_size * (key_bytes := module.indexer.index_head_dim // 2 + _INDEX_SCALE_BYTES)
            caches.rows.append(keys[: len(keys) // page_bytes * page_bytes].view(-1, page_size, 1, key_bytes))
        if module.compressor is not None and ratio > 1:
            caches.states.append(_as_rings(pool.get_attention_compress_states(layer_id)))
        return caches

    def _window(self, layer_id: int) -> Tensor:
        return _as_pages(self._pool.get_swa_key_buffer_radix(layer_id), self._page_size, MIXED_BYTES)

    def _rows(self, compressor: Any) -> Tensor:
        """Its compressed rows or index keys. Their pages have the numbers of the tokens' own."""
        pool, page_size = self._pool, self._page_size // compressor.ratio
        if not compressor.is_in_indexer:
            return _as_pages(pool.get_extra_key_buffer(compressor.layer_id), page_size, MIXED_BYTES)
        keys = pool.get_index_k_with_scale_buffer(compressor.layer_id)
        return _as_pages(keys, page_size, compressor.head_dim + _INDEX_SCALE_BYTES)

    def _state(self, compressor: Any) -> Tensor:
        pool = self._pool
        find = (
            pool.get_indexer_compress_states
            if compressor.is_in_indexer
            else pool.get_attention_compress_states
        )
        return _as_rings(find(compressor.layer_id))

    def rings_by_page(self, step: Step) -> Tensor:
        """A table of states whose span, taken as a ring itself, holds the positions that the step uses."""
        assert step.window_page_table is not None
        ring, history = self._pool.get_ring_size(OVERLAPPING_RATIO), 2 * OVERLAPPING_RATIO - 1
        width = -(-(step.max_seqlen_q + history) // ring) + 1
        first = ((step.kv_lens - step.cu_seqlens_q.diff() - history).clamp(min=0) // ring)[:, None]
        turns = first + (torch.arange(width, device=first.device) - first) % width
        pages = (turns // (self._page_size // ring)).clamp(max=step.window_page_table.shape[1] - 1)
        return step.window_page_table.gather(1, pages)

    def page_ends(self, step: Step, batch: ForwardBatch) -> PageEnds | None:
        """`compress_kv` keeps only a prompt's last tokens: its others would meet in one ring."""
        assert step.window_page_table is not None
        size, ring, found, first_row = self._page_size, self._pool.get_ring_size(OVERLAPPING_RATIO), [], 0
        for request, (old, new) in enumerate(
            zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
        ):
            for page in range(old // size, (old + new) // size):
                end = (page + 1) * size
                positions = range(max(end - OVERLAPPING_RATIO, old), end)
                found += [
                    (first_row + at - old, request, page, at % ring, at % OVERLAPPING_RATIO)
                    for at in positions
                ]
            first_row += new
        if not found:
            return None
        table = step.window_page_table
        listed = torch.tensor(found, pin_memory=table.is_cuda).to(table.device, non_blocking=True)
        rows, requests, pages, offsets, places = listed.unbind(1)
        return PageEnds(rows, table[requests, pages] * ring + offsets, places)


def keep_page_ends(ends: PageEnds, projected: Tensor, gate_bias: Tensor, state: Tensor) -> None:
    """As `compress_kv` would have: each token's values, and its gates with their bias."""
    kept = projected[ends.rows].float()
    kept[:, gate_bias.shape[1] :] += gate_bias[ends.places]
    state.flatten(0, 2).index_copy_(0, ends.slots, kept)


def _as_rings(states: Any) -> Tensor:
    """A page for each ring."""
    tokens, ring = states.kv_score_buffer.kv_score, states.ring_size
    rings: Tensor = tokens[: len(tokens) // ring * ring].view(-1, ring, 1, tokens.shape[1])
    return rings


def _as_pages(pages: Tensor, page_size: int, row_bytes: int) -> Tensor:
    """SGLang pads each page's bytes."""
    return pages.view(torch.uint8)[:, : page_size * row_bytes].view(len(pages), page_size, 1, row_bytes)
