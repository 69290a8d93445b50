"""The stages of a layer with latent attention.

Prompts expand the latents to keys and values. Every other query is absorbed: multiplied by its head's key
projection, so that it meets the cached rows as they are. The value projection then follows the attention.
"""

from typing import Any

import torch
from torch import Tensor

from attngen import mla
from attngen._core import planning
from attngen._core.checks import INDEX, expect, refuse_fields, refuse_given
from attngen._core.formats import FP8
from attngen._core.several_launches import later
from attngen._families.attention.outputs import Result, new_softmax
from attngen._layer.batch import Batch, Phase
from attngen._layer.settings import Settings
from attngen._layer.stages import SPARSE_OPTIONS, AttendOptions, Prepared, to_fp8
from attngen._layer.workspace import Buffer, Workspace

_PREFIX_BUDGET = 8192
_HEAD_OPTIONS = ("out_block_scales", "skip_counts", "bias", "key_blocks", "key_block_size")


def buffers(layer: Settings, batch: Batch) -> dict[str, Buffer]:
    assert layer.latent_dim is not None
    expanded = _expanded_tokens(layer, batch)
    absorbed, needed = batch.tokens - expanded, {}
    if expanded:
        needed["q"] = Buffer((expanded, layer.heads, layer.head_dim), layer.dtype)
        if layer.rope is not None:
            needed["k_pe"] = Buffer((expanded, layer._rope_dim), layer.dtype)
        if layer.q_scale is not None:
            needed["q_fp8"] = Buffer(needed["q"].shape, FP8)
    if absorbed:
        needed["absorbed_q"] = Buffer(
            (absorbed, layer.heads, layer.latent_dim + layer._rope_dim), layer.dtype
        )
        if layer.up_projection is not None:
            needed["latent_out"] = Buffer((absorbed, layer.heads, layer.latent_dim), layer.dtype)
    return needed


def check(layer: Settings, batch: Batch, options: AttendOptions) -> None:
    refuse_given("excludes latent_dim", **{name: options.get(name) for name in _HEAD_OPTIONS})
    refuse_fields(
        "excludes latent_dim", batch, "q_lens", "tree_mask", "cache_indirection", "key_ranges", "mask"
    )
    if not layer.sparse:
        refuse_given("needs a sparse layer", **{name: options.get(name) for name in SPARSE_OPTIONS})
    elif options.get("indices") is None:
        raise ValueError("a sparse layer needs indices")
    for name in ("indices", "extra_indices"):
        expect(name, options.get(name), INDEX, (batch.tokens, "keys"))  # type: ignore[arg-type]
    for name in ("counts", "extra_counts"):
        expect(name, options.get(name), INDEX, (batch.tokens,))  # type: ignore[arg-type]


