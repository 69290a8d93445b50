"""Checks the values of the declared settings, and brings them into the form that the operations take."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT
from attngen_families.generation.decoder import DecoderStep
from attngen_families.generation.sample import Sample
from attngen_families.generation.settings import Setting, SettingTensor
from attngen_families.operation import Operation

Reals = float | Sequence[float] | Tensor
Integers = int | Sequence[int] | Tensor

LOGITS = (torch.float32, torch.float16, torch.bfloat16)
_LEAST_POSITIVE = 2.0**-149
# The abstract types, which admit NumPy's numbers, are slow to test for.
_REALS: tuple[type, ...] = (float, int, numbers.Real)
_INTEGERS: tuple[type, ...] = (int, numbers.Integral)


def _settings_of(operation: type[Operation]) -> dict[str, Setting]:
    parameters = operation.parameters().values()
    return {p.label: p.kind.setting for p in parameters if isinstance(p.kind, SettingTensor)}


SLOT_SETTINGS = _settings_of(DecoderStep)
_SETTINGS = SLOT_SETTINGS | _settings_of(Sample)


def dtype_of(setting: Setting) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, setting.dtype)
    return dtype


def checked_number(name: str, value: Any) -> float:
    """A setting from the host, as its dtype holds it. None turns it off."""
    dtype, off, low, high, needs = _SETTINGS[name]
    if value is None:
        return off
    number: float = value
    kind = float if dtype == "float32" else int
    if type(value) is not kind:
        if type(value) is bool or not issubclass(type(value), _REALS if kind is float else _INTEGERS):
            needed = "a float" if kind is float else "an int"
            raise TypeError(f"{name} must be {needed}, got {type(value).__name__}")
        number = kind(value)
    if not low <= number <= high:
        raise ValueError(f"{name} must be {needs}, got {value}")
    if kind is float:
        return _LEAST_POSITIVE if 0 < number < _LEAST_POSITIVE else number  # 0 has a meaning of its own
    if dtype == "int32":
        return LARGEST_INT if number > LARGEST_INT else number
    return number - 2**64 if number >= 2**63 else number


def check_values(name: str, values: Tensor) -> None:
    """A value check, which waits for the device."""
    if values.numel():
        for extreme in values.aminmax():
            checked_number(name, extreme.item())


def row_values(name: str, values: Sequence[Any], logits: Tensor) -> Tensor:
    if len(values) != logits.shape[0]:
        raise ValueError(f"{name} must have a value for each of {logits.shape[0]} rows, got {len(values)}")
    checked = [checked_number(name, value) for value in values]
    return torch.tensor(checked, dtype=dtype_of(_SETTINGS[name])).to(logits.device, non_blocking=True)


def per_row(call: Sample, name: str) -> Tensor:
    values: Tensor | None = getattr(call, f"row_{name}")
    if values is None:
        return call.logits.new_full((call.size.rows,), getattr(call, name), dtype=dtype_of(_SETTINGS[name]))
    check_values(name, values)
    return values
