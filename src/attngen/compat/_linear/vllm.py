"""vLLM's own forms of these calls. Its pools keep slot 0 for padding, and have room for drafts."""

from typing import Any

import torch
from torch import Tensor

from attngen import linear
from attngen._core.checks import require_tensor
from attngen.compat._linear.arguments import (
    aligned,
    conv_activation,
    gates_beside,
    real_tokens,
    refuse_features,
    with_axes,
    with_shape,
)
from attngen.compat._linear.scan import scan, step_arguments

_POOL = "slots, dim, columns"


def fused_recurrent_gated_delta_rule_packed_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,
    ssm_state_indices: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor]:
    """vLLM's step of Gated DeltaNet, on `[batch, q | k | v]` and raw gates. Returns `out` and the pool.

    The pool, `[slots, heads, V, K]`, is updated in place. A request whose slot is 0 or less gets zeros.
    """
    batch, channels = with_axes("mixed_qkv", mixed_qkv, "batch, channels").shape
    _, heads, value_dim, key_dim = with_axes("initial_state", initial_state, "slots, heads, V, K").shape
    key_heads, rest = divmod(channels - heads * value_dim, 2 * key_dim)
    if key_heads <= 0 or rest:
        raise ValueError(
            f"mixed_qkv must have q and k in heads of {key_dim}, and then {heads * value_dim} channels of v, "
            f"got {channels} in all"
        )
    keys = key_heads * key_dim
    q, k, v = aligned(mixed_qkv).split_with_sizes([keys, keys, heads * value_dim], 1)
    linear.delta_rule(
        q.view(batch, 1, key_heads, key_dim),
        k.view(batch, 1, key_heads, key_dim),
        v.view(batch, 1, heads, value_dim),
        gates_beside(q, with_shape("a", a, batch, heads))[:, None],
        gates_beside(q, with_shape("b", b, batch, heads))[:, None],
        A_log,
        dt_bias,
        scale=scale,
        skips_norm=not use_qk_l2norm_in_kernel,
        state=initial_state,
        slots=ssm_state_indices,
        seq_lens=real_tokens(with_shape("ssm_state_indices", ssm_state_indices, batch), 1),
        out=out,
    )
    return out, initial_state


def vllm_causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = 0,
    metadata: object = None,
    validate_data: bool = False,
) -> Tensor:
    """vLLM's `causal_conv1d_fn`: ragged prompts `[dim, tokens]`, whose states go into a pool."""
    refuse_features(**{"a pad_slot_id other than -1": pad_slot_id != -1})
    batch = require_tensor("query_start_loc", query_start_loc).numel() - 1
    return linear.causal_conv(
        with_axes("x", x, "dim, tokens").mT,
        weight,
        bias,
        activation=conv_activation(activation),
        cu_seqlens=query_start_loc,
        has_initial_state=False if has_initial_state is None else has_initial_state,
        **_pool_options(with_axes("conv_states", conv_states, _POOL).mT, cache_indices, batch, null_block_id),
    ).mT


def vllm_causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | bool | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = 0,
    validate_data: bool = False,
    out: Tensor | None = None,
    enable_pdl: bool = False,
) -> Tensor:
    """vLLM's `causal_conv1d_update`: decode steps and drafts. Without `out`, it overwrites `x`."""
    require_tensor("x", x)
    result = torch.empty_like(x) if out is None or out is x else with_shape("out", out, *x.shape)
    if query_start_loc is not None:
        batch = require_tensor("conv_state_indices", conv_state_indices).shape[0]
        rows, results, query_start_loc = (
            with_axes("x", x, "tokens, dim"),
            result,
            query_start_loc[: batch + 1],
        )
    elif x.ndim == 2:
        batch, rows, results = x.shape[0], x[:, None], result[:, None]
    else:
        batch, rows, results = x.shape[0], with_axes("x", x, "batch, dim, tokens").mT, result.mT
    pool = with_axes("conv_state", conv_state, _POOL).mT
    linear.causal_conv(
        rows,
        weight,
        bias,
        activation=conv_activation(activation),
        cu_seqlens=query_start_loc,
        accepted=None if num_accepted_tokens is None else num_accepted_tokens[:batch],
        out=results,
        **_pool_options(pool, conv_state_indices, batch, null_block_id),
    )
    return result if result is out else x.copy_(result)


def vllm_selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    dt_bias: Tensor | None,
    z: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
    dst_state_batch_indices: Tensor | None = None,
    null_block_id: int | None = 0,
    out: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    is_blackwell: bool = False,
    enable_stochastic_rounding: bool = False,
    cache_philox_rounds: int = 0,
) -> Tensor:
    """vLLM's `selective_state_update`: decode steps and drafts of Mamba-2. It fills and returns `out`."""
    refuse_features(
        enable_stochastic_rounding=enable_stochastic_rounding, cache_philox_rounds=cache_philox_rounds != 0
    )
    dt, options = step_arguments(state, x, dt, A, D, dt_bias, dt_softplus)
    batch = x.shape[0] if cu_seqlens is None else cu_seqlens.numel() - 1
    if state_batch_indices is None:
        if dst_state_batch_indices is not None or num_accepted_tokens is not None:
            raise ValueError("dst_state_batch_indices and num_accepted_tokens need state_batch_indices")
        options["state"] = state[:batch]
    else:
        options |= {"state": state, "pad_slot": null_block_id}
        options |= _slot_options(
            state_batch_indices, dst_state_batch_indices, num_accepted_tokens, batch, null_block_id
        )
    if cu_seqlens is not None:
        return scan(x, dt, B, C, z, options | {"cu_seqlens": cu_seqlens, "out": out})
    if out is not None:
        options["out"] = out[:, None]
    result = scan(x[:, None], dt[:, None], B[:, None], C[:, None], None if z is None else z[:, None], options)
    return result[:, 0] if out is None else out


def _pool_options(pool: Tensor, slots: Tensor | None, batch: int, pad_slot: int | None) -> dict[str, Any]:
    if slots is None:
        return {"state": pool[:batch]}
    return {"state": pool, "slots": slots[:batch], "pad_slot": pad_slot}


def _slot_options(
    sources: Tensor, targets: Tensor | None, accepted: Tensor | None, batch: int, pad_slot: int | None
) -> dict[str, Tensor]:
    is_in_place = targets is None or targets is sources
    reads = _table(sources, batch)
    writes = reads if targets is None or is_in_place else _table(targets, batch)
    if accepted is not None:
        accepted = accepted.clamp(min=1)  # vLLM reads the first column after 0 too
    if is_in_place:
        return {"slots": reads[:, 0]} if accepted is None else {"draft_slots": reads, "accepted": accepted}
    if accepted is None:
        read_slots = reads[:, :1]
    else:  # one that counts more than the table has columns becomes a bad slot
        read_slots = reads.gather(1, accepted.clamp(max=reads.shape[1]).long()[:, None] - 1)
        read_slots = read_slots.masked_fill(accepted[:, None] > reads.shape[1], -2)
    writes = writes.masked_fill(read_slots == (-1 if pad_slot is None else pad_slot), -1)
    written = {"slots": writes[:, 0]} if accepted is None else {"draft_slots": writes}
    return {"read_slots": read_slots[:, 0], **written}


def _table(indices: Tensor, batch: int) -> Tensor:
    return indices[:batch, None] if indices.ndim == 1 else indices[:batch]
