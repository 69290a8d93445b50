"""Device memory that the back end holds, so that a step allocates none."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from attngen.integrations._serving.planning import require_kernels

_LEAST_ELEMENTS = 1 << 16
_MEBIBYTE = 1 << 20


class Buffers:
    """Tensors by name, each valid until its name is next asked for. A buffer grows to its largest use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._held: dict[Hashable, Tensor] = {}
        self._outgrown: list[Tensor] = []  # a graph may still use them

    def take(self, name: Hashable, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        size, held = math.prod(shape), self._held.get((name, dtype))
        if held is None or len(held) < size:
            least = _LEAST_ELEMENTS if held is None else 2 * len(held)
            self._outgrown += [] if held is None else [held]
            with torch.inference_mode(False):  # or it could be written only in that mode
                held = torch.empty(max(size, least), dtype=dtype, device=self._device)
            self._held[name, dtype] = held
        return held[:size].view(shape)

    def copy(self, name: Hashable, source: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
        return self.take(name, *source.shape, dtype=dtype).copy_(source, non_blocking=True)

    def converted(self, name: Hashable, source: Tensor, dtype: torch.dtype) -> Tensor:
        return source if source.dtype == dtype else self.copy(name, source, dtype)

    def numbers(self, name: Hashable, count: int, step: int = 1) -> Tensor:
        return torch.arange(0, count * step, step, out=self.take(name, count))

    def offsets(self, name: Hashable, lengths: Tensor) -> Tensor:
        """Where each length starts when they are laid end to end, and then their sum."""
        # On a GPU, torch's sum along a single row would allocate. The second row is junk.
        padded, sums = (self.take((name, role), 2, len(lengths) + 1) for role in ("lengths", "sums"))
        padded.zero_()[0, 1:] = lengths
        return torch.cumsum(padded, 1, dtype=torch.int32, out=sums)[0]


class Workspace:
    """The kernels' scratch memory, as large as any plan has asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._planned = 0
        self._held: list[Tensor] = []  # a graph may still use the earlier ones

    def plan(self, purpose: str, operation: Callable[..., object], /, *args: Any, **options: Any) -> None:
        size = require_kernels(purpose, self._device, operation, *args, **options)
        # Plans that stage keys all come near one limit. A few more bytes must not take a second workspace.
        self._planned = max(self._planned, -(-size // _MEBIBYTE) * _MEBIBYTE)

    def allocate(self) -> bool:
        """Makes room for the plans so far, and tells whether that took more memory."""
        held = len(self._held[-1]) if self._held else 0
        if self._planned <= held:
            return False
        size = max(self._planned, held + held // 2)
        self._held.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        return True

    def run(self, operation: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        try:
            return operation(*args, **options, workspace=self._held[-1] if self._held else None)
        except ValueError:
            # Start-up plans only some sizes of batch. A call that needs more has launched nothing.
            self.plan("a step", operation, *args, **options)
            if not self.allocate():
                raise
        return operation(*args, **options, workspace=self._held[-1])


_shared_workspace = functools.cache(Workspace)


def workspace_for(runner: Any) -> Workspace:
    """A model and its draft take turns, and share one. SGLang says if a back end runs beside others."""
    return (Workspace if runner.init_new_workspace else _shared_workspace)(torch.device(runner.device))
