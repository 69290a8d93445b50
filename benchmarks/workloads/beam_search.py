"""The workload of beam_search.yaml."""

from functools import partial

import torch
from torch import Tensor

import attngen
from benchmarks import inputs
from benchmarks.workloads import Workload

_MAX_LENGTH = 2048  # every timed step adds a token


def step(requests: int, beams: int, *, vocab: int = 128256, tokens: int = 512) -> Workload:
    search = attngen.BeamSearch(requests, beams, vocab, _MAX_LENGTH, device=inputs.DEVICE)
    for slot in range(requests):
        search.add(slot, [0])
    logits = 2 * inputs.normal(requests, beams, vocab)
    for _ in range(tokens):
        search.step(logits)
    sums = torch.zeros(requests, beams, 1, device=inputs.DEVICE)

    def pytorch() -> Tensor:
        return (logits.log_softmax(2, dtype=torch.float32) + sums).flatten(1).topk(2 * beams).indices

    return Workload({"attngen": partial(search.step, logits), "pytorch": pytorch}, same_results=False)
