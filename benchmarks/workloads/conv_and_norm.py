"""The workloads of conv_and_norm.yaml. Inputs are views of a projection that is half as wide again."""

from functools import partial

import torch

from attngen import linear
from benchmarks import inputs
from benchmarks.workloads import Workload
from benchmarks.workloads.buffers import against_copy

_WIDTH = 4


def conv(channels: int, prompt: int = 0, steps: int = 0, columns_last: bool = False) -> Workload:
    lengths = [1] * steps + [prompt] * (prompt > 0)
    x, state = _projected(sum(lengths), channels), inputs.normal(len(lengths), _WIDTH - 1, channels)
    call = partial(
        linear.causal_conv,
        x,
        inputs.normal(channels, _WIDTH),
        cu_seqlens=inputs.offsets(lengths),
        state=state.mT.contiguous().mT if columns_last else state,
        slots=torch.randperm(len(lengths), dtype=torch.int32, device=inputs.DEVICE),
        out=inputs.normal(*x.shape),
    )
    return against_copy(call, 2 * (x.nbytes + state.nbytes))


def norm(tokens: int, groups: int, group_size: int, gates_first: bool = False) -> Workload:
    channels = groups * group_size
    x, gate, weight = inputs.normal(tokens, channels), _projected(tokens, channels), inputs.normal(channels)
    options = {"eps": 1e-6, "group_size": group_size, "gates_first": gates_first, "out": torch.empty_like(x)}
    return against_copy(partial(linear.gated_norm, x, gate, weight, **options), 3 * x.nbytes)


def _projected(tokens: int, channels: int) -> torch.Tensor:
    return inputs.normal(tokens, channels * 3 // 2)[:, :channels]
