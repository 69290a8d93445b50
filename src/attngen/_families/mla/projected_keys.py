"""Makes the keys and values that attention takes out of those that MLA projects."""

from typing import NamedTuple

from torch import Tensor

from attngen._core.room import Room
from attngen._families.cache.append_kv import append_kv
from attngen._families.mla.reference.prefill import PrefillProblem


def keys_and_values(
    problem: PrefillProblem,
    projected_k: Tensor,
    projected_v: Tensor,
    k_pe: Tensor | None,
    slots: Tensor,
    room: Room,
) -> tuple[Tensor, Tensor]:
    """In q's dtype. What the projection left in the right place and format stays there."""
    q, k, v, copies = problem.q, projected_k, projected_v, []
    own_dim = q.shape[-1] - problem.rope_dim
    if k.dtype != q.dtype or k.shape[-1] != q.shape[-1]:
        k = room.new(q, len(k), *q.shape[-2:])
        copies.append(_Copy(projected_k[..., :own_dim], k[..., :own_dim], problem.k_scale))
    if k_pe is not None:
        copies.append(_Copy(k_pe[:, None].expand(-1, q.shape[-2], -1), k[..., own_dim:], problem.k_scale))
    if v.dtype != q.dtype:
        v = room.new(q, *v.shape)
        copies.append(_Copy(projected_v, v, problem.v_scale))
    if copies:
        _copy(copies, slots[: len(k)])
    return k, v


class _Copy(NamedTuple):
    source: Tensor
    target: Tensor
    scale: Tensor | None

    def halves(self) -> list["_Copy"]:
        middle = self.source.shape[-1] // 2
        sides = slice(middle), slice(middle, None)
        return [_Copy(self.source[..., side], self.target[..., side], self.scale) for side in sides]


def _copy(copies: list[_Copy], slots: Tensor) -> None:
    """Appends to caches of one token a page, two at a time. Unlike torch's strided copies, that runs at the
    speed of memory, and it scales and rounds to FP8 on the way."""
    if len(copies) % 2:
        copies = copies[:-1] + copies[-1].halves()
    for a, b in zip(copies[::2], copies[1::2], strict=True):
        caches = a.target[:, None], b.target[:, None]
        append_kv(a.source, b.source, *caches, slot_mapping=slots, k_scale=a.scale, v_scale=b.scale)
