"""The stages of a layer with ordinary heads."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT, expect, refuse_given
from attngen._core.formats import FP8, NVFP4_BLOCK
from attngen._families.attention.options import window_sides
from attngen._families.attention.outputs import Result
from attngen._families.attention.paged import paged_attention
from attngen._families.cache.append_kv import append_kv
from attngen._layer.batch import Batch, Phase
from attngen._layer.block_choice import BlockIndexer
from attngen._layer.settings import NORM_OPTIONS, Settings
from attngen._layer.stages import SPARSE_OPTIONS, AttendOptions, Prepared, to_fp8
from attngen._layer.workspace import Buffer, Workspace


def buffers(layer: Settings, batch: Batch) -> dict[str, Buffer]:
    needed = {}
    if layer._changes_queries:
        needed["q"] = Buffer((batch.tokens, layer.heads, layer.head_dim), layer.dtype)
    if layer.q_scale is not None and batch.prompts:
        needed["q_fp8"] = Buffer((batch.prompt_tokens, layer.heads, layer.head_dim), FP8)
    return needed


def check(layer: Settings, batch: Batch, options: AttendOptions) -> None:
    refuse_given("needs a sparse latent layer", **{name: options.get(name) for name in SPARSE_OPTIONS})
    if not batch.generating:
        refuse_given("needs sequences that generate", key_blocks=options.get("key_blocks"))
    if layer.cross:
        refuse_given("excludes cross", slot_mapping=batch.slot_mapping, tree_mask=batch.tree_mask)
    if (block_scales := options.get("out_block_scales")) is not None:
        blocks = (batch.tokens, layer.heads, layer._v_dim // NVFP4_BLOCK)
        expect("out_block_scales", block_scales, (FP8, torch.uint8), blocks)
    if (bias := options.get("bias")) is not None:
        shapes = [(size, "heads", "tokens", "keys") for size in (1, batch.kv_lens.shape[0])]
        expect("bias", bias, (layer.dtype, torch.float32), *shapes)


def preprocess(
    layer: Settings,
    qkv: Tensor,
    batch: Batch,
    caches: list[Tensor],
    space: Workspace,
    encoder_kv: Tensor | None,
) -> Prepared:
    _check_append(layer, batch)
    stored = _keys_and_values(layer, caches)
    q, *new = qkv.split_with_sizes(layer.qkv_widths, dim=-1)[:3]
    q = torch.unflatten(q, -1, (layer.heads, -1))
    if layer.cross:
        _append_encoder(layer, encoder_kv, batch, stored)
    else:
        k, v = (torch.unflatten(part, -1, (layer._kv_heads, -1)) for part in new)
        changed = space["q"] if layer._changes_queries else q
        for phase in batch._phases:
            changes = _norm_and_rotation(layer, phase, q, changed) if layer._changes_queries else {}
            ring = {"kept_tokens": layer.kept_tokens, "ring_size": layer.ring_size}
            placement = phase.placement | (ring if layer.ring_size and batch.slot_mapping is None else {})
            _append(layer, phase.of(k), phase.of(v), stored, placement | changes)
        q = changed
    queries = {phase.is_prompt: phase.of(q) for phase in batch._phases}
    if layer.q_scale is not None and batch.prompts:
        queries[True] = to_fp8(queries[True], layer.q_scale, space["q_fp8"])
    return Prepared(queries.get(True), queries.get(False), *stored)


def attend(
    layer: Settings,
    prepared: Prepared,
    batch: Batch,
    phase: Phase,
    out: Tensor,
    space: Workspace,
    options: AttendOptions,
) -> Result:
    q = prepared.prompt_q if phase.is_prompt else prepared.generation_q
    assert q is not None and prepared.v_cache is not None
    keywords: dict[str, Any] = layer._attention_options | phase.reading
    if isinstance(layer.indexer, BlockIndexer) and prepared.chosen is not None:
        keywords |= {
            "query_key_blocks": phase.of(prepared.chosen),
            "key_block_size": layer.indexer.block_size,
        }
    elif not phase.is_prompt:
        keywords |= {"key_blocks": options.get("key_blocks"), "key_block_size": options.get("key_block_size")}
    if phase.is_prompt and layer.q_scale is not None:
        keywords["q_scale"] = layer.q_scale
    if (block_scales := options.get("out_block_scales")) is not None:
        keywords["out_block_scales"] = phase.of(block_scales)
    if (bias := options.get("bias")) is not None:
        keywords["bias"] = bias if bias.shape[0] == 1 else bias[phase.sequences]
    for name in ("skip_counts", "return_softmax"):
        if options.get(name) is not None:
            keywords[name] = options.get(name)
    groups = batch._shared_prefixes if phase is batch._phases[-1] else None
    if groups is not None and bias is None and options.get("key_blocks") is None:
        keywords["shared_prefixes"] = groups if layer._may_share_prefixes else None
    if prepared.k_block_scales is not None:
        keywords |= {"k_block_scales": prepared.k_block_scales, "v_block_scales": prepared.v_block_scales}
    return paged_attention(
        q,
        prepared.k_cache,
        prepared.v_cache,
        phase.page_table,
        phase.kv_lens,
        causal=layer.causal and not layer.cross,
        batch_invariant=layer.batch_invariant,
        out=out,
        workspace=space.scratch,
        **keywords,
    )


def _check_append(layer: Settings, batch: Batch) -> None:
    """What would spoil the cache, though an append by itself could not tell."""
    if layer._cache_dtype == torch.int8 and (layer.k_scale is None or layer.v_scale is None):
        raise ValueError("a kv_dtype of int8 needs k_scale and v_scale, or values would become whole numbers")
    if layer.rope is not None and batch.tree_mask is not None and batch.positions is None:
        raise ValueError(
            "tree_mask with rope needs the batch's positions: a draft stands at the prefix's length plus its "
            "depth in the tree"
        )
    if layer.ring_size and layer.window is not None:
        longest = min(batch.max_seqlen_q or batch.prompt_tokens, batch.prompt_tokens)
        longest = max(longest, batch.generation_tokens) if batch.generating else longest
        needed = (layer.kept_tokens or 0) + (window_sides(layer.window)[0] or 0) + longest
        if layer.ring_size < needed:
            raise ValueError(
                f"ring_size must hold the kept tokens, the window and a step's {longest} new tokens: "
                f"{needed} slots, got {layer.ring_size}"
            )


def _keys_and_values(layer: Settings, caches: list[Tensor]) -> list[Tensor]:
    """The two caches, then any block scales. The narrower of K and V leaves the end of its rows unused."""
    parts = [part for cache in caches for part in (cache[0], cache[1])]
    if layer.head_dim == layer._v_dim:
        return parts
    dims = (layer.head_dim, layer._v_dim) * len(caches)
    return [part[..., : part.shape[-1] * dim // max(dims)] for part, dim in zip(parts, dims, strict=True)]


def _norm_and_rotation(layer: Settings, phase: Phase, q: Tensor, changed: Tensor) -> dict[str, Any]:
    keywords: dict[str, Any] = {"q": phase.of(q), "q_out": phase.of(changed)}
    if layer.norm_eps is not None:
        keywords |= {name: getattr(layer, name) for name in NORM_OPTIONS}
    if layer.rope is None:
        return keywords
    # Text tokens have one position for all three sections, which is plain RoPE.
    is_multimodal = phase.positions is not None and phase.positions.ndim > len(phase.shape)
    return keywords | {
        "rope": layer.rope,
        "rope_interleaved": layer.rope_interleaved,
        "positions": phase.positions,
        "mrope_sections": layer.mrope_sections if is_multimodal else None,
        "mrope_interleaved": layer.mrope_interleaved and is_multimodal,
    }


def _append(layer: Settings, k: Tensor, v: Tensor, stored: list[Tensor], keywords: dict[str, Any]) -> None:
    k_cache, v_cache, *block_scales = stored
    if block_scales:
        keywords = keywords | {"k_block_scales": block_scales[0], "v_block_scales": block_scales[1]}
    append_kv(k, v, k_cache, v_cache, k_scale=layer.k_scale, v_scale=layer.v_scale, **keywords)


def _append_encoder(layer: Settings, encoder_kv: Tensor | None, batch: Batch, stored: list[Tensor]) -> None:
    """Without `encoder_kv`, an earlier step has cached it."""
    if encoder_kv is None:
        return
    if not batch.prompts:
        raise ValueError("encoder_kv needs prompts")
    widths = [layer._kv_heads * dim for dim in (layer.head_dim, layer._v_dim)]
    expect("encoder_kv", encoder_kv, (layer.dtype,), ("encoder tokens", sum(widths)))
    k, v = (
        torch.unflatten(x, -1, (layer._kv_heads, -1)) for x in encoder_kv.split_with_sizes(widths, dim=-1)
    )
    prompts = batch._phases[0]
    ends = prompts.kv_lens.clamp(min=0).cumsum(0).clamp(max=LARGEST_INT).int()  # which junk must not wrap
    offsets = torch.nn.functional.pad(ends, (1, 0))
    placement = {"page_table": prompts.page_table, "kv_lens": prompts.kv_lens, "cu_seqlens_q": offsets}
    _append(layer, k, v, stored, placement)
