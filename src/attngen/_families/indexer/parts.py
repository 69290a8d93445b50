"""Takes a call's rows some at a time, so that their logits never outgrow a budget."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from attngen._core.room import Room
from attngen._families.indexer.reference.checks import expect_size
from attngen._families.indexer.reference.logits import Queries

DEFAULT_BUDGET = 256 << 20
_ROW_ALIGNMENT = 64  # elements

_MaybeTensor = TypeVar("_MaybeTensor", Tensor, Tensor | None)


def scratch_for(
    like: Tensor, groups: int, group_rows: int, columns: int, dtype: torch.dtype, budget: int, room: Room
) -> Tensor:
    """Room for the logits of as many groups of rows as make the fewest parts, all of about one size."""
    if dtype not in (torch.float32, torch.bfloat16):
        raise ValueError(f"logits_dtype must be float32 or bfloat16, got {dtype}")
    expect_size("max_keys", columns)
    if not isinstance(budget, int | torch.SymInt) or budget < 0:
        raise ValueError(f"budget must be an integer of at least 0, got {budget!r}")
    pitch = _ceil_div(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    group_bytes = group_rows * pitch * dtype.itemsize
    if room.left is not None:
        budget = min(budget, max(len(room.left), group_bytes))
    if groups * group_bytes > budget:
        if group_bytes > budget:
            raise ValueError(f"budget must be at least {group_bytes} bytes for this call, got {budget}")
        groups = _ceil_div(groups, _ceil_div(groups, budget // group_bytes))
    return room.new(like, groups * group_rows, pitch, dtype=dtype)[:, :columns]


class Part(NamedTuple):
    """Neighbouring rows of a call. One with all makes no views, which cost more than its launches."""

    first: int
    size: int
    is_whole: bool

    def of(self, tensor: _MaybeTensor) -> _MaybeTensor:
        return tensor if self.is_whole or tensor is None else tensor[self.first : self.first + self.size]

    def of_queries(self, q: Queries) -> Queries:
        return self.of(q) if isinstance(q, Tensor) else (self.of(q[0]), self.of(q[1]))

    def leading(self, scratch: Tensor) -> Tensor:
        return scratch if self.is_whole else scratch[: self.size]


def parts_of(count: int, size: int) -> list[Part]:
    if size in (0, count):  # without a loop, a traced graph serves every count that fits
        return [Part(0, count, True)]
    return [Part(first, min(size, count - first), False) for first in range(0, count, size)]


def _ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b
