"""The workloads of sampling.yaml."""

from functools import partial

import torch
from torch import Tensor

import attngen
from benchmarks import inputs
from benchmarks.timing import Call
from benchmarks.workloads import Workload

_MAX_LENGTH = 2048  # of a beam: every timed step adds a token


def sample(rows: int, *, top_p: float, top_k: int | None = None, vocab: int = 128256) -> Workload:
    logits = 3 * torch.randn(rows, vocab, device="cuda")
    return Workload(
        {"attngen": partial(attngen.sample, logits, top_k=top_k, top_p=top_p, seed=1)},
        {
            "torch": lambda: partial(_by_sorting, logits, top_k, top_p),
            "flashinfer": partial(_flashinfer, logits, top_k, top_p),
        },
        bytes=logits.nbytes,
        same_results=False,  # each has random numbers of its own
    )


def beam_step(requests: int, beams: int, *, vocab: int = 128256, tokens: int = 512) -> Workload:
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


def _by_sorting(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    ranked, order = logits.sort(descending=True)
    probabilities = ranked[:, :top_k].softmax(-1)
    kept = probabilities * (probabilities.cumsum(-1) - probabilities < top_p)
    return order.gather(1, (kept / torch.empty_like(kept).exponential_()).argmax(-1, keepdim=True))


def _flashinfer(logits: Tensor, top_k: int | None, top_p: float) -> Call:
    from flashinfer import sampling

    if top_k:
        return partial(sampling.top_k_top_p_sampling_from_logits, logits, top_k, top_p, seed=1, offset=0)
    return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p, seed=1, offset=0)
