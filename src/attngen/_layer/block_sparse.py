"""The stages of a layer with ordinary heads and a `BlockIndexer`."""

from typing import Any

import torch
from torch import Tensor

from attngen import linear
from attngen._core.checks import refuse_fields, refuse_given
from attngen._families.cache.rotate import rotate
from attngen._families.pooling.compress_kv import compress_kv
from attngen._layer import heads
from attngen._layer.batch import IN_ORDER_ONLY, Batch, Phase
from attngen._layer.block_choice import BlockIndexer, choose_blocks
from attngen._layer.settings import Settings
from attngen._layer.stages import AttendOptions, Prepared
from attngen._layer.workspace import Buffer, Workspace

attend = heads.attend


def buffers(layer: Settings, batch: Batch) -> dict[str, Buffer]:
    rows, indexer = (batch.tokens, layer._kv_heads), _indexer_of(layer)
    return heads.buffers(layer, batch) | {
        "index_q": Buffer((*rows, indexer.head_dim), layer.dtype),
        "chosen": Buffer((*rows, indexer.topk), torch.int32),
    }


def check(layer: Settings, batch: Batch, options: AttendOptions) -> None:
    refuse_fields("excludes indexer", batch, *IN_ORDER_ONLY)
    refuse_given("excludes indexer", **{name: options.get(name) for name in ("key_blocks", "key_block_size")})
    heads.check(layer, batch, options)


def preprocess(
    layer: Settings, qkv: Tensor, batch: Batch, caches: list[Tensor], space: Workspace, encoder_kv: None
) -> Prepared:
    *own, (index_cache,) = caches
    prepared = heads.preprocess(layer, qkv, batch, own, space, encoder_kv)
    indexer, changed, chosen = _indexer_of(layer), space["index_q"], space["chosen"]
    *_, q, k = qkv.split_with_sizes(layer.qkv_widths, dim=-1)
    assert layer.norm_eps is not None and layer.rope is not None
    q = torch.unflatten(q, -1, (layer._kv_heads, -1))
    linear.gated_norm(q, None, indexer.q_norm_weight, eps=layer.norm_eps, out=changed)
    rotation: dict[str, Any] = {"rope": layer.rope, "rope_interleaved": layer.rope_interleaved}
    norm: dict[str, Any] = {"norm_eps": layer.norm_eps, "norm_weight": indexer.k_norm_weight}
    for phase in batch._phases:
        compress_kv(phase.of(k), None, index_cache, ratio=1, **norm, **rotation, **phase.placement)
        rotate(phase.of(changed), positions=phase.tokens().positions(), out=phase.of(changed), **rotation)
        choose_blocks(
            changed[phase.rows],
            index_cache,
            phase.page_table,
            phase.kv_lens,
            _offsets(phase),
            indexer,
            max_keys=phase.page_table.shape[1] * index_cache.shape[1],
            out=chosen[phase.rows],
            workspace=space.scratch,
        )
    return prepared._replace(chosen=chosen)


def _indexer_of(layer: Settings) -> BlockIndexer:
    assert isinstance(layer.indexer, BlockIndexer)
    return layer.indexer


def _offsets(phase: Phase) -> Tensor:
    if phase.is_prompt:
        offsets: Tensor = phase.reading["cu_seqlens_q"]
        return offsets
    sequences, each = phase.shape
    return torch.arange(0, sequences * each + 1, each, dtype=torch.int32, device=phase.kv_lens.device)
