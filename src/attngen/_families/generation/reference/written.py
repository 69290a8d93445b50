"""Refuses a step of generation that would write over one of its own tensors."""

from collections.abc import Collection, Mapping

from torch import Tensor

from attngen._core.overlap import require_apart, require_writable


def expect_written_apart(arguments: Mapping[str, object], writes: Collection[str]) -> None:
    """A step has hundreds of pairs of tensors, so only those whose storages meet are compared."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    extents = {name: _extent(tensor) for name, tensor in tensors.items()}
    for name in filter(tensors.__contains__, writes):
        require_writable(name, tensors[name])
        begin, end = extents[name]
        near = (
            other for other, (low, high) in extents.items() if other != name and low < end and begin < high
        )
        require_apart(name, tensors[name], **{other: tensors[other] for other in near})


def _extent(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()
