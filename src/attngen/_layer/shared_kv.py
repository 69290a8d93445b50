"""The stages of a layer whose cached row is both key and value, as in DeepSeek-V4.

A token attends its window and, in the same softmax, the compressed rows whose groups are complete: all of
them, or the indexer's choice.
"""

from typing import Any

import torch
from torch import Tensor

from attngen import linear, mla
from attngen._core.checks import refuse_fields, refuse_given
from attngen._families.attention.outputs import Result
from attngen._layer.batch import IN_ORDER_ONLY, Batch, Phase
from attngen._layer.compression import PackedRows, Paged, RowIndexer, choose_rows, compress, index_queries
from attngen._layer.settings import Settings
from attngen._layer.stages import AttendOptions, Prepared
from attngen._layer.workspace import Buffer, Workspace


def buffers(layer: Settings, batch: Batch) -> dict[str, Buffer]:
    needed = {
        "q": Buffer((batch.tokens, layer.heads, layer.head_dim), layer.dtype),
        "kv": Buffer((batch.tokens, layer.head_dim), layer.dtype),
    }
    if isinstance(indexer := layer.indexer, RowIndexer):
        needed["index_q"] = Buffer((batch.tokens, indexer.heads, indexer.head_dim), layer.dtype)
        needed["chosen"] = Buffer((batch.tokens, indexer.topk), torch.int32)
    return needed


def check(layer: Settings, batch: Batch, options: AttendOptions) -> None:
    refuse_given("excludes shared_kv", **{k: value for k, value in options.items() if k != "return_softmax"})
    refuse_fields("excludes shared_kv", batch, *IN_ORDER_ONLY)
    if layer.compressor is None:
        return
    if batch.compressed_page_table is None or batch.state_slots is None:
        raise ValueError("a layer with a compressor needs the batch's compressed_page_table and state_slots")
    if batch.generating and (drafts := batch.generation_tokens - 1) > layer.compressor.rewind:
        raise ValueError(
            f"the compressor's rewind must cover the batch's {drafts} drafts, got {layer.compressor.rewind}"
        )


def preprocess(
    layer: Settings, qkv: Tensor, batch: Batch, caches: list[Tensor], space: Workspace, encoder_kv: None
) -> Prepared:
    """`caches` are the window's, and with a compressor the rows', any index keys' and the states."""
    assert layer.norm_eps is not None
    q, kv, *_ = qkv.split_with_sizes(layer.qkv_widths, dim=-1)
    q = linear.gated_norm(torch.unflatten(q, -1, (layer.heads, -1)), eps=layer.norm_eps, out=space["q"])
    kv = linear.gated_norm(kv, None, layer.k_norm_weight, eps=layer.norm_eps, out=space["kv"])
    window, plain = caches[0][0], layer.head_dim - layer._rope_dim
    for phase in batch._phases:
        (latent, k_pe), q_pe = phase.of(kv).tensor_split([plain], -1), phase.of(q)[..., plain:]
        mla.append(latent, k_pe, window, q_pe=q_pe, rope=layer.rope, rope_interleaved=True, **phase.placement)
    queries = {phase.is_prompt: phase.of(q) for phase in batch._phases}
    prepared = Prepared(queries.get(True), queries.get(False), window)
    if layer.compressor is None:
        return prepared
    *compressed, states = caches[1:]
    _compress(layer, qkv, batch, [cache[0] for cache in compressed], states)
    chosen = None if layer.indexer is None else _choose(layer, qkv, batch, compressed[1][0], space)
    return prepared._replace(compressed_cache=compressed[0][0], chosen=chosen)


