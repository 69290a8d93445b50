"""Sampling by sorting, in float64."""

import math
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.declared import checked
from attngen._families.generation.reference.philox import gumbel
from attngen._families.generation.reference.settings import (
    Integers,
    Reals,
    checked_number,
    per_row,
    row_values,
)
from attngen_families.generation.sample import Sample
from attngen_families.generation.settings import LARGEST_FLOAT, SMALLEST_FLOAT

NO_TOKEN = -1
_BY_ROW = {p.label: name for name, p in Sample.parameters().items() if name.startswith("row_")}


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
    options = {name: value for name, value in locals().items() if name in _BY_ROW}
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
    options = {name: value for name, value in locals().items() if name in _BY_ROW}
    log_probs, kept = _filter(checked(Sample, arguments_of(logits, None, False, options | {"seed": 0})))
    return log_probs.masked_fill(~kept, -math.inf).softmax(-1)


def arguments_of(
    logits: Tensor, out: Tensor | None, with_log_probs: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """Those of `Sample`, with new tensors for the results that have none."""
    rows = rows_of(logits)
    given: dict[str, Any] = {"logits": logits, "out": out}
    if out is None:
        given["out"] = logits.new_empty(rows, dtype=torch.int32)
    if with_log_probs:
        given["log_probs"] = logits.new_empty(rows, dtype=torch.float32)
    for name, value in options.items():
        if (kind := type(value)) is float or kind is int:  # the tests below are slow to fail
            given[name] = checked_number(name, value)
        elif value is None and name != "temperature":  # which the library cannot do without
            continue
        elif isinstance(value, Tensor):
            given[_BY_ROW[name]] = value.reshape(1).expand(rows) if value.numel() == 1 else value
        elif isinstance(value, (list, tuple, range)):
            given[_BY_ROW[name]] = row_values(name, value, logits)
        else:
            given[name] = checked_number(name, value)
    if options["seed"] is None:  # from PyTorch's generator, which a CUDA graph also advances
        given["row_seed"] = torch.randint(2**63 - 1, (rows,), device=logits.device)
    if "top_p" in given and given["top_p"] < SMALLEST_FLOAT:
        given["top_p"] = SMALLEST_FLOAT  # to the library, 0 means off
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


def rows_of(logits: Tensor) -> int:
    shape = require_tensor("logits", logits).shape
    if len(shape) != 2 or shape[1] == 0:
        raise ValueError(f"logits must have shape [rows, vocab] with a vocab of at least 1, got {[*shape]}")
    return shape[0]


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
