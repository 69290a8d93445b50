"""Refuses a step of generation that would write over one of its own tensors."""

from collections.abc import Collection, Mapping

from torch import Tensor

from attngen._overlap import require_apart


def expect_writable(name: str, tensor: Tensor | None) -> None:
    if tensor is None or tensor.is_contiguous():
        return
    covered = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= covered:
            raise ValueError(f"{name} is written, so it must not overlap itself")
        covered += stride * (size - 1)


def expect_written_apart(arguments: Mapping[str, object], writes: Collection[str]) -> None:
    """A step has hundreds of pairs of tensors, so only those whose storages meet are compared."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    extents = {name: _extent(tensor) for name, tensor in tensors.items()}
    for name in filter(tensors.__contains__, writes):
        expect_writable(name, tensors[name])
        begin, end = extents[name]
        near = (
            other for other, (low, high) in extents.items() if other != name and low < end and begin < high
        )
        require_apart(name, tensors[name], **{other: tensors[other] for other in near})


def _extent(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
