"""Checks the kernel that takes tokens one at a time, in calls whose shapes show that they need no other."""

from functools import partial
from typing import Any

import torch

from attngen._core.verifying.twins import expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, check_all
from attngen._families.linear.cases.mixer_case import MixerCase
from attngen._families.linear.cases.mixer_choices import CHOICES, STATES
from attngen._families.linear.cases.replay_case import ReplayCase

_STEPS, _DECODES, _RAGGED_DECODES, _DRAFTS, _REPLAYS = 36, 24, 12, 18, 12
_CHOICES: dict[str, tuple[Any, ...]] = CHOICES | {
    "mixer": ("gdn", "kda", "mamba2"),
    "dtype": (torch.bfloat16, torch.float16),
    "heads": ((1, 2), (1, 1), (2, 2), (1, 3), (2, 4)),
    "dims": ((128, 128), (96, 192), (128, 64), (128, 80), (256, 64), (256, 80), (24, 40), (136, 8), (8, 72)),
}
_STEP_CHOICES = _CHOICES | {
    "states": (*STATES[:2], *STATES),
    "lengths": ((1,), (1, 1, 1), (1, 1, 0, 1), (8,), (2, 1, 5), (0, 4, 3)),
    "layout": ("batched", "ragged"),
}
# Shapes with no more tokens than requests have an entry point of their own.
_DECODE_CHOICES = _STEP_CHOICES | {
    "dims": tuple(dims for dims in _CHOICES["dims"] if dims[0] <= 128),
    "lengths": ((1,), (1, 1, 1), (1, 0, 1)),
    "layout": ("batched",),
    "checkpoints": (0,),
}
_RAGGED_DECODE_CHOICES = _DECODE_CHOICES | {
    "lengths": ((1, 1, 1), (1, 0, 3, 0), (1, 0) * 9),  # the last has rows of no request too
    "layout": ("ragged",),
}
_DRAFT_CHOICES = _CHOICES | {
    "states": ("drafts", "tree"),
    "lengths": ((5,), (4, 4), (3, 1, 0, 2), (11, 2)),
    "batch_invariant": (False, True),
}
_REPLAY_CHOICES = _CHOICES | {
    "states": ("slots", "slots", "own"),
    "checkpoints": (0,),
    "lengths": ((4, 1, 3), (5, 5), (2, 3, 0, 1), (1,)),
    "capacity": (5, 7, 12),
}


def cases() -> list[MixerCase]:
    return [
        MixerCase(lengths=(1, 1), layout="batched"),
        *(MixerCase(**mixture) for mixture in mixtures(_STEP_CHOICES, _STEPS)),
        *(MixerCase(**mixture) for mixture in mixtures(_DECODE_CHOICES, _DECODES)),
        *(MixerCase(**mixture) for mixture in mixtures(_RAGGED_DECODE_CHOICES, _RAGGED_DECODES)),
        *(MixerCase(**mixture) for mixture in mixtures(_DRAFT_CHOICES, _DRAFTS)),
        *(ReplayCase(**mixture) for mixture in mixtures(_REPLAY_CHOICES, _REPLAYS)),
        ReplayCase(lengths=(11, 2), dims=(24, 40), capacity=40, steps=16),
    ]


def verify(kernel: Kernel, device: torch.device | str) -> None:
    every = cases()
    expect_kernel(kernel, every[0].operation, every[0].arguments())
    check_all(kernel["name"], ((repr(case), partial(case.check, device)) for case in every))
