"""Times a candidate and the incumbent in turn, as replays of CUDA graphs over the same tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.verifying.verdicts import Mismatch
from attngen._families.attention import workloads
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.calls import Call
from attngen._harness import libraries

_CACHE_MULTIPLE = 2  # of L2, read to leave none of a call's data there
_MOST_DIFFERENCE = 0.1  # between two results, each of which may be 5% off in FP8

Times = dict[str, list[tuple[float, float]]]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    workspace: Tensor
    result: Tensor


class Contest:
    """One kernel's workloads, and the incumbent's graphs of them."""

    def __init__(self, name: str, incumbent: str, kinds: list[workloads.Kind], device: torch.device) -> None:
        self.name = name
        kernel = libraries.use(incumbent, name)
        make = BackwardCall if kernel["family"] == "backward" else Call
        calls = {label: make(case, device) for label, case in workloads.cases(kernel, kinds)}
        self._calls = {label: call for label, call in calls.items() if name in call.explain()}
        if not self._calls:
            raise Mismatch("none of the workloads gets this kernel")
        self._incumbents = {label: _capture(call) for label, call in self._calls.items()}
        cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        self._flush = torch.zeros(_CACHE_MULTIPLE * cache_bytes // 4, device=device)

    def against(self, library: str, turns: int) -> Times:
        """For each workload and turn, the microseconds of the incumbent and of the candidate."""
        libraries.use(library, self.name)
        times = {}
        for label, call in self._calls.items():
            old, new = self._incumbents[label], _capture(call)
            if not (new.result - old.result).norm() <= _MOST_DIFFERENCE * old.result.norm():
                raise Mismatch(f"differs from the incumbent on {call.case}")
            times[label] = self._in_turn(old.graph, new.graph, turns)
        return times

    def _in_turn(
        self, old: torch.cuda.CUDAGraph, new: torch.cuda.CUDAGraph, turns: int
    ) -> list[tuple[float, float]]:
        """A turn is old, new, new, old, so that neither gains from a drifting clock. The first warms up."""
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


def _capture(call: Call) -> _Captured:
    workspace = torch.empty(max(call.workspace_size(), 1), dtype=torch.uint8, device=call.device)
    result = call.run(workspace=workspace)[0].to(torch.float32, copy=True)  # which also loads the kernel
    operation, arguments, options = call.bind(workspace=workspace)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        operation(*arguments, **options)
    return _Captured(graph, workspace, result)
