"""The C interface, called as a program with an older or a newer header would call it."""

import ctypes
from ctypes import c_char, c_char_p, c_int32, c_int64, c_size_t, c_void_p

import pytest

OK, BAD_ARGUMENT = 0, 1
BF16 = 2


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = struct(data=c_void_p, dtype=c_int32, ndim=c_int32, shape=c_int64 * 6, strides=c_int64 * 6)
Call = struct(
    size=c_size_t,
    stream=c_void_p,
    device=c_int32,
    backend=c_int32,
    workspace=c_void_p,
    workspace_bytes=c_size_t,
    sm=c_int32,
)
Plan = struct(size=c_size_t, workspace_bytes=c_size_t, kernel_count=c_int32, kernels=c_char_p * 8)
# `rest` covers the options of today's header, and more.
Params = struct(size=c_size_t, q=Tensor, k=Tensor, v=Tensor, out=Tensor, rest=c_char * 8192)


@pytest.fixture
def library(library_dir, manifest):
    library = ctypes.CDLL(library_dir / manifest["library"]["path"])
    library.attngen_last_error.restype = c_char_p
    return library


@pytest.fixture
def params():
    view = Tensor(None, BF16, 4, (1, 512, 8, 128), (512 * 1024, 1024, 128, 1))
    return Params(ctypes.sizeof(Params), view, view, view, view)


@pytest.fixture
def call(sm):
    return Call(size=ctypes.sizeof(Call), sm=sm)


def plan_of(library, params, call, plan=None):
    plan = plan or Plan(ctypes.sizeof(Plan))
    assert library.attngen_attention_plan(*map(ctypes.byref, (params, call, plan))) == OK
    return plan


def refusal(library, params, call, runs=False):
    pointers = [value and ctypes.byref(value) for value in (params, call, Plan(ctypes.sizeof(Plan)))]
    status = library.attngen_attention(*pointers[:2]) if runs else library.attngen_attention_plan(*pointers)
    assert status == BAD_ARGUMENT
    return library.attngen_last_error().decode()


def test_fields_past_a_shorter_struct_are_off(library, params, call):
    with_zeros = plan_of(library, params, call).kernels[0]
    params.size, params.rest = Params.rest.offset, b"\xff" * 8192
    assert plan_of(library, params, call).kernels[0] == with_zeros


def test_a_longer_struct_may_not_set_unknown_fields(library, params, call):
    ctypes.memset(ctypes.addressof(params) + params.size - 1, 1, 1)
    assert "params sets a field past the" in refusal(library, params, call)


def test_a_shorter_plan_is_not_overrun(library, params, call):
    plan = plan_of(library, params, call, Plan(Plan.kernels.offset, kernels=(b"mine",)))
    assert (plan.size, plan.kernel_count, plan.kernels[0]) == (Plan.kernels.offset, 1, b"mine")


def test_an_unset_size_and_null_structs_are_refused(library, params, call):
    assert refusal(library, None, call) == "params must point to a struct, got null"
    assert refusal(library, params, None) == "call must point to a struct, got null"
    params.size = 0
    assert refusal(library, params, call) == "params->size must be the struct's sizeof, got 0"


def test_views_that_torch_cannot_make_are_refused(library, params, call):
    params.v.strides[1] = -1024
    assert refusal(library, params, call) == "v must have no negative stride, got -1024 on axis 1"
    params.k.shape[0] = -1
    assert refusal(library, params, call).startswith("k must have sizes from 0 to 2^31 - 1, got -1")
    params.q.dtype = 0
    assert refusal(library, params, call) == "q must be a tensor, got none"


def test_an_unknown_backend_is_refused(library, params, call):
    call.backend = 9
    assert refusal(library, params, call) == "backend must be an attngen_backend, got 9"


def test_a_run_needs_memory_and_a_real_card(library, params, call):
    assert refusal(library, params, call, runs=True) == "q must point to device memory, got null"
    params.q.data = params.k.data = params.v.data = 4096
    params.out.data = 1 << 30
    assert refusal(library, params, call, runs=True).startswith("sm is for plans")
