"""The workloads of buffers.yaml. Each moves `rows` rows of `width` bfloat16 elements."""

from functools import partial

import torch

from attngen import buffers
from benchmarks import inputs
from benchmarks.timing import Call
from benchmarks.workloads import Workload

_BEAMS = 4
_STEPS = 32
_COPY_UNIT = 4096  # elements; the plain copy is slower at odd sizes


def fill(rows: int, width: int) -> Workload:
    buffer = inputs.normal(rows, width)
    return against_copy(partial(buffers.fill, buffer, 1.5), buffer.nbytes)


def fill_batch(rows: int, width: int) -> Workload:
    buffer, slots = inputs.normal(rows, width), torch.randperm(rows, device=inputs.DEVICE)
    return against_copy(partial(buffers.fill_batch, buffer, slots, inputs.normal(rows)), buffer.nbytes)


def gather_batch(rows: int, width: int) -> Workload:
    buffer, slots = inputs.normal(rows, width), torch.randperm(rows, device=inputs.DEVICE)
    call = partial(buffers.gather_batch, buffer, slots, out=torch.empty_like(buffer))
    return against_copy(call, 2 * buffer.nbytes)


def copy_batch(rows: int, width: int) -> Workload:
    """Ranges of up to twice the width, which end up in the reverse order."""
    sizes = torch.randint(2 * width, (rows,), device=inputs.DEVICE)
    ends = sizes.cumsum(0)
    source = inputs.normal(int(ends[-1]))
    call = partial(buffers.copy_batch, source, torch.empty_like(source), ends - sizes, ends[-1] - ends, sizes)
    return against_copy(call, 2 * source.nbytes)


def tile_beams(rows: int, width: int) -> Workload:
    source, out = inputs.normal(rows, width), inputs.normal(rows * _BEAMS, width)
    return against_copy(partial(buffers.tile_beams, source, _BEAMS, out=out), source.nbytes + out.nbytes)


def scatter_beams(rows: int, width: int) -> Workload:
    source, out = inputs.normal(rows, width), inputs.normal(rows * _BEAMS, width)
    return against_copy(partial(buffers.scatter_beams, source, _BEAMS, out=out), 2 * source.nbytes)


def merge_logits(rows: int, width: int) -> Workload:
    batch = rows // _STEPS // _BEAMS
    fragments = [inputs.normal(batch, _BEAMS, width) for _ in range(_STEPS)]
    out = inputs.normal(batch, _BEAMS, _STEPS, width)
    return against_copy(partial(buffers.merge_logits, fragments, out=out), 2 * out.nbytes)


def against_copy(call: Call, moved: int) -> Workload:
    source = inputs.normal(moved // 4 // _COPY_UNIT * _COPY_UNIT)
    copy = partial(torch.empty_like(source).copy_, source)
    return Workload({"attngen": call, "copy": copy}, bytes=moved, same_results=False)
