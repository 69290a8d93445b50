"""Cuts the mixers' calls into parts, and runs them."""

import pytest
import torch

from attngen import linear, reference
from attngen._families.linear.cases.mixer_case import on_device

each_mixer = pytest.mark.parametrize("mixer", ["gdn", "kda", "mamba2"])

MODEL_DIMS = {"gdn": (128, 128), "kda": (128, 128), "mamba2": (128, 64)}
KEYS = ("q", "k", "b", "c")
TOKENS = (*KEYS, "v", "gate", "beta", "x", "dt")


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def values_of(given):
    return given["v" if "v" in given else "x"]


def tokens_at(given, *place):
    return {name: value[place] if name in TOKENS else value for name, value in given.items()}


def mix(given, module=linear, **options):
    return (module.delta_rule if "q" in given else module.mamba2)(**given | options)


def run(given, device, backend=None):
    """The result and the pool, on the CPU. `given` stays as it is."""
    placed = on_device(given, device)
    out = mix(placed, backend=backend)
    return out.cpu(), placed["state"].cpu() if "state" in placed else None


def in_float64(given):
    return {
        name: value.to(torch.float64, copy=True)
        if torch.is_tensor(value) and value.is_floating_point()
        else value
        for name, value in given.items()
    }


def run_exactly(given):
    wide = in_float64(given)
    return mix(wide, reference.linear), wide.get("state")


def roundings(found, exact, dtype=torch.bfloat16):
    """The relative error, in units of the largest error of one rounding."""
    return float((found.double() - exact).norm() / exact.norm()) / (torch.finfo(dtype).eps / 2)
