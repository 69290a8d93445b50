"""Turns the arguments of `DynamicDecodeOp.setup` into the settings of attngen's operations."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import expect
from attngen._families.generation.reference.settings import dtype_of
from attngen_families.generation.settings import (
    BITS,
    COUNT,
    DECAY,
    FACTOR,
    FINITE,
    NOT_NEGATIVE,
    TOKEN,
    Setting,
)

_MOST_TOP_K = 1024
_TEMPERATURE_OFFSET = 1e-6

_ANY_INT = Setting("int32", 0, -math.inf, math.inf, "a number")

# Each argument's name in attngen, and its form. `off` is its default.
_ARGUMENTS = {
    "runtime_top_k": ("top_k", _ANY_INT),
    "runtime_top_p": ("top_p", _ANY_INT._replace(dtype="float32")),
    "temperature": ("temperature", FACTOR),
    "repetition_penalty": ("repetition_penalty", FACTOR),
    "presence_penalty": ("presence_penalty", FINITE),
    "frequency_penalty": ("frequency_penalty", FINITE),
    "min_length": ("min_new_tokens", COUNT._replace(off=1)),
    "length_penalty": ("length_penalty", FINITE),
    "early_stopping": ("early_stopping", _ANY_INT._replace(off=1)),
    "beam_search_diversity_rate": ("diversity_rate", NOT_NEGATIVE),
    "random_seed": ("seed", BITS),
    "top_p_decay": ("top_p_decay", DECAY),
    "top_p_min": ("top_p_floor", DECAY._replace(off=1e-6)),
    "top_p_reset_ids": ("top_p_reset_token", TOKEN._replace(needs="a token id or -1")),
}


def settings_of(batch: int, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """A CPU tensor `[batch]` for each setting."""
    settings = {ours: _checked(name, form, given[name], batch) for name, (ours, form) in _ARGUMENTS.items()}
    top_k, top_p = settings["top_k"].clamp(0, _MOST_TOP_K), settings["top_p"].clamp(0, 1)
    top_p = torch.where((top_k > 0) & (top_p == 0), 1.0, top_p)
    decays = (top_k == 0) & (top_p > 0)
    temperature = settings["temperature"]
    return settings | {
        "top_k": top_k,
        "top_p": top_p,
        "current_top_p": top_p.clone(),
        "top_p_decay": torch.where(decays, settings["top_p_decay"], 1.0),
        "top_p_floor": torch.where(decays, settings["top_p_floor"], 0.0),
        "temperature": torch.where(temperature == 1, 1.0, temperature + _TEMPERATURE_OFFSET),
    }


def _checked(name: str, form: Setting, values: Tensor | None, batch: int) -> Tensor:
    if values is None:
        return torch.full((batch,), form.off, dtype=dtype_of(form), device="cpu")
    expect(name, values, (dtype_of(form),), (1,), (batch,))
    values = values.detach().cpu()
    for value in values.tolist():
        if not form.low <= value <= form.high:
            raise ValueError(f"{name} must be {form.needs}, got {value}")
    return values.expand(batch).clone()
