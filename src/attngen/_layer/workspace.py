"""Where a layer keeps what passes between its stages."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import require_tensor

_ALIGNMENT = 256


class Buffer(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class WorkspaceLayout(NamedTuple):
    size: int
    slices: dict[str, slice]  # of bytes, in order; "scratch" is the last


def lay_out(buffers: dict[str, Buffer], scratch_bytes: int = 0) -> WorkspaceLayout:
    slices, end = {}, 0
    for name, size in [
        *((name, buffer.bytes) for name, buffer in buffers.items()),
        ("scratch", scratch_bytes),
    ]:
        start = -(-end // _ALIGNMENT) * _ALIGNMENT
        end = start + size
        slices[name] = slice(start, end)
    return WorkspaceLayout(end, slices)


class Workspace:
    """Hands out the buffers: slices of the caller's memory if there is any, else new tensors."""

    def __init__(
        self, buffers: dict[str, Buffer], memory: Tensor | None, device: torch.device, zeroed: bool = False
    ) -> None:
        self._buffers, self._device, self._memory, self._zeroed = buffers, device, memory, zeroed
        self.scratch: Tensor | None = None
        if memory is None:
            return
        if require_tensor("workspace", memory).device != device or not memory.is_contiguous():
            raise ValueError(f"workspace must be contiguous and on {device}")
        self._memory = memory.view(-1).view(torch.uint8)
        self._layout = lay_out(buffers)
        if self._memory.shape[0] < self._layout.size:
            raise ValueError(
                f"workspace has {len(self._memory)} bytes, but needs {self._layout.size} and the kernels' "
                "scratch: see workspace_layout"
            )
        self.scratch = self._memory[self._layout.size :]

    def __getitem__(self, name: str) -> Tensor:
        shape, dtype = self._buffers[name]
        if self._memory is None:
            return (torch.zeros if self._zeroed else torch.empty)(shape, dtype=dtype, device=self._device)
        return self._memory[self._layout.slices[name]].view(dtype).view(shape)
