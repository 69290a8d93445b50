"""Plans the calls of a model at start-up, so that none fails in the middle of a request."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import attngen


def sm_of(device: torch.device) -> int | None:
    """None for the CPU, where the reference serves every call and there is nothing to plan."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def blank(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """A tensor without memory, to stand for an argument in a plan."""
    return torch.empty(shape, dtype=dtype, device="meta")


def require_kernels(
    purpose: str, device: torch.device, operation: Callable[..., object], /, *args: Any, **options: Any
) -> int:
    """Plans `operation(*args, **options)` for the device's card, and gives the bytes of workspace it needs.

    Args:
        purpose: What needs the call, as in "layer model.layers.0.self_attn".

    Raises:
        NoKernelError: With the command that builds the kernel.
        ValueError: No library can serve the call.
    """
    if (sm := sm_of(device)) is None:
        return 0
    try:
        return attngen.workspace_size(operation, *args, sm=sm, **options)
    except attngen.NoKernelError as error:
        raise attngen.NoKernelError(f"attngen has no kernel for {purpose}. {error}") from None
    except ValueError as error:
        raise ValueError(f"attngen cannot serve {purpose}: {error}") from None


def has_kernels(
    device: torch.device, operation: Callable[..., object], /, *args: Any, **options: Any
) -> bool:
    """Whether the library serves the call: the answer to an engine's `supports_*` question."""
    try:
        require_kernels("", device, operation, *args, **options)
    except (attngen.NoKernelError, ValueError):
        return False
    return True
