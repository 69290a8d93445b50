"""One range of GPU addresses that starts in the card's memory and goes on in the host's.

Kernels find a page by its number alone, so they reach both parts with no second pointer and no branch.
"""

import ctypes
import functools
import weakref
from contextlib import ExitStack
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from torch import Tensor

# Of cuda.h.
_PINNED, _DEVICE, _HOST_NUMA, _READ_WRITE, _NEAREST_NUMA_NODE, _OUT_OF_MEMORY = 1, 1, 3, 3, 134, 2
_NO_FLAGS = c_uint64(0)


class _Properties(ctypes.Structure):
    """CUmemAllocationProp."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("location_id", c_int),
        ("windows_only", c_void_p),
        ("flags", c_uint64),
    )


class _Range:
    """Torch keeps this alive for as long as a tensor uses its memory."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 3,
        }


def allocate(device_bytes: int, host_bytes: int, device: torch.device) -> Tensor:
    """A uint8 tensor on `device`, whose last `host_bytes` are pinned memory of the host."""
    with torch.cuda.device(device), ExitStack() as undo:
        torch.cuda.synchronize()  # makes the device's context current
        index, node = torch.cuda.current_device(), c_int()
        _call("cuDeviceGetAttribute", byref(node), _NEAREST_NUMA_NODE, index)
        places = (
            _Properties(_PINNED, 0, _DEVICE, index),
            _Properties(_PINNED, 0, _HOST_NUMA, max(node.value, 0)),
        )
        granule = max(map(_granularity, places))
        sizes = [-(-size // granule) * granule for size in (device_bytes, host_bytes)]
        base, total = c_uint64(), c_size_t(sum(sizes))
        _call("cuMemAddressReserve", byref(base), total, c_size_t(granule), c_uint64(0), _NO_FLAGS)
        undo.callback(_call, "cuMemAddressFree", base, total)
        border = base.value + sizes[0]
        for address, size, place in zip((base.value, border), sizes, places, strict=True):
            _map(c_uint64(address), c_size_t(size), place, undo)
        _call("cuMemSetAccess", base, total, (c_int * 3)(_DEVICE, index, _READ_WRITE), c_size_t(1))
        memory = _Range(border - device_bytes, device_bytes + host_bytes)
        weakref.finalize(memory, _free, index, undo.pop_all()).atexit = False
        return torch.as_tensor(memory, device=torch.device("cuda", index))


def _granularity(place: _Properties) -> int:
    granule = c_size_t()
    _call("cuMemGetAllocationGranularity", byref(granule), byref(place), 0)
    return granule.value


def _map(address: c_uint64, size: c_size_t, place: _Properties, undo: ExitStack) -> None:
    handle = c_uint64()
    _call("cuMemCreate", byref(handle), size, byref(place), _NO_FLAGS)
    undo.callback(_call, "cuMemRelease", handle)
    _call("cuMemMap", address, size, c_size_t(0), handle, _NO_FLAGS)
    undo.callback(_call, "cuMemUnmap", address, size)


def _free(device: int, undo: ExitStack) -> None:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # unmapping does not wait for kernels
        undo.close()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        reason = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(reason))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"{function} failed for a pool with secondary_pages: {(reason.value or b'').decode()}")
