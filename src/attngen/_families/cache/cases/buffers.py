"""Checks a buffers kernel, byte for byte, on every element size, alignment and kind of view."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen import buffers
from attngen._core.verifying.twins import Arena, expect_kernel, expect_same_bytes, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen.reference import buffers as reference

_CASES = 24  # of each operation

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.uint8, torch.float8_e5m2, torch.bfloat16, torch.float32, torch.int64, torch.complex128),
    "count": (0, 1, 5, 5, 33, 300),
    "row": ((1,), (3,), (16,), (37,), (2, 3, 8), (700,), (0,), (64,)),
    "source_view": ("dense", "shifted", "padded", "spaced"),
    "target_view": ("dense", "shifted", "padded", "spaced"),
    "index_dtype": (torch.int32, torch.int64),
    "variant": (0, 1, 2),
}


@dataclass(frozen=True)
class BufferCase:
    operation: str
    dtype: torch.dtype = torch.float32
    count: int = 5
    row: tuple[int, ...] = (37,)
    source_view: str = "dense"
    target_view: str = "dense"
    index_dtype: torch.dtype = torch.int32
    variant: int = 0  # picks among an operation's own forms

    def check(self, device: torch.device | str) -> None:
        twins = getattr(buffers, self.operation), getattr(reference, self.operation)
        expect_same_bytes(self, self.arguments, *twins, device)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        arguments: dict[str, Any] = getattr(self, f"_{self.operation}")(arena)
        return arguments

    def _fill(self, arena: Arena) -> dict[str, Any]:
        value = self._source(arena, ()) if self.variant else 113
        return {"buffer": self._target(arena, (self.count, *self.row)), "value": value}

    def _fill_batch(self, arena: Arena) -> dict[str, Any]:
        return {
            "buffer": self._target(arena, (self.count + 2, *self.row)),
            "slots": self._slots(arena),
            "values": self._source(arena, (self.count,)) if self.variant else 113,
        }

    def _gather_batch(self, arena: Arena) -> dict[str, Any]:
        return {
            "buffer": self._source(arena, (self.count + 2, *self.row)),
            "slots": self._slots(arena) // (1 + self.variant),
            "out": self._target(arena, (self.count, *self.row)),
        }

    def _copy_batch(self, arena: Arena) -> dict[str, Any]:
        longest = torch.Size(self.row).numel()
        sizes = torch.randint(longest + 1, (self.count,), generator=arena.generator)
        sizes[:1] = 30 * longest * self.variant
        spans = sizes + torch.randint(3, (self.count,), generator=arena.generator)
        total, ends = int(spans.sum()), spans.cumsum(0)
        return {
            "source": _view(arena, "source", (total,), self.dtype, "shifted"),
            "target": _view(arena, "target", (total,), self.dtype, "dense"),
            "source_offsets": arena.indices(total - ends, self.index_dtype),
            "target_offsets": arena.indices(ends - sizes, torch.int64),
            "sizes": arena.indices(sizes, self.index_dtype),
        }

    def _tile_beams(self, arena: Arena) -> dict[str, Any]:
        beams = 1 + self.variant
        is_longer = {self.source_view, self.target_view} <= {"dense", "shifted"}
        row = (torch.Size(self.row).numel() + 3,) if is_longer else self.row
        return {
            "rows": self._source(arena, (self.count, *self.row)),
            "beams": beams,
            "out": self._target(arena, (self.count * beams, *row)),
        }

    _scatter_beams = _tile_beams

    def _merge_logits(self, arena: Arena) -> dict[str, Any]:
        batch, beams, vocab = 1 + self.variant, 2, self.row[-1]
        views = [self.source_view if step != 2 else "padded" for step in range(self.count)]
        return {
            "fragments": [
                _view(arena, f"fragment {step}", (batch, beams, vocab), self.dtype, view)
                for step, view in enumerate(views)
            ],
            "out": self._target(arena, (3, beams, self.count + 2, vocab)),
            "first_slot": 2 - self.variant,
            "first_step": self.variant,
        }

    def _source(self, arena: Arena, shape: Sequence[int]) -> Tensor:
        return _view(arena, "source", shape, self.dtype, self.source_view if shape else "shifted")

    def _target(self, arena: Arena, shape: Sequence[int]) -> Tensor:
        return _view(arena, "target", shape, self.dtype, self.target_view)

    def _slots(self, arena: Arena) -> Tensor:
        """Distinct, in every second element, and at times one that is skipped."""
        slots = torch.randperm(self.count + 3, generator=arena.generator)[: self.count] - 1
        return arena.indices(slots.repeat_interleave(2), self.index_dtype)[::2]


def _view(arena: Arena, name: str, shape: Sequence[int], dtype: torch.dtype, kind: str) -> Tensor:
    if kind == "shifted":
        return arena.noise(name, (torch.Size(shape).numel() + 1,), dtype)[1:].view(tuple(shape))
    if kind == "padded":
        return arena.noise(name, (*shape[:-1], shape[-1] + 3), dtype)[..., 3:]
    if kind == "spaced":
        return arena.noise(name, (*shape, 2), dtype)[..., 0]
    return arena.noise(name, shape, dtype)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    for seed, name in enumerate(buffers.__all__):
        expect_kernel(kernel, getattr(buffers, name), BufferCase(name).arguments(Arena("cpu")))
        for mixture in mixtures(CHOICES, _CASES, seed):
            BufferCase(name, **mixture).check(device)
