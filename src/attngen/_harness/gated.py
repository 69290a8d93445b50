"""Runs and times the kernels that the library holds back until they are verified."""

import ctypes
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from attngen._core import library
from attngen._core.verifying.verdicts import Kernel
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.sampling import Sampler

_TIMED_LENGTHS = ((4096, 4096),) * 2
_TIMED_RUNS = 7


@contextmanager
def on_trial(kernel: Kernel) -> Iterator[None]:
    """Lets this thread's calls reach the kernel, if it is held back."""
    if not kernel["gated"]:
        yield
        return
    folder = library.folder()
    manifest = json.loads((folder / "manifest.json").read_bytes())
    try_unverified = ctypes.CDLL(str(folder / manifest["library"]["path"])).attngen_private_try_unverified
    try_unverified(1)
    try:
        yield
    finally:
        try_unverified(0)


def microseconds(kernel: Kernel, device: torch.device) -> dict[str, float]:
    """The time of one long call that the kernel serves, and that of the portable kernel for it."""
    case = Sampler(kernel).case(kernel["examples"][0], 0)
    call = Call(case.but(lengths=_TIMED_LENGTHS, repeat=1, heads=16, kv_heads=4), device)
    with on_trial(kernel):
        assert call.explain() == [kernel["name"]]
        return {backend: _shortest_time(call, backend) for backend in (kernel["backend"], "portable")}


def _shortest_time(call: Call, backend: str) -> float:
    operation, arguments, options = call.bind(backend=backend)
    run = partial(operation, *arguments, **options)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_RUNS + 1)]  # type: ignore[no-untyped-call]
    for event in events:
        run()
        event.record()
    torch.cuda.synchronize(call.device)
    milliseconds: float = min(map(torch.cuda.Event.elapsed_time, events, events[1:]))
    return round(1000 * milliseconds, 1)
