"""The CPU path's refusal of a call that would write over one of its own tensors."""

import numpy as np
from torch import Tensor
from torch.compiler import is_compiling

_MOST_TRIES = 1 << 16


def overlap(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether a byte belongs to both. Views that interleave, as slices of one projection do, share none."""
    if a is None or b is None or is_compiling() or a.is_meta or b.is_meta:
        return False
    one, other = a.untyped_storage(), b.untyped_storage()
    if max(one.data_ptr(), other.data_ptr()) >= min(x.data_ptr() + x.nbytes() for x in (one, other)):
        return False  # found far sooner, and a call may have hundreds of pairs
    try:
        return bool(np.shares_memory(_bytes(a), _bytes(b), _MOST_TRIES))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_same_view(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.shape != b.shape or a.element_size() != b.element_size():
        return False
    strides = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.data_ptr() == b.data_ptr() and all(size == 1 or one == other for size, one, other in strides)


def require_writable(name: str, tensor: Tensor | None) -> None:
    """Each axis must step past all that the finer ones cover."""
    if tensor is None or tensor.is_contiguous():
        return
    covered = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= covered:
            raise ValueError(
                f"{name} is written, so it must not overlap itself, got shape {list(tensor.shape)} with "
                f"strides {list(tensor.stride())}"
            )
        covered += stride * (size - 1)


def require_apart(name: str, written: Tensor | None, **others: Tensor | None) -> None:
    for other_name, other in others.items():
        if overlap(written, other):
            raise ValueError(f"{name} is written, so it must not overlap {other_name}")


class _Addresses:
    """Tells numpy where a tensor's elements lie. Nothing is read through it."""

    def __init__(self, tensor: Tensor) -> None:
        size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), True),
            "typestr": f"|V{size}",
            "shape": tuple(tensor.shape),
            "strides": tuple(size * stride for stride in tensor.stride()),
        }


def _bytes(tensor: Tensor) -> np.ndarray:
    return np.asarray(_Addresses(tensor))
