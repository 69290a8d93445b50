"""Tensors surrounded by memory that a kernel must neither read nor write."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

MARKER = 0xFF  # in every byte, NaN in every floating-point format
_FP8_NAN = 0x7F
_ALIGNMENT = 16
_GUARD_BYTES = 4096


def filled(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, filler: float, spare: int
) -> Tensor:
    """Holds `filler`, as do index -1 of its first axis and `spare` channels after its last."""
    padded = (shape[0] + 2, *shape[1:-1], shape[-1] + spare)
    if dtype.itemsize == 1:
        memory = torch.full(padded, _FP8_NAN if filler else 0, dtype=torch.uint8, device=device).view(dtype)
    else:
        memory = torch.full(padded, filler, dtype=dtype, device=device)
    return memory[1:-1, ..., : shape[-1]]


class Guarded:
    """A tensor to be written, full of MARKER, with guard bytes before it, after it and between its rows."""

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device, gaps: bool = False
    ) -> None:
        self._row_bytes = shape[-1] * dtype.itemsize
        pitch = (self._row_bytes // _ALIGNMENT + 1) * _ALIGNMENT if gaps else self._row_bytes
        self._shape = torch.Size((*shape[:-1], pitch))
        size = self._shape.numel() + 2 * _GUARD_BYTES
        self._memory = torch.full((size,), MARKER, dtype=torch.uint8, device=device)
        self.tensor = self._inside(self._memory).view(dtype)

    def mark(self) -> None:
        self._memory.fill_(MARKER)

    def guards_hold(self) -> bool:
        return guards_hold([self])

    def _is_intact(self) -> Tensor:
        memory = self._memory.clone()
        self._inside(memory).fill_(MARKER)
        return (memory == MARKER).all()

    def _inside(self, memory: Tensor) -> Tensor:
        return memory[_GUARD_BYTES:-_GUARD_BYTES].view(self._shape)[..., : self._row_bytes]


def guards_hold(tensors: Iterable[Guarded]) -> bool:
    """With one wait for them all, which is long on a card that other processes use."""
    verdicts = [guarded._is_intact() for guarded in tensors]
    return not verdicts or bool(torch.stack(verdicts).all())


def guard_faults(tensors: Mapping[str, Guarded]) -> list[str]:
    if guards_hold(tensors.values()):
        return []
    return [f"bytes around {name} were written" for name, x in tensors.items() if not x.guards_hold()]
