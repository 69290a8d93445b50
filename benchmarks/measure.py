"""Measures or profiles one row. A measurement is plain data, as the JSON file stores it."""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from benchmarks.rows import Row
from benchmarks.timing import Call
from benchmarks.workloads import Workload


def measure(row: Row, wanted_peers: str) -> dict[str, Any]:
    """A candidate that fails is listed under "errors", and the others still run."""
    result: dict[str, Any] = {"row": row.name, "us": {}, "difference": {}, "errors": {}}
    try:
        _measure(row, wanted_peers, result)
        torch.cuda.empty_cache()
    except Exception as error:
        result["errors"]["row"] = _describe(error)
    return result


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit(
            "Measuring needs a CUDA GPU. Without one, `python -m benchmarks --load` reports earlier runs."
        )


def profile(row: Row, wanted_peers: str) -> None:
    """Runs each candidate once with the profiler on, in an NVTX range such as "P1 attngen"."""
    for name, make in _candidates(row, wanted_peers)[1].items():
        try:
            call = make()
            call()  # kernels load at first use
            with torch.cuda.profiler.profile(), torch.cuda.nvtx.range(f"{row.name} {name}"):
                call()
                torch.cuda.synchronize()
        except Exception as error:
            print(f"{row.name}, {name}: {_describe(error)}", file=sys.stderr, flush=True)


def _candidates(row: Row, wanted_peers: str) -> tuple[Workload, dict[str, Callable[[], Call]]]:
    torch.manual_seed(0)
    workload = row.build()
    makers = {name: _ready(call) for name, call in workload.ours.items()}
    makers |= {name: make for name, make in workload.peers.items() if re.search(wanted_peers, name)}
    return workload, makers


def _measure(row: Row, wanted_peers: str, result: dict[str, Any]) -> None:
    workload, makers = _candidates(row, wanted_peers)
    result |= {"flops": workload.flops, "bytes": workload.bytes}
    calls, graphs, ours = {}, {}, None  # `calls` keeps alive the tensors that the graphs read
    for name, make in makers.items():
        try:
            calls[name] = call = make()
            output = call()
            if name == "attngen":
                ours, result["scratch_bytes"] = output, timing.scratch_bytes(call)
            elif workload.same_results and isinstance(ours, Tensor) and isinstance(output, Tensor):
                result["difference"][name] = _relative_difference(ours, output)
            if row.host_limit is None:
                graphs[name] = timing.capture(call)
            else:
                result["us"][name] = timing.host_microseconds(call)
        except Exception as error:
            result["errors"][name] = _describe(error)
    result["us"] |= timing.replay_microseconds(graphs)


def _ready(call: Call) -> Callable[[], Call]:
    return lambda: call


def _relative_difference(ours: Tensor, theirs: Tensor) -> float:
    """Infinities that both have, as in masked logits, count as zeros."""
    shared = (ours.float() == theirs.float()) & theirs.float().isinf()
    ours, theirs = (x.float().masked_fill(shared, 0) for x in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
