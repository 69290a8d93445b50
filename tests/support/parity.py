"""Spoils a valid call at random, and expects the same verdict from the CPU path and the library."""

import math

import torch
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import attngen

LIMIT = "(a limit of the kernels)"

# The CPU path also computes in float32 and float64, so no tensor is changed into those.
DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
]
PYTHON_VALUES = [
    None,
    True,
    False,
    0,
    1,
    -1,
    3,
    100,
    2**31,
    0.0,
    0.5,
    -0.5,
    1e39,
    1e-50,
    math.nan,
    math.inf,
    "no",
]


def resized(tensor, axis, size):
    if tensor.shape[axis] == 0:
        return tensor
    return tensor.movedim(axis, 0)[torch.arange(size) % tensor.shape[axis]].movedim(0, axis).contiguous()


@st.composite
def spoiled(draw, value):
    if not isinstance(value, torch.Tensor):
        return draw(st.sampled_from(PYTHON_VALUES))
    change = draw(st.sampled_from(["dtype", "size", "size", "more axes", "fewer axes", "no tensor"]))
    if change == "dtype":
        return value.float().to(draw(st.sampled_from(DTYPES)))
    if change == "no tensor":
        return draw(st.sampled_from([None, 1, [0]]))
    if change == "more axes" or value.ndim == 0:
        return value[None]
    if change == "fewer axes":
        return value[0] if len(value) else value
    axis = draw(st.integers(0, value.ndim - 1))
    size = value.shape[axis]
    return resized(value, axis, draw(st.sampled_from([0, 1, max(size - 1, 0), size + 1, 2 * size])))


@st.composite
def spoiled_calls(draw, calls):
    """One of `calls`, each a function and its arguments by keyword, with one or two arguments changed."""
    operation, arguments = draw(st.sampled_from(calls))
    arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    for name in draw(st.lists(st.sampled_from(sorted(arguments)), min_size=1, max_size=2, unique=True)):
        arguments[name] = draw(spoiled(arguments[name]))
    return operation, arguments


def refusal(call):
    try:
        call()
    except (ValueError, TypeError) as error:
        return error
    except attngen.NoKernelError:  # a matter of the spec: the arguments have passed
        pass
    return None


def assert_same_verdict(operation, arguments, value_errors=()):
    """`value_errors` has parts of the CPU path's messages about values in tensors, which no plan reads."""
    by_library = refusal(lambda: attngen.explain(operation, sm=90, **arguments))
    on_cpu = refusal(lambda: operation(**arguments))
    if by_library and not on_cpu:
        assert LIMIT in str(by_library), f"only the library refuses: {by_library}"
    if on_cpu and not by_library:
        assert any(part in str(on_cpu) for part in value_errors), f"only the CPU path refuses: {on_cpu}"
