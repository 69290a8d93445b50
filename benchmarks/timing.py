"""Measures the device time, host time and memory of calls."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

_TURNS = 5
_REPLAYS = 5  # counted in each turn, after one that is not
# After a turn the card rests for some times as long, so that no call inherits another's power limit.
_REST_RATIO, _LONGEST_REST_SECONDS = 4, 0.05
_L2_FLUSH_BYTES = 128 << 20
_LEAD_FLUSHES = 8
_HOST_BURSTS = 25
_HOST_CALLS = 100  # in a burst: too few to fill the launch queue, which would make the host wait

Call = Callable[..., Any]  # needs no arguments


def capture(call: Call) -> torch.cuda.CUDAGraph:
    call()  # kernels load at first use
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capturing_stream()):  # torch.cuda.graph would also free all cached memory
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    return graph


def replay_microseconds(graphs: Mapping[str, torch.cuda.CUDAGraph]) -> dict[str, float]:
    """Median times. The graphs take turns, so that drift touches all alike, and each replay finds L2 cold."""
    flush = _larger_than_l2()
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(_TURNS):
        for name, graph in graphs.items():
            start = time.perf_counter()
            samples[name] += _turn(graph, flush)
            time.sleep(min(_REST_RATIO * (time.perf_counter() - start), _LONGEST_REST_SECONDS))
    return {name: statistics.median(times) for name, times in samples.items()}


def device_microseconds(calls: Mapping[str, Call]) -> dict[str, float]:
    return replay_microseconds({name: capture(call) for name, call in calls.items()})


def host_microseconds(call: Call) -> float:
    bursts = []
    for _ in range(_HOST_BURSTS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        bursts.append(time.perf_counter() - start)
    return statistics.median(bursts) / _HOST_CALLS * 1e6


def scratch_bytes(call: Call) -> int:
    """The most that a call takes from PyTorch's allocator beyond the result that it returns."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    # The default stream keeps its workspace between calls, which would hide it.
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        result = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    torch.cuda.synchronize()
    del result
    return scratch


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


@functools.cache
def _larger_than_l2() -> torch.Tensor:
    return torch.zeros(_L2_FLUSH_BYTES // 4, device="cuda")


def _turn(graph: torch.cuda.CUDAGraph, flush: torch.Tensor) -> list[float]:
    event: Any = torch.cuda.Event  # which has no type annotations
    starts, ends = ([event(enable_timing=True) for _ in range(_REPLAYS + 1)] for _ in range(2))
    flush.expand(_LEAD_FLUSHES, -1).sum()  # so that a replay never waits for a slow host to launch it
    for start, end in zip(starts, ends, strict=True):
        flush.sum()  # a read, so that no dirty lines are left for the replay to write back
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in zip(starts[1:], ends[1:], strict=True)]
