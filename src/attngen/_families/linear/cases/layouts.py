"""Tensors in the layouts that callers bring, and the comparison of two runs on them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.verifying.twins import Arena, expect_close
from attngen._core.verifying.verdicts import Mismatch

LAYOUTS = ("dense", "projection", "misaligned", "transposed")
_SPARE_CHANNELS = {"dense": 0, "projection": 8, "misaligned": 1}  # on either side of a row
_FLOAT32_ERROR = 4e-6  # of the sums and the activation, for values of about 1


def laid_out(arena: Arena, name: str, shape: Sequence[int], dtype: torch.dtype, layout: str) -> Tensor:
    """Normal values amid random bytes."""
    *rows, channels = shape
    if layout == "transposed" and rows:
        view = arena.noise(name, (*rows[:-1], channels, rows[-1]), dtype).mT
    else:
        spare = _SPARE_CHANNELS.get(layout, 0)
        view = arena.noise(name, (*rows, channels + 2 * spare), dtype)[..., spare : spare + channels]
    return view.copy_(torch.randn(shape, generator=arena.generator).to(dtype))


def expect_same_outcome(
    case: object,
    arguments: Callable[[Arena], dict[str, Any]],
    operation: Callable[..., Tensor],
    reference: Callable[..., Tensor],
    device: torch.device | str,
) -> None:
    """The result may be one rounding off. All other memory, states too, must have the reference's bits."""
    found, expected = Arena(device), Arena("cpu")
    result, exact = operation(**arguments(found)), reference(**arguments(expected))
    relative = torch.finfo(exact.dtype).eps + _FLOAT32_ERROR
    expect_close(case, "out", result, exact, rtol=relative, atol=_FLOAT32_ERROR, equal_nan=True)
    result.copy_(exact)
    for name, memory in found.memory.items():
        if wrong := int((memory.cpu() != expected.memory[name]).sum()):
            raise Mismatch(f"{case}\n  {wrong} bytes in or around {name} differ")
