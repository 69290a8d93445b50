"""What the worker processes of `gen-kernels verify` and `gen-kernels tune` share."""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import torch

from attngen._core.verifying.verdicts import Mismatch

Reply = dict[str, Any]

_PR_SET_PDEATHSIG = 1


def become_worker() -> Callable[[Reply], None]:
    """Returns the function that replies."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # a hung kernel dies with the command
    torch.set_num_threads(1)  # the other cores have workers of their own
    # Kernels and libraries may print, so the replies get the real standard output to themselves.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return lambda message: print(json.dumps(message), file=replies, flush=True)


def open_card(device: torch.device) -> Reply:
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


def attempt(job: Callable[[], Reply | None], device: torch.device) -> Reply:
    """The job's own reply, its `fault` (None if it has none), and whether the process is still `usable`."""
    try:
        reply = {"fault": None, **(job() or {})}
        _synchronize(device)
    except Mismatch as fault:
        reply = {"fault": str(fault)}
    except Exception as error:
        reply = {"fault": f"{type(error).__name__}: {error}"}
    return reply | {"usable": _is_usable(device)}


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
