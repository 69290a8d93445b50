import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p
from pathlib import Path

import jinja2
import pytest
import torch
import tvm_ffi
from tests.support.emulator import device as emulator
from tests.support.paths import ROOT

import attngen

FAULTS = {
    "none": None,
    "no_wait_for_copies": "does not wait for cp.async",
    "no_proxy_fence": "lacks a fence_async_proxy after cp.async",
    "no_barrier": "races with",
    "no_wait_for_product": "exits before its wait for a wgmma",
    "early_overwrite": "does not wait for wgmma",
    "lost_arrival": "threads 0 to 127 wait for the mbarrier.* lacks 1 of 129 arrivals",
    "lane_left_out": "threads 1 to 31 wait for movmatrix",
    "beyond_shared": "outside the launch's 9216 bytes",
    "beyond_tensor": "outside every tensor",
    "misaligned": "misaligned for an access that needs 8",
    "too_many_registers": "wait for registers to grow to 136",
    "no_wait_for_previous_kernel": "before wait_for_previous_kernel",
}


def test_a_hopper_prefill_kernel_agrees_with_the_reference():
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 200, 2, 64).bfloat16(), torch.randn(2, 1, 300, 1, 64).bfloat16()
    out = attngen.attention(q, k, v, causal=True, backend="hopper")
    assert b"launch prefill_sm90_hopper_tma" in emulator.driver.fake_take_log()
    torch.testing.assert_close(out, attngen.reference.attention(q, k, v, causal=True), atol=1e-2, rtol=1e-2)


class Params(ctypes.Structure):
    _fields_ = [("a", c_void_p), ("d", c_void_p), ("transposed", c_void_p), ("fault", c_int)]


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    scratch, templates = tmp_path_factory.mktemp("square"), ROOT / "templates"
    macros = jinja2.Template((templates / "device/ptx/wgmma.cuh.j2").read_text()).module
    (scratch / "wgmma_64.cuh").write_text(macros.wgmma("bf16", 64))
    emulator.load(Path(__file__).with_name("faults.cu"), 90, [templates, scratch])

    def run(a, fault):
        tensors = a, torch.zeros(64, 64), torch.zeros(8, 8, dtype=a.dtype)
        _in_bounds = [tvm_ffi.from_dlpack(tensor) for tensor in tensors]
        params = Params(*(tensor.data_ptr() for tensor in tensors), list(FAULTS).index(fault))
        if failure := emulator.driver.emulator_run_block(b"square", 128, 9216, byref(params)):
            raise RuntimeError(failure.decode())
        return tensors[1:]

    emulator.driver.emulator_run_block.restype = c_char_p
    emulator.configure(waits=True)
    yield run
    emulator.configure(waits=False)


def test_the_kernel_is_right_without_a_fault(square):
    a = torch.randint(-8, 8, (64, 64)).bfloat16()
    d, transposed = square(a, "none")
    assert torch.equal(d, a.float() @ a.float().T) and torch.equal(transposed, a[:8, :8].T)


@pytest.mark.parametrize("fault", list(FAULTS)[1:])
def test_a_fault_is_reported_with_its_line(square, fault):
    with pytest.raises(RuntimeError, match=f"(?s){FAULTS[fault]}") as raised:
        square(torch.ones(64, 64).bfloat16(), fault)
    assert "faults.cu:" in str(raised.value)
