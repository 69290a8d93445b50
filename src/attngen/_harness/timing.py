"""Times a candidate and the incumbent in turn, as replays of CUDA graphs over the same tensors."""

import functools
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.planning import explain
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._core.verifying.workloads import Kind, Workload
from attngen._harness import libraries
from attngen_families.registry import families

_CACHE_MULTIPLE = 2  # of L2, read to leave none of a call's data there
_CYCLES_TO_QUEUE = 80_000  # one replay
_MOST_DIFFERENCE = 0.1  # between two results, each of which may be 5% off in FP8

Times = dict[str, list[tuple[float, float]]]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    results: list[Tensor]


def workloads_for(kernel: Kernel, kinds: list[Kind], device: torch.device) -> dict[str, Workload]:
    """Those of its family that the library in use gives to this kernel."""
    module = import_module(f"attngen._families.{families()[kernel['family']].folder}.workloads")
    sm = None if device.type == "cuda" else kernel["sm"]
    return {
        label: workload
        for label, workload in module.workloads(kernel, kinds, device)
        if kernel["name"] in explain(workload.call.func, *workload.call.args, sm=sm, **workload.call.keywords)
    }


class Contest:
    """One kernel's workloads, and the incumbent's graphs of them."""

    def __init__(self, name: str, incumbent: str, kinds: list[Kind], device: torch.device) -> None:
        self.name = name
        torch.manual_seed(0)
        self._workloads = workloads_for(libraries.use(incumbent, name), kinds, device)
        if not self._workloads:
            raise Mismatch("none of the workloads gets this kernel")
        self._pool = torch.cuda.graph_pool_handle()  # no two graphs run at once, and none keeps a result
        self._incumbents = {label: self._capture(workload) for label, workload in self._workloads.items()}
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._flush = torch.zeros(_CACHE_MULTIPLE * cache_bytes // 4, device=device)

    def against(self, library: str, turns: int) -> Times:
        """For each workload and turn, the microseconds of the incumbent and of the candidate."""
        libraries.use(library, self.name)
        times = {}
        for label, workload in self._workloads.items():
            old, new = self._incumbents[label], self._capture(workload)
            for right, found in zip(old.results, new.results, strict=True):
                if not (found - right).norm() <= _MOST_DIFFERENCE * right.norm():
                    raise Mismatch(f"differs from the incumbent on the workload '{label}'")
            times[label] = self._in_turn(old.graph, new.graph, turns)
        return times

    def _capture(self, workload: Workload) -> _Captured:
        results = workload.results()  # which also loads the kernel
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(_capturing_stream()):  # torch.cuda.graph would also free all cached memory
            graph.capture_begin(self._pool)
            try:
                workload.call()
            finally:
                graph.capture_end()
        return _Captured(graph, results)

    def _in_turn(
        self, old: torch.cuda.CUDAGraph, new: torch.cuda.CUDAGraph, turns: int
    ) -> list[tuple[float, float]]:
        """A turn is old, new, new, old, so that neither gains from a drifting clock. The first warms up."""
        # The card waits while the host queues the replays, or a brief one's time would hold its launch.
        torch.cuda._sleep(4 * (turns + 1) * _CYCLES_TO_QUEUE)  # type: ignore[no-untyped-call]
        events = [[self._replay(graph) for graph in (old, new, new, old)] for _ in range(turns + 1)]
        torch.cuda.synchronize()
        spans = ([1e3 * start.elapsed_time(end) for start, end in turn] for turn in events[1:])
        return [((first + last) / 2, (second + third) / 2) for first, second, third, last in spans]

    def _replay(self, graph: torch.cuda.CUDAGraph) -> tuple[Any, Any]:
        event: Any = torch.cuda.Event  # which has no type annotations
        start, end = event(enable_timing=True), event(enable_timing=True)
        self._flush.sum()  # a read, so that no dirty lines are left for the replay to write back
        start.record()
        graph.replay()
        end.record()
        return start, end


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]
