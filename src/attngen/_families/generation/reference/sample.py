"""Sampling by sorting, in float64."""

import math
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.declared import checked
from attngen._families.generation.reference.philox import gumbel
from attngen._families.generation.reference.settings import Integers, Reals, number_or_rows, per_row
from attngen_families.generation.sample import Sample
from attngen_families.generation.settings import LARGEST_FLOAT, SMALLEST_FLOAT

NO_TOKEN = -1
_OPTIONS = [name.removeprefix("row_") for name in Sample.parameters() if name.startswith("row_")]


def sample(
    logits: Tensor,
    *,
    temperature: Reals = 1.0,
    top_k: Integers | None = None,
    top_p: Reals | None = None,
    min_p: Reals | None = None,
    seed: Integers | None = None,
    offset: Integers = 0,
    return_log_probs: bool = False,
    out: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attngen.sample` in plain PyTorch, with the same random numbers."""
    options = {name: value for name, value in locals().items() if name in _OPTIONS}
    given = arguments_of(logits, out, return_log_probs, options)
    draw(**given)
    return (given["out"], given["log_probs"]) if return_log_probs else given["out"]


def sampling_probabilities(
    logits: Tensor,
    *,
    temperature: Reals = 1.0,
    top_k: Integers | None = None,
    top_p: Reals | None = None,
    min_p: Reals | None = None,
) -> Tensor:
    """The float64 probability that `sample` gives each token. A row that it would flag is all NaN."""
    options = {name: value for name, value in locals().items() if name in _OPTIONS}
    log_probs, kept = _filter(checked(Sample, arguments_of(logits, None, False, options | {"seed": 0})))
    return log_probs.masked_fill(~kept, -math.inf).softmax(-1)


def arguments_of(
    logits: Tensor, out: Tensor | None, with_log_probs: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """Those of `Sample`, with new tensors for the results that have none."""
    expect_logits(logits)
    rows = logits.shape[0]
    given: dict[str, Any] = {"logits": logits, "out": out}
    if out is None:
        given["out"] = logits.new_empty(rows, dtype=torch.int32)
    if with_log_probs:
        given["log_probs"] = logits.new_empty(rows, dtype=torch.float32)
    for name, value in options.items():
        value = number_or_rows(name, value, logits)
        given[f"row_{name}" if isinstance(value, Tensor) else name] = value
    if options.get("seed") is None:  # from PyTorch's generator, which a CUDA graph also advances
        given["row_seed"] = torch.randint(2**63 - 1, (rows,), device=logits.device)
    if "top_p" in given:
        given["top_p"] = max(given["top_p"], SMALLEST_FLOAT)  # to the library, 0 means off
    return given


def draw(**given: Any) -> None:
    call = checked(Sample, given)
    log_probs, kept = _filter(call)
    seeds, offsets = per_row(call, "seed"), per_row(call, "offset")
    rows, candidates = kept.nonzero(as_tuple=True)
    scores = torch.full_like(log_probs, -math.inf)
    scores[kept] = log_probs[kept] + gumbel(seeds[rows], offsets[rows], candidates)
    chosen, has_token = scores.argmax(-1), kept.any(-1)
    call.out.copy_(torch.where(has_token, chosen, NO_TOKEN))
    if call.log_probs is not None:
        call.log_probs.copy_(torch.where(has_token, log_probs.gather(-1, chosen[:, None])[:, 0], math.nan))


def expect_logits(logits: Tensor) -> None:
    if require_tensor("logits", logits).ndim != 2 or logits.shape[1] == 0:
        raise ValueError(
            f"logits must have shape [rows, vocab] with a vocab of at least 1, got {[*logits.shape]}"
        )


def _filter(call: Sample) -> tuple[Tensor, Tensor]:
    """The log-probabilities before any filter, and which tokens pass them all."""
    t, p, least = (per_row(call, name).double()[:, None] for name in ("temperature", "top_p", "min_p"))
    k = per_row(call, "top_k")[:, None]

    values = call.logits.double().clamp(max=LARGEST_FLOAT)
    scaled = (values - values.amax(-1, keepdim=True)) / torch.where(t == 0, 1, t)
    order = values.argsort(dim=-1, descending=True, stable=True)
    ranked, rank = scaled.gather(-1, order), torch.arange(call.size.vocab, device=values.device)
    k = torch.where(t == 0, 1, k)
    kept = (ranked > -math.inf) & ((k == 0) | (rank < k))  # none, in a row that is NaN by now
    mass = torch.where(kept, ranked.exp(), 0)
    ahead = mass.cumsum(-1) - mass
    kept &= (rank == 0) | (p == 1) | (ahead < p * mass.sum(-1, keepdim=True))
    kept &= ranked >= least.log()
    return scaled.log_softmax(-1), torch.zeros_like(kept).scatter(-1, order, kept)
