"""Tells a linear layer whether the model that calls it has chosen attngen. Its own arguments do not."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attngen.compat._linear.sequences import Packing, packing_at, packing_of
from attngen.integrations._packing import starts

_POSITION_ROWS = 4  # of Qwen's positions for images, the first of which counts the tokens


class _Scope(threading.local):
    """torch.compile can trace this, unlike a ContextVar."""

    def __init__(self) -> None:
        self.is_active = False
        self.packing: Packing | None = None


current = _Scope()


def call_within(
    is_active: bool, packing: Packing | None, call: Callable[..., Any], args: Any, options: Any
) -> Any:
    outer = current.is_active, current.packing
    try:
        current.is_active, current.packing = is_active, packing
        return call(*args, **options)
    finally:
        current.is_active, current.packing = outer


def is_served(*values: object) -> bool:
    """Of a call with these arguments. attngen's linear layers have no gradients."""
    if not current.is_active:
        return False
    return not (torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values))


def packing_in(given: Mapping[str, Any]) -> Packing | None:
    """From a model's arguments, in any of the ways in which they may state packed sequences."""
    inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if not isinstance(inputs, Tensor) or inputs.ndim < 2 or inputs.shape[1] < 2:
        return None
    batch, tokens = inputs.shape[:2]
    if (offsets := given.get("cu_seq_lens_q")) is not None:
        return Packing(offsets, tokens)
    if given.get("seq_idx") is not None:
        return packing_of(given["seq_idx"], batch, tokens)
    positions = given.get("position_ids")
    if positions is None or given.get("attention_mask") is not None:
        return None
    if positions.ndim == 3 and positions.shape[0] == _POSITION_ROWS:
        positions = positions[0]
    return packing_at(starts(positions)[:, 1:].expand(batch, -1)) if positions.ndim == 2 else None
