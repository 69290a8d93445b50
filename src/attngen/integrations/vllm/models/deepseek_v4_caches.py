"""The back ends of DeepSeek-V4's caches: the window, the compressed rows, their index keys and the states."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.models.deepseek_v4.compressor import CompressorBackend
from vllm.models.deepseek_v4.sparse_mla import DeepseekV4SparseMLABackend
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWABackend

from attngen._layer.tokens import Tokens
from attngen.integrations.vllm.common import layers_named
from attngen.integrations.vllm.indexer import IndexerBuilder
from attngen.integrations.vllm.models.pages import Pages, PagesBuilder, Served


class RangesBuilder(PagesBuilder):
    """It holds the ranges at one address, for the graphs."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layer, *_ = layers_named(layer_names, vllm_config)
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._sequences = torch.empty(tokens, dtype=torch.int32, device=device)
        self._bounds = torch.empty(tokens, 2, dtype=torch.int32, device=device)

    def _hold(self, pages: Pages, bounds: Tensor, longest: int) -> None:
        pages.bounds, pages.longest = self._bounds[: len(bounds)].copy_(bounds), longest


class WindowBuilder(RangesBuilder):
    serves_non_causal = True

    def update_draft_decode_metadata(self, metadata: Pages) -> None:
        tokens, size = _tokens_of(metadata), self._layer.window_size
        assert tokens.sequences is not None
        metadata.sequences = self._sequences[: len(tokens.sequences)].copy_(tokens.sequences)
        if metadata.causal:
            self._hold(metadata, tokens.windows(size), size)
            return
        # DSpark's drafts see one another, and a whole window before the first of them.
        starts = metadata.seq_lens - metadata.query_start_loc.diff() - size
        by_request = pad(torch.stack([starts, metadata.seq_lens], -1), (0, 0, 0, 1))
        self._hold(metadata, by_request[tokens.sequences], size + metadata.max_query_len)


class CompressedBuilder(RangesBuilder):
    def update_draft_decode_metadata(self, metadata: Pages) -> None:
        if self._layer.indexer is None:
            ratio = self._layer.compress_ratio
            self._hold(
                metadata, _tokens_of(metadata).complete_groups(ratio), max(metadata.max_seq_len // ratio, 1)
            )


def _tokens_of(pages: Pages) -> Tokens:
    return Tokens.ragged(pages.query_start_loc, pages.seq_lens, pages.num_actual_tokens)


class _Invariant(Served):
    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class WindowBackend(_Invariant, DeepseekSparseSWABackend):
    builder = WindowBuilder


class CompressedBackend(_Invariant, DeepseekV4SparseMLABackend):
    builder = CompressedBuilder


class IndexBackend(_Invariant, DeepseekV4IndexerBackend):
    builder = IndexerBuilder


class StateBackend(_Invariant, CompressorBackend):
    pass
