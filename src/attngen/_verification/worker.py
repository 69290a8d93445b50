"""A process of `gen-kernels verify`. It checks each kernel that its standard input names, one a line.

Its argument is the torch device. Every reply is a line of JSON: first the card's `name` and `sm`, or an
`error`; then for each kernel its `fault` (null if none), and whether the process is still `usable`. The line
`time NAME` is answered with that kernel's `microseconds` and those of the portable one, by back end.
"""

import ctypes
import json
import os
import signal
import sys
from typing import Any

import torch

from attngen import _library

from .comparison import Mismatch
from .coverage import verify_kernel
from .gated import microseconds
from .sampling import Kernel

_PR_SET_PDEATHSIG = 1


def serve(device: torch.device) -> None:
    # Kernels and libraries may print, so the replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def reply(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=replies, flush=True)

    try:
        _library.load()
        manifest = json.loads((_library.folder() / "manifest.json").read_bytes())
        reply(_open_card(device) if device.type == "cuda" else {"name": "CPU", "sm": manifest["sms"][0]})
    except RuntimeError as error:
        reply({"error": str(error)})
        return
    kernels = {kernel["name"]: kernel for kernel in manifest["kernels"]}
    for line in sys.stdin:
        *command, name = line.split()
        if command == ["time"]:
            reply({"microseconds": microseconds(kernels[name], device)})
        else:
            reply({"fault": _fault_of(kernels[name], device), "usable": _is_usable(device)})


def _open_card(device: torch.device) -> dict[str, Any]:
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"torch {torch.__version__} sees no GPU. "
            "Run this on the machine that has the card, with a CUDA build of torch."
        )
    if device.index >= (count := torch.cuda.device_count()):
        raise RuntimeError(f"There is no GPU {device.index}. Give --device a number below {count}.")
    torch.cuda.set_device(device)
    warm_up = torch.ones(8, 8, dtype=torch.float64, device=device)  # cuBLAS loads in no kernel's time
    (warm_up @ warm_up).sum().item()
    major, minor = torch.cuda.get_device_capability(device)
    return {"name": torch.cuda.get_device_name(device), "sm": 10 * major + minor}


def _fault_of(kernel: Kernel, device: torch.device) -> str | None:
    try:
        verify_kernel(kernel, device)
        _synchronize(device)
    except Mismatch as fault:
        return str(fault)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def _is_usable(device: torch.device) -> bool:
    """An illegal access fails every later CUDA call of its process."""
    try:
        _synchronize(device)
    except RuntimeError:
        return False
    return True


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # a hung kernel must not outlive verify
    torch.set_num_threads(1)  # the other cores have workers of their own
    serve(torch.device(sys.argv[1]))