def preprocess(
    layer: Settings, qkv: Tensor, batch: Batch, caches: list[Tensor], space: Workspace, encoder_kv: None
) -> Prepared:
    cache, expanded = caches[0][0], _expanded_tokens(layer, batch)
    q, latent, k_pe = qkv.split_with_sizes(layer.qkv_widths, dim=-1)
    q = torch.unflatten(q, -1, (layer.heads, -1))
    plain = layer.head_dim - layer._rope_dim  # the channels that do not rotate
    absorbed = None
    if expanded < batch.tokens:
        absorbed = space["absorbed_q"]
        _absorb(layer, q[expanded:, :, :plain], absorbed[..., : layer.latent_dim])

    queries: dict[bool, Tensor] = {}
    prompt_k_pe = k_pe[:expanded]
    for phase in batch._phases:
        keywords = dict(phase.placement)
        if phase.is_prompt and expanded:
            target = space["q"]
            target[..., :plain] = phase.of(q)[..., :plain]
            if layer.rope is not None:
                keywords["k_pe_out"] = prompt_k_pe = space["k_pe"]
        else:
            assert absorbed is not None
            target = _absorbed_rows(phase, absorbed, expanded)
        q_pe, q_pe_out = phase.of(q)[..., plain:], target[..., target.shape[-1] - layer._rope_dim :]
        if layer.rope is None:
            q_pe_out.copy_(q_pe)
        else:
            if phase.is_prompt and not expanded and batch._may_pad_prompts:  # every row may be attended
                q_pe_out.zero_()
            keywords |= {"rope": layer.rope, "rope_interleaved": layer.rope_interleaved}
            keywords |= {"q_pe": q_pe, "q_pe_out": q_pe_out, "positions": phase.positions}
        new_k_pe = phase.of(k_pe) if layer._rope_dim else None
        mla.append(phase.of(latent), new_k_pe, cache, cache_scale=layer.k_scale, **keywords)
        queries[phase.is_prompt] = target

    if not expanded:
        return Prepared(queries.get(True), queries.get(False), cache)
    if layer.q_scale is not None:
        queries[True] = to_fp8(queries[True], layer.q_scale, space["q_fp8"])
    return Prepared(queries[True], queries.get(False), cache, latent=latent[:expanded], k_pe=prompt_k_pe)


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
    assert q is not None
    shared: dict[str, Any] = {
        "scale": layer.head_dim**-0.5 if layer.scale is None else layer.scale,
        "cache_scale": layer.k_scale,
        "return_softmax": options.get("return_softmax"),
        "backend": layer.backend,
    }
    if phase.is_prompt and layer._expands_prompts:
        shared["max_prefix_tokens"] = batch._prefix_bound
        return _attend_expanded(layer, q, prepared, phase, out, shared)

    found = out
    if layer.up_projection is not None:
        found = _absorbed_rows(phase, space["latent_out"], _expanded_tokens(layer, batch))
        if phase.is_prompt and batch._may_pad_prompts:  # every row is projected
            later(lambda: found.zero_())
    shared |= {"rope_dim": layer._rope_dim, "sinks": layer.sinks, "out": found, "workspace": space.scratch}
    result: Result
    if layer.sparse:
        lists: dict[str, Any] = {name: options.get(name) for name in SPARSE_OPTIONS}
        lists = {name: x if x is None or name == "extra_cache" else phase.of(x) for name, x in lists.items()}
        result = mla.sparse(q, prepared.k_cache, **lists, **shared)
    else:
        if phase.is_prompt:
            shared["max_seqlen_q"] = batch.prompt_tokens
        else:
            shared |= {"schedule": batch.schedule, "shared_prefixes": batch._shared_prefixes}
        shared |= phase.reading
        result = mla.decode(q, prepared.k_cache, phase.page_table, phase.kv_lens, causal=True, **shared)
    if layer.up_projection is not None:
        values = _projections(layer)[:, layer.head_dim - layer._rope_dim :]
        later(lambda: _multiply_heads(found.flatten(0, -3), values.mT, out.flatten(0, -3)), out)
    return result


def _attend_expanded(
    layer: Settings, q: Tensor, prepared: Prepared, phase: Phase, out: Tensor, shared: dict[str, Any]
) -> Result:
    assert prepared.latent is not None and prepared.k_pe is not None and layer.up_projection is not None
    if layer.q_scale is not None:
        shared = shared | dict.fromkeys(("q_scale", "k_scale", "v_scale"), layer.q_scale)
    tensors = q, prepared.latent, prepared.k_pe, layer.up_projection
    keywords: dict[str, Any] = {"budget": layer.prefix_budget or _PREFIX_BUDGET, "out": out}
    keywords |= shared | phase.reading
    keywords |= {"cache": prepared.k_cache, "page_table": phase.page_table, "kv_lens": phase.kv_lens}
    softmax = new_softmax(out, mode)[0] if (mode := shared["return_softmax"]) else None

    def prefill() -> None:
        result = mla.prefill(*tensors, **keywords)
        if softmax is not None:
            softmax.copy_(result[1])

    later(prefill, out, check=lambda: planning.require_plan(mla.prefill, *tensors, **keywords))
    return out if softmax is None else (out, softmax)


def _expanded_tokens(layer: Settings, batch: Batch) -> int:
    return batch.prompt_tokens if layer._expands_prompts else 0


def _absorbed_rows(phase: Phase, buffer: Tensor, first_row: int) -> Tensor:
    return buffer[phase.rows.start - first_row : phase.rows.stop - first_row].view(
        *phase.shape, *buffer.shape[1:]
    )


def _projections(layer: Settings) -> Tensor:
    """[heads, key channels + value channels, latent_dim]."""
    assert layer.up_projection is not None
    return torch.unflatten(layer.up_projection, 0, (layer.heads, -1))


def _absorb(layer: Settings, q: Tensor, out: Tensor) -> None:
    if layer.up_projection is None:
        out.copy_(q)
    else:
        _multiply_heads(q, _projections(layer)[:, : q.shape[-1]], out)


def _multiply_heads(x: Tensor, matrices: Tensor, out: Tensor) -> None:
    """out[t, h] = x[t, h] @ matrices[h]."""
    if torch.compiler.is_compiling():  # which takes no strided out=
        with torch.autocast(x.device.type, enabled=False):
            out.copy_(torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1))
    else:  # autocast leaves a call with out= alone
        torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
