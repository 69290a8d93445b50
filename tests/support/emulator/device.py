"""Importing this makes the emulator this process's GPU. CPU tensors then pass for CUDA ones."""

import ctypes
import importlib
import json
import os
from types import SimpleNamespace

import torch
from tests.support.emulator.build import build_driver, build_kernel
from tests.support.emulator.harmless_races import harmless_races

from attngen._core import library, planning

# In the order of card/settings.h.
DEFAULTS = {"sm": 90, "multiprocessors": 4, "seed": 0, "early": 0, "races": 1, "bounds": 1, "waits": 0}

os.environ["FAKE_DRIVER"] = str(build_driver())
driver = importlib.import_module("tests.support.fake_gpu").driver
ctypes.CDLL(os.environ["FAKE_DRIVER"], ctypes.RTLD_GLOBAL)  # kernels call into it

# Under `explain`, tensors that still have memory are meant to be on the CPU.
is_in_memory = torch.Tensor.is_cuda.__get__
torch.Tensor.is_cuda = property(lambda tensor: is_in_memory(tensor) and not planning.active_planner())

# What attngen asks of torch.cuda about a CUDA tensor. A launch is over when it returns.
torch.cuda.device.__init__ = lambda self, device: vars(self).update(idx=-1, prev_idx=-1)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.synchronize = lambda device=None: None
torch.cuda.current_stream = lambda device=None: SimpleNamespace(synchronize=torch.cuda.synchronize)
torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(
    multi_processor_count=settings["multiprocessors"]
)

DEVICE = torch.device("cpu")
settings = dict(DEFAULTS)


def configure(**changes):
    """Changes settings for later launches. `sm` counts only before the first."""
    if unknown := changes.keys() - DEFAULTS.keys():
        raise ValueError(f"The emulator has no setting {min(unknown)}, only {', '.join(DEFAULTS)}")
    settings.update({name: int(value) for name, value in changes.items()})
    driver.emulator_configure((ctypes.c_int * len(settings))(*settings.values()))


def load(source, sm, includes):
    driver.emulator_load(bytes(build_kernel(source, sm, includes)))


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def provide_entry_point(entry):
    try:
        folder = library.folder()
        kernels = json.loads((folder / "manifest.json").read_text())["kernels"]
        kernels = [kernel for kernel in kernels if entry.decode().startswith(kernel["name"])]
        kernel, sources = max(kernels, key=lambda kernel: len(kernel["name"])), folder / "work/sources"
        load(sources / f"generated/kernels/{kernel['name']}.cu", kernel["sm"], [sources, sources / "include"])
        for line in harmless_races(sources):
            driver.emulator_excuse_races(line.encode())
    except Exception as error:  # it cannot pass through the library, which raises it as the driver's
        driver.emulator_refuse(str(error).encode())


driver.emulator_set_provider(provide_entry_point)
configure(**dict(pair.split("=") for pair in os.environ.get("ATTNGEN_EMULATOR", "").split(",") if pair))
