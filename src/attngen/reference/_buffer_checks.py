"""What the buffer operations refuse."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._checks import ANY_INDEX, expect, expect_tensors, expect_within

Value = complex | Tensor  # complex stands for any number


def element(name: str, value: complex, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, int | float | complex):
        raise TypeError(f"{name} must be a number or a tensor, not {type(value).__name__}")
    try:
        return torch.full((), value, dtype=dtype, device="cpu")
    except (RuntimeError, OverflowError):
        raise ValueError(f"{name} must fit {dtype}, got {value}") from None


def expect_dtype_of(model_name: str, model: Tensor, **others: Tensor) -> None:
    expect_tensors(**{model_name: model}, **others)
    for name, tensor in others.items():
        if tensor.dtype != model.dtype:
            raise ValueError(f"{name} must be {model.dtype} like {model_name}, got {tensor.dtype}")
    for name, tensor in {model_name: model, **others}.items():
        if not torch.compiler.is_compiling() and (tensor.is_conj() or tensor.is_neg()):
            raise ValueError(f"{name} must hold its values as they read, got a conjugated or negated view")


def expect_batch(name: str, tensor: Tensor) -> None:
    if tensor.ndim == 0:
        raise ValueError(f"{name} must have a first axis, got shape []")


def expect_writable(name: str, tensor: Tensor) -> None:
    covered = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= covered and tensor.numel():
            raise ValueError(f"{name} is written, so it must not overlap itself")
        covered += stride * (size - 1)


def fragment_list(fragments: Sequence[Tensor], out: Tensor) -> list[Tensor]:
    if not isinstance(fragments, Sequence):
        raise TypeError(f"fragments must be a sequence of tensors, not {type(fragments).__name__}")
    expect_tensors(out=out)
    for fragment in fragments:
        expect_dtype_of("out", out, **{"each of fragments": fragment})
    return list(fragments)


def check_slots(slots: Tensor | None, buffer: Tensor, *, distinct: bool) -> None:
    if slots is None:
        return
    expect_batch("buffer", buffer)
    expect("slots", slots, ANY_INDEX, ("count",))
    used = slots[slots >= 0]
    expect_within("slots that are not negative", used, 0, len(buffer))
    if distinct and len(torch.unique(used)) < len(used):
        raise ValueError("slots must be distinct, got one more than once")


def check_ranges(
    source: Tensor, target: Tensor, source_offsets: Tensor, target_offsets: Tensor, sizes: Tensor
) -> None:
    expect("sizes", sizes, ANY_INDEX, ("count",))
    expect_within("sizes", sizes, 0, 2**40)
    starts = {}
    for name, tensor, offsets in (("source", source, source_offsets), ("target", target, target_offsets)):
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {list(tensor.stride())}")
        expect(f"{name}_offsets", offsets, ANY_INDEX, sizes.shape)
        expect_within(f"{name}_offsets", offsets, 0, tensor.numel() + 1)
        expect_within(f"{name}_offsets + sizes", offsets.long() + sizes, 0, tensor.numel() + 1)
        starts[name] = tensor.data_ptr() + offsets[sizes > 0].long() * tensor.element_size()

    lengths = sizes[sizes > 0].long() * source.element_size()
    begins, order = starts["target"].sort()
    ends = begins + lengths[order]
    if (begins[1:] < ends[:-1]).any():
        raise ValueError("target_offsets and sizes must give ranges that do not overlap")
    begun = torch.searchsorted(begins, starts["source"] + lengths)
    if (begun > torch.searchsorted(ends, starts["source"], right=True)).any():
        raise ValueError("source_offsets and sizes must give ranges that are not also written")
