"""Checks a chunked kernel, in calls that also hold short requests."""

import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from attngen._core.planning import explain
from attngen._core.verifying.twins import mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch, check_all
from attngen._families.attention.cases.case import DTYPES
from attngen._families.linear.cases.mixer_case import MixerCase
from attngen._families.linear.cases.mixer_choices import CHOICES, STATES

_CASES = 10
_CHOICES: dict[str, tuple[Any, ...]] = CHOICES | {
    "states": (*STATES[:2], *STATES),
    "lengths": ((64, 64), (9, 63, 0, 1), (65, 17, 8), (129, 3), (270,), (2, 33, 128)),
    "heads": ((1, 2), (1, 1), (2, 2), (1, 3), (2, 4)),
    "batch_invariant": (False, False, True),
}
_DIMS = {
    ("gdn", 128): ((128, 128), (96, 192), (24, 40), (72, 8), (8, 72)),
    ("kda", 128): ((128, 128), (96, 72), (24, 40), (72, 8), (8, 136)),
    ("mamba2", 128): ((128, 64), (128, 80), (24, 40), (72, 8), (16, 136)),
    ("mamba2", 256): ((256, 64), (256, 80), (136, 24), (200, 8), (192, 72)),
}


def cases_of(kernel: Kernel) -> list[MixerCase]:
    """The plainest comes first, and those that are long enough to be split come last."""
    variant = kernel["examples"][0]
    dims = _DIMS[variant["mixer"], variant["key_dim"]]
    plain = MixerCase(variant["mixer"], DTYPES[variant["dtype"]], dims=dims[0])
    mixed = mixtures(_CHOICES | {"dims": dims}, _CASES, seed=zlib.crc32(kernel["name"].encode()))
    # A Hopper card has room for two pieces of such a request, alone or beside short ones.
    relayed = replace(plain, heads=(2, 30), dims=(24, 72), checkpoints=3)
    relays = [replace(relayed, lengths=lengths) for lengths in ((600,), (1, 530, 20))]
    return [
        plain,
        *(replace(plain, **mixture) for mixture in mixed),
        # More sheets than a Hopper card has blocks, which makes a block take two at a time.
        replace(
            plain, lengths=(70, *(9,) * 25), heads=(1, 2), dims=(24, 136) if dims[0][0] == 128 else (136, 136)
        ),
        replace(plain, lengths=(1100,), heads=(1, 12), dims=(dims[3][0], 8)),  # and so in the summaries
        replace(plain, lengths=(1100,), heads=(1, 1), dims=(dims[0][0], 72)),
        replace(plain, lengths=(5, 1217, 20), dims=dims[2], states="read_slots", checkpoints=3, packed=True),
        *(relays if variant["mixer"] == "gdn" else ()),
    ]


def verify(kernel: Kernel, device: torch.device | str) -> None:
    cases, backend = cases_of(kernel), kernel["backend"]
    chosen = explain(cases[0].operation, **cases[0].arguments(), backend=backend, sm=kernel["sm"])
    if chosen[-1:] != [kernel["name"]]:
        raise Mismatch(f"a call for {kernel['name']} is given to {chosen}")
    check_all(kernel["name"], ((repr(case), partial(case.check, device, backend)) for case in cases))
