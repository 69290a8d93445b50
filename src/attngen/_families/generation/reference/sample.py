"""Sampling by sorting, in float64."""

import math

import torch
from torch import Tensor

from attngen._core.checks import expect, expect_device, expect_tensors
from attngen._families.generation.reference.philox import gumbel
from attngen._families.generation.reference.settings import (
    LARGEST_FLOAT,
    LOGITS,
    SETTINGS,
    Integers,
    Reals,
    check_values,
    fresh_seeds,
    number_or_rows,
)

NO_TOKEN = -1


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
    log_probs, kept = _filter(logits, temperature, top_k, top_p, min_p)
    expect("out", out, (torch.int32,), logits.shape[:1])
    expect_device(logits.device, out=out)
    seeds = _per_row("seed", fresh_seeds(logits) if seed is None else seed, logits)
    offsets = _per_row("offset", offset, logits)

    rows, candidates = kept.nonzero(as_tuple=True)
    scores = torch.full_like(log_probs, -math.inf)
    scores[kept] = log_probs[kept] + gumbel(seeds[rows], offsets[rows], candidates)
    chosen, has_token = scores.argmax(-1), kept.any(-1)
    tokens = torch.where(has_token, chosen, NO_TOKEN).int()
    if out is not None:
        tokens = out.copy_(tokens)
    if not return_log_probs:
        return tokens
    return tokens, torch.where(has_token, log_probs.gather(-1, chosen[:, None])[:, 0], math.nan).float()


def sampling_probabilities(
    logits: Tensor,
    *,
    temperature: Reals = 1.0,
    top_k: Integers | None = None,
    top_p: Reals | None = None,
    min_p: Reals | None = None,
) -> Tensor:
    """The float64 probability that `sample` gives each token. A row that it would flag is all NaN."""
    log_probs, kept = _filter(logits, temperature, top_k, top_p, min_p)
    return log_probs.masked_fill(~kept, -math.inf).softmax(-1)


def expect_logits(logits: Tensor) -> None:
    expect_tensors(logits=logits)
    if logits.ndim != 2 or logits.shape[1] == 0:
        raise ValueError(
            f"logits must have shape [rows, vocab] with a vocab of at least 1, got {[*logits.shape]}"
        )


def _filter(
    logits: Tensor, temperature: object, top_k: object, top_p: object, min_p: object
) -> tuple[Tensor, Tensor]:
    """The log-probabilities before any filter, and which tokens pass them all."""
    expect_logits(logits)
    expect("logits", logits, LOGITS, logits.shape)
    t = _per_row("temperature", temperature, logits).double()[:, None]
    k = _per_row("top_k", top_k, logits)[:, None]
    p = _per_row("top_p", top_p, logits).double()[:, None]
    least = _per_row("min_p", min_p, logits).double()[:, None]

    values = logits.double().clamp(max=LARGEST_FLOAT)
    scaled = (values - values.amax(-1, keepdim=True)) / torch.where(t == 0, 1, t)
    order = values.argsort(dim=-1, descending=True, stable=True)
    ranked, rank = scaled.gather(-1, order), torch.arange(logits.shape[1], device=logits.device)
    k = torch.where(t == 0, 1, k)
    kept = (ranked > -math.inf) & ((k == 0) | (rank < k))  # none, in a row that is NaN by now
    mass = torch.where(kept, ranked.exp(), 0)
    ahead = mass.cumsum(-1) - mass
    kept &= (rank == 0) | (p == 1) | (ahead < p * mass.sum(-1, keepdim=True))
    kept &= ranked >= least.log()
    return scaled.log_softmax(-1), torch.zeros_like(kept).scatter(-1, order, kept)


def _per_row(name: str, value: object, logits: Tensor) -> Tensor:
    dtype = SETTINGS[name].dtype
    number, values = number_or_rows(name, value, logits)
    if values is None:
        return logits.new_full(logits.shape[:1], number, dtype=dtype)
    expect(name, values, (dtype,), logits.shape[:1])
    expect_device(logits.device, **{name: values})
    check_values(name, values)
    return values
