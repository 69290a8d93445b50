"""The options that the mixers' cases mix."""

from typing import Any

import torch

_REALS = (torch.float32, torch.bfloat16, torch.float16)

CHOICES: dict[str, tuple[Any, ...]] = {
    "packed": (False, True, True),
    "wide_gates": (False, True),
    "parameter_dtype": _REALS,
    "has_bias": (True, True, False),
    "gate": ("softplus", "bounded", "activated"),
    "beta": ("sigmoid", "doubled", "activated"),
    "skips_norm": (False, False, True),
    "scale": (None, None, 0.3),
    "skip": ("head", "channel", None),
    "skips_softplus": (False, False, True),
    "dt_limit": (None, (0.1, 0.6), (0.0, float("inf"))),
    "layout": ("ragged", "batched", "padded"),
    "state_dtype": (torch.float32, *_REALS),
    "pool_layout": ("dense", "slot_gaps", "row_gaps"),
    "index_dtype": (torch.int32, torch.int64),
    "has_fresh": (False, True),
    "pad_slot": (None, -1, 0),
    "checkpoints": (0, 1, 3),
    "brings_out": (True, True, False),
    "seed": tuple(range(64)),
}
STATES = ("slots", "read_slots", "second_slots", "own", "second_pool", "result", "initial", "none")