def attend(
    layer: Settings,
    prepared: Prepared,
    batch: Batch,
    phase: Phase,
    out: Tensor,
    space: Workspace,
    options: AttendOptions,
) -> Result:
    q, tokens = prepared.prompt_q if phase.is_prompt else prepared.generation_q, phase.tokens()
    assert q is not None
    rows: mla.Ranges | Tensor | None = None
    picks = None
    if layer.compressor is not None and prepared.chosen is not None:
        rows = phase.of(prepared.chosen)
        picks = (tokens.lengths // layer.compressor.ratio).clamp(max=rows.shape[-1])
    elif layer.compressor is not None and prepared.compressed_cache is not None:
        cache, table = _paged(prepared.compressed_cache, batch, phase)
        rows = mla.Ranges(
            table, tokens.complete_groups(layer.compressor.ratio), table.shape[1] * cache.shape[1]
        )
    return mla.sparse(
        q,
        prepared.k_cache,
        mla.Ranges(phase.page_table, tokens.windows(layer._window_size), layer._window_size),
        scale=layer.head_dim**-0.5 if layer.scale is None else layer.scale,
        rope_dim=0,
        softcap=layer.softcap,
        sinks=layer.sinks,
        extra_cache=prepared.compressed_cache,
        extra_indices=rows,
        extra_counts=picks,
        holes_are_nan=picks is not None,
        sequences=tokens.sequences,
        inverse_rope=layer.rope,
        positions=tokens.positions(),
        batch_invariant=layer.batch_invariant,
        return_softmax=options.get("return_softmax"),
        out=out,
        workspace=space.scratch,
        backend=layer.backend,
    )


def _paged(cache: Tensor, batch: Batch, phase: Phase) -> Paged:
    assert batch.compressed_page_table is not None
    return Paged(cache, batch.compressed_page_table[phase.sequences])


def _compress(layer: Settings, qkv: Tensor, batch: Batch, caches: list[Tensor], states: Tensor) -> None:
    assert layer.compressor is not None and layer.rope is not None and batch.state_slots is not None
    compressors, widths = [layer.compressor], layer._state_widths
    if isinstance(indexer := layer.indexer, RowIndexer):
        compressors.append(
            compressors[0]._replace(gate_bias=indexer.gate_bias, norm_weight=indexer.norm_weight)
        )
    projected = qkv.narrow(-1, sum(layer.qkv_widths[:2]), sum(widths)).split_with_sizes(widths, dim=-1)
    parts = zip(compressors, projected, caches, states.split_with_sizes(widths, dim=-1), strict=True)
    for compressor, new, cache, state in parts:
        options: dict[str, Any] = {"norm_eps": layer.norm_eps, "power_of_two": cache is not caches[0]}
        for phase in batch._phases:
            paging = _paged(cache, batch, phase), Paged(state, batch.state_slots[phase.sequences, None])
            options["cu_seqlens_q"] = phase.reading.get("cu_seqlens_q")
            compress(compressor, phase.of(new), *paging, phase.kv_lens, layer.rope, **options)


def _choose(layer: Settings, qkv: Tensor, batch: Batch, cache: Tensor, space: Workspace) -> Tensor:
    assert layer.compressor is not None and layer.rope is not None
    *_, given, weights = qkv.split_with_sizes(layer.qkv_widths, dim=-1)
    q, chosen, ratio = space["index_q"], space["chosen"], layer.compressor.ratio
    q.flatten(1).copy_(given)
    for phase in batch._phases:
        keys, tokens = _paged(cache, batch, phase), phase.tokens()
        visible: PackedRows | Tensor
        if phase.is_prompt:
            longest, cached = keys.table.shape[1] * cache.shape[1], batch._prefix_bound
            total = batch.prompts * longest if cached is None else (cached + batch.prompt_tokens) // ratio
            visible = PackedRows.of(
                tokens, phase.reading["cu_seqlens_q"], phase.kv_lens, ratio, total, longest
            )
        else:
            visible = tokens.lengths // ratio
        choose_rows(
            index_queries(phase.of(q), layer.rope, tokens.positions()),
            weights[phase.rows].float(),
            keys,
            visible,
            k=chosen.shape[1],
            out=chosen[phase.rows],
            workspace=space.scratch,
            backend=layer.backend,
        )
    return chosen
