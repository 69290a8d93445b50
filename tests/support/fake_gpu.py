"""Importing this loads the fake driver, and makes CPU tensors pass for CUDA ones until the process ends."""

import ctypes
import os
from ctypes import c_char_p, c_void_p, py_object, pythonapi

import pytest
import torch

CAPSULE_NAME = b"dlpack_exchange_api"
ON_CPU = -1

driver = ctypes.CDLL(os.environ["FAKE_DRIVER"])
driver.fake_take_log.restype = c_char_p
driver.fake_wrap_exchange.restype = pythonapi.PyCapsule_GetPointer.restype = c_void_p
pythonapi.PyCapsule_New.restype = py_object

exchange = pythonapi.PyCapsule_GetPointer(py_object(torch.Tensor.__dlpack_c_exchange_api__), CAPSULE_NAME)
wrapped = driver.fake_wrap_exchange(c_void_p(exchange))
torch.Tensor.__dlpack_c_exchange_api__ = pythonapi.PyCapsule_New(c_void_p(wrapped), CAPSULE_NAME, None)
torch.Tensor.is_cuda, torch.Tensor.is_cpu = torch.Tensor.is_cpu, False
torch.Tensor.get_device = lambda tensor: 0


@pytest.fixture(autouse=True)
def clean_driver():
    driver.fake_forget_places()
    driver.fake_use_default_stream(False)
    driver.fake_take_log()


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def place(device, *tensors):
    for tensor in tensors:
        driver.fake_place(c_void_p(tensor.data_ptr()), device)


def events(kind, log=None):
    lines = (log or driver.fake_take_log()).decode().splitlines()
    return [line.split()[1:] for line in lines if line.startswith(kind)]
