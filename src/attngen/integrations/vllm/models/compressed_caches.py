"""What a step needs to know of the window and the compressed rows of DeepSeek-V4 and V4.1."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.attention.backends.mla.sparse_swa import DeepseekSparseSWABackend

from attngen._layer.tokens import Tokens
from attngen.integrations.vllm.common import layers_named
from attngen.integrations.vllm.models.pages import Pages, PagesBuilder, Served


class RangesBuilder(PagesBuilder):
    """It holds its tensors at one address, for the graphs."""

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._layer, *_ = layers_named(layer_names, vllm_config)
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._sequences, self._picks, self._slots = torch.empty(3, tokens, dtype=torch.int32, device=device)
        self._bounds = torch.empty(tokens, 2, dtype=torch.int32, device=device)

    def _hold(self, pages: Pages, bounds: Tensor, longest: int) -> None:
        pages.bounds, pages.longest = _held(self._bounds, bounds), longest


class WindowBuilder(RangesBuilder):
    serves_non_causal = True

    def update_draft_decode_metadata(self, metadata: Pages) -> None:
        tokens, size = _tokens_of(metadata), self._layer.window_size
        assert tokens.sequences is not None
        metadata.sequences = _held(self._sequences, tokens.sequences)
        if metadata.causal:
            self._hold(metadata, tokens.windows(size), size)
            return
        # DSpark's drafts see one another, and a whole window before the first of them.
        starts = metadata.seq_lens - metadata.query_start_loc.diff() - size
        by_request = pad(torch.stack([starts, metadata.seq_lens], -1), (0, 0, 0, 1))
        self._hold(metadata, by_request[tokens.sequences], size + metadata.max_query_len)


class CompressedBuilder(RangesBuilder):
    def update_draft_decode_metadata(self, metadata: Pages) -> None:
        self._derive(metadata, _tokens_of(metadata), self._layer.compress_ratio)

    def _derive(self, pages: Pages, tokens: Tokens, ratio: int) -> None:
        if picks := self._layer.picks:
            pages.picks = _held(self._picks, (tokens.lengths // ratio).clamp(max=picks))
        else:
            self._hold(pages, tokens.complete_groups(ratio), max(pages.max_seq_len // ratio, 1))


class SlottingBuilder(CompressedBuilder):
    def _derive(self, pages: Pages, tokens: Tokens, ratio: int) -> None:
        super()._derive(pages, tokens, ratio)
        pages.row_slots = _held(
            self._slots, tokens.row_slots(pages.block_table, self._layer.block_size, ratio)
        )


def _held(buffer: Tensor, values: Tensor) -> Tensor:
    return buffer[: len(values)].copy_(values)


def _tokens_of(pages: Pages) -> Tokens:
    return Tokens.ragged(pages.query_start_loc, pages.seq_lens, pages.num_actual_tokens)


class Invariant(Served):
    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class WindowBackend(Invariant, DeepseekSparseSWABackend):
    builder = WindowBuilder
