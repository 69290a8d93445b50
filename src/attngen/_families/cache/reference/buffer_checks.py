"""What the buffer operations refuse."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from attngen._core.checks import expect_within, require_tensor
from attngen._core.overlap import require_apart

Value = complex | Tensor  # complex stands for any number


def element(name: str, value: complex, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, int | float | complex):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
    try:
        return torch.full((), value, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError):
        raise ValueError(f"{name} must fit {dtype}, got {value}") from None


def expect_dtype_of(model_name: str, model: Tensor, name: str, tensor: Tensor) -> None:
    """The library cannot tell apart the dtypes that it has no name for."""
    if require_tensor(model_name, model).dtype != require_tensor(name, tensor).dtype:
        raise ValueError(f"{name} must be {model.dtype} like {model_name}, got {tensor.dtype}")
    for label, each in () if is_compiling() else ((model_name, model), (name, tensor)):
        if each.is_conj() or each.is_neg():
            raise ValueError(f"{label} must hold its values as they read, got a conjugated or negated view")


def expect_int(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")


def expect_batch(name: str, tensor: Tensor) -> None:
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have a first axis, got shape []")


def fragment_list(fragments: Sequence[Tensor], out: Tensor) -> list[Tensor]:
    if not isinstance(fragments, Sequence):
        raise TypeError(f"fragments must be a sequence of tensors, not {type(fragments).__name__}")
    require_tensor("out", out)
    for fragment in fragments:
        expect_dtype_of("out", out, "each of fragments", fragment)
    return list(fragments)


def check_slots(slots: Tensor, buffer: Tensor, *, distinct: bool) -> None:
    expect_batch("buffer", buffer)
    if 0 in buffer.shape[1:]:  # nothing is read or written
        return
    used = slots[slots >= 0]
    expect_within("slots that are not negative", used, 0, len(buffer))
    if distinct and len(torch.unique(used)) < len(used):
        raise ValueError("slots must not repeat, got one more than once")


def check_ranges(
    source: Tensor, target: Tensor, source_offsets: Tensor, target_offsets: Tensor, sizes: Tensor
) -> None:
    expect_within("sizes", sizes, 0, 2**40)
    starts = {}
    for name, tensor, offsets in (("source", source, source_offsets), ("target", target, target_offsets)):
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {list(tensor.stride())}")
        used = offsets[sizes > 0].long()
        expect_within(f"{name}_offsets", used, 0, tensor.numel() + 1)
        expect_within(f"{name}_offsets + sizes", used + sizes[sizes > 0], 0, tensor.numel() + 1)
        starts[name] = tensor.data_ptr() + used * tensor.element_size()
    require_apart("target", target, source_offsets=source_offsets, target_offsets=target_offsets, sizes=sizes)

    lengths = sizes[sizes > 0].long() * source.element_size()
    begins, order = starts["target"].sort()
    ends = begins + lengths[order]
    if (begins[1:] < ends[:-1]).any():
        raise ValueError("target_offsets and sizes must give ranges that do not overlap")
    begun = torch.searchsorted(begins, starts["source"] + lengths)
    if (begun > torch.searchsorted(ends, starts["source"], right=True)).any():
        raise ValueError("source_offsets and sizes must give ranges that are not also written")
