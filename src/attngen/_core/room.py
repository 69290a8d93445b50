"""Carves the temporaries of a call of several launches out of its caller's workspace."""

import math

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attngen._core.checks import expect
from attngen._core.overlap import require_apart, require_writable
from attngen._core.planning import active_planner

_ALIGNMENT = 256  # bytes


class Room:
    """Without a workspace torch allocates, and a plan counts what one would have to hold."""

    def __init__(self, workspace: Tensor | None, **arguments: object) -> None:
        """The workspace must overlap no tensor among `arguments`, or in a pair among them."""
        self.left, self._taken = workspace, 0
        if workspace is None:
            return
        expect("workspace", workspace, (torch.uint8,), ("bytes",))
        if not workspace.is_contiguous() or (not is_compiling() and workspace.storage_offset() % 16):
            raise ValueError("workspace must be contiguous, and start at a multiple of 16 bytes")
        require_apart_from_all("workspace", workspace, arguments)

    @property
    def is_counted(self) -> bool:
        return self.left is not None or (not is_compiling() and active_planner() is not None)

    def for_a_while(self) -> "Room":
        """What is taken from the result is free again for whatever is taken from this one next."""
        room = Room(None)  # torch 2.11 cannot trace copy.copy
        room.left, room._taken = self.left, self._taken
        return room

    def take(self, dtype: torch.dtype, *shape: int) -> Tensor | None:
        """None without a workspace, as suits an `out`."""
        if not self.is_counted:
            return None
        size = math.prod(shape) * dtype.itemsize
        padded = -(-size // _ALIGNMENT) * _ALIGNMENT
        self._taken += padded
        if not is_compiling() and (planner := active_planner()):
            planner.carved_bytes = max(planner.carved_bytes, self._taken)
        if self.left is None:
            return None
        if size > len(self.left):
            raise ValueError(f"workspace must hold at least {size - len(self.left)} more bytes for this call")
        taken, self.left = self.left[:size].view(dtype).view(shape), self.left[padded:]
        return taken

    def new(self, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        taken = self.take(dtype or like.dtype, *shape)
        return like.new_empty(shape, dtype=dtype) if taken is None else taken


def require_apart_from_all(name: str, written: Tensor | None, others: dict[str, object]) -> None:
    if is_compiling():
        return
    require_writable(name, written)
    for other, argument in others.items():
        for tensor in argument if isinstance(argument, tuple | list) else [argument]:
            if isinstance(tensor, Tensor):
                require_apart(name, written, **{other: tensor})
