"""The settings of sampling and decoding: each one's dtype, the value that turns it off, and its range."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT

Reals = float | Sequence[float] | Tensor
Integers = int | Sequence[int] | Tensor

LOGITS = (torch.float32, torch.float16, torch.bfloat16)
SMALLEST_FLOAT = torch.finfo(torch.float32).tiny
LARGEST_FLOAT = torch.finfo(torch.float32).max
_LEAST_POSITIVE = 2.0**-149
# The abstract types, which admit NumPy's numbers, are slow to test for.
_REALS: tuple[type, ...] = (float, int, numbers.Real)
_INTEGERS: tuple[type, ...] = (int, numbers.Integral)


class Setting(NamedTuple):
    dtype: torch.dtype
    off: float
    low: float
    high: float
    needs: str


_FRACTION = Setting(torch.float32, 0.0, 0, 1, "from 0 to 1")
_FINITE = Setting(torch.float32, 0.0, -LARGEST_FLOAT, LARGEST_FLOAT, "finite")
_COUNT = Setting(torch.int32, 0, 0, math.inf, "at least 0")
_BITS = Setting(torch.int64, 0, -(2**63), 2**64 - 1, "an integer of 64 bits")

SETTINGS = {
    "temperature": Setting(torch.float32, 1.0, 0, LARGEST_FLOAT, "finite and at least 0"),
    "top_k": _COUNT,
    "top_p": _FRACTION._replace(off=1.0),
    "min_p": _FRACTION,
    "seed": _BITS,
    "offset": _BITS,
    "repetition_penalty": Setting(torch.float32, 1.0, SMALLEST_FLOAT, LARGEST_FLOAT, "finite and positive"),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "min_new_tokens": _COUNT,
    "no_repeat_ngram_size": _COUNT,
    "top_p_decay": Setting(torch.float32, 1.0, SMALLEST_FLOAT, 1, "above 0 and at most 1"),
    "top_p_floor": _FRACTION,
    "top_p_reset_token": Setting(torch.int32, -1, -1, LARGEST_INT, "a token id"),
}


def checked_number(name: str, value: Any) -> float:
    """A setting from the host, as its dtype holds it. None turns it off."""
    setting = SETTINGS[name]
    if value is None:
        return setting.off
    is_real = setting.dtype == torch.float32
    if type(value) is bool or not issubclass(type(value), _REALS if is_real else _INTEGERS):
        raise TypeError(f"{name} must be {'a float' if is_real else 'an int'}, got {type(value).__name__}")
    number = float(value) if is_real else int(value)
    if not setting.low <= number <= setting.high:
        raise ValueError(f"{name} must be {setting.needs}, got {value}")
    if is_real:
        return _LEAST_POSITIVE if 0 < number < _LEAST_POSITIVE else number  # 0 has a meaning of its own
    if setting.dtype == torch.int32:
        return min(number, LARGEST_INT)
    return number - 2**64 if number >= 2**63 else number


def check_values(name: str, values: Tensor | None) -> None:
    """A value check, which waits for the device."""
    if values is not None and values.numel():
        for extreme in values.aminmax():
            checked_number(name, extreme.item())


def number_or_rows(name: str, value: object, logits: Tensor) -> tuple[float, Tensor | None]:
    """A setting as one number for all rows, or else as a tensor with a value for each."""
    setting = SETTINGS[name]
    if isinstance(value, Tensor):
        return setting.off, value.reshape(1).expand(logits.shape[0]) if value.numel() == 1 else value
    if isinstance(value, (list, tuple, range)):
        if len(value) != logits.shape[0]:
            raise ValueError(f"{name} must have a value for each of {logits.shape[0]} rows, got {len(value)}")
        values = torch.tensor([checked_number(name, item) for item in value], dtype=setting.dtype)
        return setting.off, values.to(logits.device, non_blocking=True)
    return checked_number(name, value), None


def fresh_seeds(logits: Tensor) -> Tensor:
    """A seed for each row from PyTorch's generator, which a CUDA graph also advances."""
    return torch.randint(2**63 - 1, logits.shape[:1], device=logits.device)
