"""Turns the arguments of `DynamicDecodeOp.setup` into the settings of attngen's operations."""

import torch
from torch import Tensor

from attngen._core.checks import expect
from attngen._families.generation.reference.settings import LARGEST_FLOAT, SMALLEST_FLOAT

_MOST_TOP_K = 1024
_TEMPERATURE_OFFSET = 1e-6

_ANY = (-float("inf"), float("inf"), "a number")
_FINITE = (-LARGEST_FLOAT, LARGEST_FLOAT, "finite")
_POSITIVE = (SMALLEST_FLOAT, LARGEST_FLOAT, "finite and positive")
_NOT_NEGATIVE = (0, LARGEST_FLOAT, "finite and at least 0")
_FRACTION = (SMALLEST_FLOAT, 1, "above 0 and at most 1")

# Each argument's name in attngen, dtype, default and range.
ARGUMENTS = {
    "runtime_top_k": ("top_k", torch.int32, 0, _ANY),
    "runtime_top_p": ("top_p", torch.float32, 0, _ANY),
    "temperature": ("temperature", torch.float32, 1, _POSITIVE),
    "repetition_penalty": ("repetition_penalty", torch.float32, 1, _POSITIVE),
    "presence_penalty": ("presence_penalty", torch.float32, 0, _FINITE),
    "frequency_penalty": ("frequency_penalty", torch.float32, 0, _FINITE),
    "min_length": ("min_new_tokens", torch.int32, 1, _NOT_NEGATIVE),
    "length_penalty": ("length_penalty", torch.float32, 0, _FINITE),
    "early_stopping": ("early_stopping", torch.int32, 1, _ANY),
    "beam_search_diversity_rate": ("diversity_rate", torch.float32, 0, _NOT_NEGATIVE),
    "random_seed": ("seed", torch.int64, 0, _ANY),
    "top_p_decay": ("top_p_decay", torch.float32, 1, _FRACTION),
    "top_p_min": ("top_p_floor", torch.float32, 1e-6, _FRACTION),
    "top_p_reset_ids": ("top_p_reset_token", torch.int32, -1, (-1, float("inf"), "a token id or -1")),
}


def settings_of(batch: int, *given: Tensor | None) -> dict[str, Tensor]:
    """A CPU tensor `[batch]` for each setting, from the arguments in their order."""
    settings = {
        ARGUMENTS[name][0]: _checked(name, values, batch)
        for name, values in zip(ARGUMENTS, given, strict=True)
    }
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


def _checked(name: str, values: Tensor | None, batch: int) -> Tensor:
    _, dtype, default, (low, high, needs) = ARGUMENTS[name]
    if values is None:
        return torch.full((batch,), default, dtype=dtype, device="cpu")
    expect(name, values, (dtype,), (1,), (batch,))
    values = values.detach().cpu()
    for value in values.tolist():
        if not low <= value <= high:
            raise ValueError(f"{name} must be {needs}, got {value}")
    return values.expand(batch).clone()
