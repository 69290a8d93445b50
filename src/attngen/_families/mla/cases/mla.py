"""Checks an MLA kernel, dense and sparse, against float64, by the rule of comparison.py."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attngen._core.planning import explain
from attngen._core.verifying.twins import mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch, check_all
from attngen._families.attention.cases.case import DTYPES
from attngen._families.mla.cases.calls import DenseCase, LatentCase
from attngen._families.mla.cases.sparse_calls import SparseCase
from attngen._families.mla.operation import MLA

_CASES = 14  # of each kind

_SHARED: dict[str, tuple[Any, ...]] = {
    "heads": (16, 128, 1, 64, 32, 8, 72, 21),
    "page_size": (64, 64, 16, 1, 128, 24),
    "sinks": (False, True),
    "softmax": ("lse", "stats", None),
    "q_apart": (False, False, True),
    "cache_apart": (False, False, False, True),
    "sharpness": (1, 1, 6),
    "softcap": (None, 2.5, None, 30.0, None),
    "scales_after": ("row", "page"),
    "has_fp4": ((False, True), (False, False), (True, False)),
}
DENSE_CHOICES = _SHARED | {
    "kv_lens": (
        (1, 17, 45),
        (0, 33, 0, 1),
        (64, 128, 129),
        (5000,),
        (700, 3, 2100, 0, 191),
        (2, 70, 131) * 50,
    ),
    "tokens": (1, 1, 2, 3, 5),
    "causal": (True, True, False),
    "ragged": (False, False, True),
    "schedule": (None, "fresh", "stale"),
}
PREFIX_CHOICES = DENSE_CHOICES | {
    "heads": (16, 8, 1, 5),
    "kv_lens": ((700, 400, 0, 641, 385, 640, 900, 1300, 384, 660, 2000), (650, 701, 70) * 15),
    "tokens": (1, 2, 1, 3),
    "prefixes": ((640,), (384, 640), (300, 640, 640)),
    "claims_too_much": (False, False, True),
}
SPARSE_CHOICES = _SHARED | {
    "tokens": ((1,), (3, 2), (65,), (150,), (7,)),
    "topk": (128, 1, 37, 64, 200, 2048),
    "holes": (False, True),
    "counts": (False, True),
    "extra_topk": (0, 0, 50, 192),
    "flat": (False, False, True),
    "ranged": ((False, False), (True, False), (True, True), (False, True)),
    "frequencies": (0, 32, 5),
}


def cases_for(kernel: Kernel) -> list[LatentCase]:
    """The plainest case of each kind, and then mixtures of all choices."""
    example = kernel["examples"][0]
    fixed = {name: example[name] for name in ("kv_dtype", "latent_dim", "rope_dim")}
    fixed |= {"dtype": DTYPES[example["dtype"]], "backend": kernel["backend"]}
    cases: list[LatentCase]
    if example["shared_prefixes"]:
        cases = [DenseCase(**fixed, heads=heads, kv_lens=(700, 650), prefixes=(640,)) for heads in (16, 8)]
        cases += [DenseCase(**fixed, **mixture) for mixture in mixtures(PREFIX_CHOICES, _CASES)]
    else:
        cases = [DenseCase(**fixed), SparseCase(**fixed)]
        cases += [DenseCase(**fixed, **mixture) for mixture in mixtures(DENSE_CHOICES, _CASES)]
        cases += [SparseCase(**fixed, **mixture) for mixture in mixtures(SPARSE_CHOICES, _CASES)]
    return [replace(case, seed=seed) for seed, case in enumerate(cases)]


def verify(kernel: Kernel, device: torch.device | str) -> None:
    cases = cases_for(kernel)
    for case in cases[:2]:
        arguments, _ = case.arguments(torch.device("cpu"))
        chosen = explain(MLA.run, arguments, backend=kernel["backend"], sm=kernel["sm"])
        if kernel["name"] not in chosen:
            raise Mismatch(f"{case}\n  is given to {', '.join(chosen)}")
    check_all(kernel["name"], ((str(case), partial(case.check, device)) for case in cases))
