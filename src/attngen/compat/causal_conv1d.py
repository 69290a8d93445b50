"""The forward calls of causal-conv1d 1.7, with their signatures. See docs/linear-drop-ins.md."""

from typing import Any

import torch
from torch import Tensor

from attngen import linear
from attngen._core.checks import refuse_given, require_tensor
from attngen.compat._linear.arguments import (
    conv_activation,
    real_tokens,
    refuse_features,
    with_axes,
    with_shape,
)
from attngen.compat._linear.sequences import new_states, packing_of, run
from attngen.compat._linear.vllm import vllm_causal_conv1d_fn, vllm_causal_conv1d_update

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "vllm_causal_conv1d_fn", "vllm_causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolves `x` of `[batch, dim, tokens]`. States are `[batch, dim, width - 1]`.

    Returns the output, and with `return_final_states` the states too.
    """
    batch, dim, tokens = with_axes("x", x, "batch, dim, tokens").shape
    kept = with_axes("weight", weight, "dim, width").shape[1] - 1
    initial = final = None
    if initial_states is not None:
        initial = with_shape("initial_states", initial_states, batch, dim, kept).mT
    if not return_final_states:
        refuse_given("needs return_final_states=True", final_states_out=final_states_out)
    elif seq_idx is not None:
        raise ValueError("return_final_states cannot be given with seq_idx")
    elif final_states_out is None:
        final = new_states(x, None, kept, dim, dtype=x.dtype)
    elif final_states_out is initial_states:
        final = initial
    else:
        final = with_shape("final_states_out", final_states_out, batch, dim, kept).mT

    options: dict[str, Any] = {"weight": weight, "bias": bias, "activation": conv_activation(activation)}
    if (packing := packing_of(seq_idx, batch, tokens)) is None:
        options["out"] = torch.empty_like(x).mT
    out = run(linear.causal_conv, {"x": x.mT}, options, packing, initial, final).mT
    if seq_idx is not None:
        out.masked_fill_(seq_idx[:, None] < 0, 0)
    if final is None:
        return out
    return out, final.mT if final_states_out is None else final_states_out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Goes on from `conv_state`, `[slots, dim, columns]`, which ends in the newest input and is updated.

    `x` is `[batch, dim]` or `[batch, dim, tokens]`. A request whose index is negative gets zeros. Columns
    before the last `width - 1` reach no result, and keeping them costs copies: pass a view without them.
    """
    refuse_features(cache_seqlens=cache_seqlens)
    is_one = require_tensor("x", x).ndim == 2
    rows = x.unsqueeze(1) if is_one else with_axes("x", x, "batch, dim, tokens").mT
    state = with_axes("conv_state", conv_state, "slots, dim, columns").mT
    spare = state.shape[1] - (with_axes("weight", weight, "dim, width").shape[1] - 1)
    options: dict[str, Any] = {"activation": conv_activation(activation), "state": state}
    if (slots := conv_state_indices) is None:
        with_shape("conv_state", conv_state, rows.shape[0], rows.shape[2], state.shape[1])
    else:
        with_shape("conv_state_indices", slots, rows.shape[0])
        options |= {"slots": slots, "seq_lens": real_tokens(slots, 0, rows.shape[1])}
    has_older = spare > 0 and rows.numel() > 0 and state.numel() > 0
    if has_older:
        places, older = _older_columns(state, rows, slots, spare)
        options["state"] = state[:, spare:]
    out = linear.causal_conv(rows, weight, bias, **options)
    if has_older:
        state[places, :spare] = older
    return out.squeeze(1) if is_one else out.mT


def _older_columns(
    state: Tensor, x: Tensor, slots: Tensor | None, count: int
) -> tuple[Tensor | slice, Tensor]:
    """Slots, and what their first `count` columns must hold once `x` has been shifted in."""

    def shifted(before: Tensor, inputs: Tensor) -> Tensor:
        end = inputs.shape[1] + count
        history = before if end <= before.shape[1] else torch.cat([before, inputs.to(before.dtype)], 1)
        return history[:, end - count : end].clone()

    if slots is None:
        return slice(None), shifted(state, x)
    # A request without a slot repeats the write of one that has, or puts back what a slot holds.
    has_slot = (slots >= 0) & (slots < state.shape[0])
    requests = torch.where(has_slot, torch.arange(x.shape[0], device=x.device), has_slot.int().argmax())
    places = slots[requests].clamp(0, state.shape[0] - 1).long()
    before = state[places]
    return places, torch.where(
        has_slot[requests, None, None], shifted(before, x[requests]), before[:, :count]
    )
