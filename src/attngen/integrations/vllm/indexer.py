"""DeepSeek's indexer, which chooses each token's slots for sparse MLA.

vLLM has no registry for V3.2's, so the function that its models call is replaced.
"""

import functools
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.platforms import current_platform
from vllm.utils.deep_gemm import mqa_logits_use_mx_scales
from vllm.utils.torch_utils import _resolve_layer_name, vllm_lib
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import split_decodes_and_prefills, split_prefill_chunks

import attngen
from attngen._layer.tokens import Tokens
from attngen.integrations._serving.candidates import Candidates
from attngen.integrations._serving.interface import fitting, require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import FP8, layers_named
from attngen.integrations.vllm.latent_cache import LatentCacheBackend
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.workspace import Layout, borrow, reserve

_FUSED_MODELS = "vllm.models.deepseek_v32.attention"
_KNOWN_INDEXERS = (f"{_FUSED_MODELS}.DeepseekV32Indexer", "vllm.model_executor.models.deepseek_v2.Indexer")
_PARAMETERS = """
hidden_states k_cache_prefix kv_cache q_quant q_scale k weights quant_block_size scale_fmt topk_tokens
head_dim max_model_len total_seq_lens topk_indices_buffer skip_k_cache_insert use_pcp
pcp_shard_decode_requests dense_mha_metadata_layer_name use_fp4_cache dcp_rank dcp_world_size
cp_kv_cache_interleave_size skip_topk_buffer_clear candidate_blocks candidate_block_size candidate_write
topk_backend logits_dtype dcp_direct_topk_max_rows
"""
_WORKSPACE_BYTES = 257 << 20  # the usual budget of logits, and a few integers for each token
_GATHERED_KEYS = 1 << 18


class Prompts(NamedTuple):
    """Neighbouring requests whose keys are gathered together, and each query's range among those keys."""

    tokens: slice
    block_table: Tensor
    key_offsets: Tensor
    keys: int
    longest: int
    requests: Tensor
    starts: Tensor
    ends: Tensor


@dataclass
class IndexerMetadata:
    """The decodes come first, and have equally many tokens."""

    block_table: Tensor
    seq_lens: Tensor  # with compressed keys, those that each token of the decodes sees
    slot_mapping: Tensor
    decodes: int
    decode_tokens: int
    prompts: list[Prompts]


class IndexerBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device):
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        limits = Limits.of(vllm_config, kv_cache_spec.block_size)
        for cache in layers_named(layer_names, vllm_config):
            indexer = cache.attngen_indexer
            form = indexer, kv_cache_spec.head_size, vllm_config.model_config.dtype
            plan(
                f"layer {cache.prefix}",
                form,
                limits,
                functools.partial(self._rehearse, indexer),
                Limits.extremes,
            )
            indexer.reserve(limits.keys)
        self._ratio: int = indexer.ratio
        self._visible_keys = torch.empty(limits.tokens, dtype=torch.int32, device=device)
        self.supports_draft_decode_metadata_update = self._ratio == 1

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> IndexerMetadata:
        step = common_attn_metadata
        decodes, _, decode_tokens, _ = split_decodes_and_prefills(
            step, self.reorder_batch_threshold, require_uniform=True
        )
        prompts, ratio, lengths = [], self._ratio, step.seq_lens
        if decodes < step.num_reqs:
            room = _most_gathered_keys(self.vllm_config.model_config.max_model_len // ratio)
            groups = split_prefill_chunks(step.seq_lens_cpu_upper_bound[decodes:] // ratio, room, decodes)
            prompts = [_prompts(step, first, stop, ratio) for first, stop in groups]
        if decodes and ratio > 1:
            seen = Tokens.batched(lengths[:decodes], decode_tokens // decodes).lengths
            lengths = torch.floor_divide(seen, ratio, out=self._visible_keys[:decode_tokens].view_as(seen))
        return IndexerMetadata(
            step.block_table_tensor, lengths, step.slot_mapping, decodes, decode_tokens, prompts
        )

    def update_draft_decode_metadata(self, metadata: IndexerMetadata) -> None:
        """For decodes nothing is derived from the lengths, which vLLM updates in place."""

    def _rehearse(self, indexer: "Indexer", step: Step) -> None:
        tokens, table, spec = step.tokens, step.block_table, self.kv_cache_spec
        page_size = spec.block_size // indexer.ratio
        by_token, keys = blank(tokens), table.shape[1] * page_size
        prompts = Prompts(slice(tokens), table, step.query_start_loc, keys, keys, *[by_token] * 3)
        indexer.choose(
            IndexerMetadata(table, step.seq_lens, step.slot_mapping, 1, 1, [prompts]),
            blank(table.shape[1], page_size, spec.head_size, dtype=torch.uint8),
            blank(tokens, indexer.heads, indexer.head_size, dtype=FP8),
            blank(tokens, indexer.head_size, dtype=self.vllm_config.model_config.dtype),
            blank(tokens, indexer.heads, dtype=torch.float32),
            blank(tokens, indexer.top),
        )


def _most_gathered_keys(longest: int) -> int:
    return max(longest, _GATHERED_KEYS)


def _prompts(step: CommonAttentionMetadata, first: int, stop: int, ratio: int) -> Prompts:
    begin, end = step.query_start_loc_cpu[[first, stop]].tolist()
    lengths, bounds = step.seq_lens[first:stop], step.seq_lens_cpu_upper_bound[first:stop] // ratio
    query_ends = step.query_start_loc[first + 1 : stop + 1]
    key_offsets = torch.nn.functional.pad((lengths // ratio).cumsum(0, dtype=torch.int32), (1, 0))
    tokens = torch.arange(begin, end, dtype=torch.int32, device=query_ends.device)
    requests = torch.searchsorted(query_ends, tokens, right=True, out_int32=True)
    starts, seen = key_offsets[requests], (lengths - query_ends)[requests] + tokens + 1
    keys, longest = max(int(bounds.sum()), 1), max(int(bounds.max()), 1)
    gathered = step.block_table_tensor[first:stop], key_offsets, keys, longest
    return Prompts(slice(begin, end), *gathered, requests, starts, starts + seen // ratio)


class Indexer(NamedTuple):
    heads: int
    head_size: int
    top: int
    logits_dtype: torch.dtype
    ratio: int = 1  # tokens for each key

    def reserve(self, max_model_len: int) -> None:
        reserve(*self._layouts(_most_gathered_keys(max_model_len // self.ratio)))

    def _layouts(self, keys: int) -> list[Layout]:
        """Of the workspace, and of the gathered keys and their scales."""
        return [((_WORKSPACE_BYTES,), torch.uint8), ((keys, self.head_size), FP8), ((keys,), torch.float32)]

    def choose(
        self,
        step: IndexerMetadata,
        kv_cache: Tensor,
        q: Tensor,
        k: Tensor | None,
        weights: Tensor,
        out: Tensor,
        candidates: Candidates | None = None,
    ) -> None:
        """Caches the new keys `k`, unless the model has, and writes each token's slots to `out`."""
        cache = kv_cache.unsqueeze(2)
        if k is not None:
            attngen.indexer.append(k[: len(step.slot_mapping)], cache, slot_mapping=step.slot_mapping)
        most_keys = max((prompts.keys for prompts in step.prompts), default=0)
        workspace, values, scales = borrow(q, *self._layouts(most_keys))
        shared: dict[str, Any] = {"k": self.top, "workspace": workspace}
        if candidates is None:
            shared["logits_dtype"] = self.logits_dtype

        def chooser(tokens: slice) -> Any:
            return attngen.indexer if candidates is None else candidates.of_tokens(tokens)

        if tokens := step.decode_tokens:
            decodes = step.decodes
            chooser(slice(tokens)).paged_select(
                q[:tokens].view(decodes, -1, self.heads, self.head_size),
                cache,
                weights[:tokens],
                step.block_table[:decodes],
                step.seq_lens[:decodes],
                slots=True,
                out=out[:tokens],
                **shared,
            )
        for prompts in step.prompts:
            keys = values[: prompts.keys], scales[: prompts.keys]
            attngen.indexer.gather(cache, prompts.block_table, prompts.key_offsets, prompts.keys, out=keys)
            chooser(prompts.tokens).select(
                q[prompts.tokens],
                keys,
                weights[prompts.tokens],
                prompts.starts,
                prompts.ends,
                max_keys=prompts.longest,
                nan_is_highest=True,
                page_table=prompts.block_table,
                page_size=cache.shape[1],
                sequences=prompts.requests,
                out=out[prompts.tokens],
                **shared,
            )


class IndexerBackend(LatentCacheBackend):
    @staticmethod
    def get_builder_cls() -> type[IndexerBuilder]:
        return IndexerBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return False

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


def take_over(indexer: Any) -> None:
    """Has one of vLLM's indexer modules run on attngen."""
    if (kind := f"{type(indexer).__module__}.{type(indexer).__name__}") not in _KNOWN_INDEXERS:
        raise ValueError(f"attngen's back end serves the indexer of DeepSeek-V3.2 only, not {kind}")
    if (asked := get_current_vllm_config().attention_config.resolve_indexer_kv_dtype("fp8")) != "fp8":
        raise ValueError(f"attngen's back end cannot serve indexer_kv_dtype={asked}")
    if kind.startswith(_FUSED_MODELS) and mqa_logits_use_mx_scales():
        raise ValueError("attngen cannot read the MX scales that vLLM gives the indexer's keys on this card")
    cache = indexer.k_cache
    cache.get_attn_backend = lambda: IndexerBackend
    sizes = indexer.n_head, indexer.head_dim, indexer.topk_tokens
    cache.attngen_indexer = Indexer(*sizes, indexer.indexer_op.logits_dtype)
    replacement = _replace_operator()
    if kind.startswith(_FUSED_MODELS):  # which call the function, and not the operator
        setattr(sys.modules[_FUSED_MODELS], replacement.__name__, replacement)


@functools.cache
def _replace_operator() -> Any:
    with fitting("vllm", tested_with="0.36"):
        from vllm.compilation.breakable_cudagraph import eager_break_during_capture
        from vllm.model_executor.layers.sparse_attn_indexer import sparse_attn_indexer as original

        require_parameters(original, _PARAMETERS)

    def sparse_attn_indexer(*args: Any, **keywords: Any) -> Any:
        given = dict(zip(_PARAMETERS.split(), args, strict=False)) | keywords
        name, context = _resolve_layer_name(given["k_cache_prefix"]), get_forward_context()
        if (indexer := getattr(context.no_compile_layers[name], "attngen_indexer", None)) is None:
            return original(*args, **keywords)  # of a draft model on another back end
        q, out = given["q_quant"], given["topk_indices_buffer"]
        if isinstance(context.attn_metadata, dict):
            k = None if given["skip_k_cache_insert"] else given["k"]
            indexer.choose(context.attn_metadata[name], given["kv_cache"], q, k, given["weights"], out)
        else:  # the run that measures memory
            indexer.reserve(given["max_model_len"])
        return out

    replacement = eager_break_during_capture(sparse_attn_indexer)
    vllm_lib.impl("sparse_attn_indexer", replacement, current_platform.dispatch_key, allow_override=True)
    return replacement
