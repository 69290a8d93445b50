"""What a layer needs to know of a step in each of its caches: vLLM's own tensors, which graphs follow."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from attngen.integrations._serving.bad_values import log_bad_values, poll_bad_values
from attngen.integrations.vllm.common import logger
from attngen_vllm import NAME


@dataclass
class Pages:
    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    max_seq_len: int
    causal: bool = True
    # For a cache that is read by ranges: each token's request and range, and a bound on their lengths.
    sequences: Tensor | None = None
    bounds: Tensor | None = None
    longest: int = 0
    # For compressed rows: how many each token chooses, and the slot of the one that it completes.
    picks: Tensor | None = None
    row_slots: Tensor | None = None


class PagesBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    serves_non_causal = False

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        log_bad_values(logger)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Pages:
        poll_bad_values()
        step = common_attn_metadata
        if isinstance(step.causal, Tensor) or not (step.causal or self.serves_non_causal):
            raise NotImplementedError(f"attngen serves {self.layer_names[0]} only with a causal mask")
        offsets = step.num_actual_tokens, step.max_query_len, step.query_start_loc
        paging = step.seq_lens, step.block_table_tensor, step.slot_mapping
        pages = Pages(*offsets, *paging, step.max_seq_len, step.causal)
        self.update_draft_decode_metadata(pages)
        return pages

    def update_draft_decode_metadata(self, metadata: Pages) -> None:
        """Derives what follows from the lengths, which vLLM updates in place between steps of drafting."""


class Served:
    """Goes before one of vLLM's back ends, whose demands on blocks and layouts remain."""

    builder: type = PagesBuilder

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def get_builder_cls(cls) -> type:
        return cls.builder

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


def refuse(model: str, config: Any, unserved: dict[str, object]) -> None:
    """Stops the engine if any of these holds, or any setting that no such model is served with."""
    parallel = config.parallel_config
    settings = config.additional_config if isinstance(config.additional_config, dict) else {}
    unserved = unserved | {
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        f"decode_backend={settings.get('decode_backend')}": settings.get("decode_backend", "auto") != "auto",
    }
    if found := [name for name, is_set in unserved.items() if is_set]:
        raise ValueError(f"attngen's back end cannot serve {model} with {'; '.join(found)}")
