"""What the fuzzers in test_bad_*.py share. Each spoils one request's value in a valid call, and expects that
it is reported, that nothing outside a tensor is touched, and that the other requests' results are as before.
"""

import os

import torch

import attngen
from attngen._core.verifying.memory import Guarded, guards_hold

# Under compute-sanitizer each tensor has an allocation of exactly its size, and there are fewer seeds.
SANITIZED = bool(os.environ.get("ATTNGEN_TEST_SANITIZED"))
SEEDS = range(1 if SANITIZED else 6)


class Bands:
    """Puts tensors on the GPU between guard bands, whose bytes read as NaN or -1."""

    def __init__(self, device):
        self._device, self._guarded = device, []

    def place(self, value):
        if isinstance(value, dict):
            return {name: self.place(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self.place, value))
        if not isinstance(value, torch.Tensor):
            return value
        if SANITIZED or value.numel() == 0:
            return value.contiguous().to(self._device, copy=True)
        self._guarded.append(Guarded([value.numel()], value.dtype, self._device))
        return self._guarded[-1].tensor.view(value.shape).copy_(value, non_blocking=True)

    def hold(self):
        return guards_hold(self._guarded)


def above(rng, end, bits=32):
    """An index from `end` on: just past it, far past it, or at the limit of its type."""
    return rng.choice([end, end + 1, end + rng.randrange(2, 5000), 2**29 + end, 2 ** (bits - 1) - 1])


def below(rng, low=0, bits=32):
    return rng.choice([low - 1, low - rng.randrange(2, 5000), -(2**30), -(2 ** (bits - 1))])


def outside(rng, low, end, bits=32):
    return rng.choice([above(rng, end, bits), below(rng, low, bits)])


def bad_scale(rng):
    return rng.choice([0.0, -1.5, float("inf"), float("nan")])


def reports_of(call):
    """What `call()` returns, and the BadValueErrors that it caused."""
    reports = []
    earlier = attngen.on_bad_value(reports.append)
    try:
        result = call()
        attngen.check()
    finally:
        attngen.on_bad_value(earlier)
    return result, reports


def guarded_call(device, function, arguments):
    """The result, the arguments after the call, and its reports. No guard band may change."""
    bands = Bands(device)
    placed = bands.place(arguments)
    result, reports = reports_of(lambda: function(**placed))
    assert bands.hold()
    return result, placed, reports


def assert_reported(reports, argument, request, value):
    """`request` is None for a value that all share. No other request may be blamed."""
    found = [(report.argument, report.request, repr(report.value)) for report in reports]
    assert (argument, request, repr(value)) in found, found
    assert all(report.request == request for report in reports), found


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(
        a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)
    )
