"""Checks the kernel of the causal convolution against float64."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from attngen._core.verifying.twins import Arena, expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen._families.linear.cases.layouts import LAYOUTS, expect_same_outcome, laid_out
from attngen._families.linear.conv import causal_conv
from attngen._families.linear.reference import conv as reference

_CASES = 44
_MOST_DRAFTS = 17  # more than a short segment has tokens
_UNUSED_ROWS = (2, 15)  # before and after the ragged requests
_LONG_TOKENS = (480, 1000)  # for each multiprocessor; they reach the longer segments
_REALS = (torch.bfloat16, torch.float16, torch.float32)

# How requests find and leave their states.
PLAIN_FORMS = ("no state", "own slots", "from zeros", "slots", "prefix hits", "second pool")
DRAFT_FORMS = ("draft slots", "tree", "tree from a second pool", "widened", "widened from a second pool")

# These leave the kernel on its code for the usual formats, but for trees.
_USUAL_CHOICES: dict[str, tuple[Any, ...]] = {
    "form": (*PLAIN_FORMS, *DRAFT_FORMS),
    "lengths": ((1, 1, 1), (1, 40, 0, 2, 3, 14), (13, 26, 27, 4), (0, 0, 67, 1), (9, 9)),
    "ragged": (True, True, False),
    "trims": (False, False, True),
    "channels": (4, 64, 520),
    "weight_dtype": _REALS,
    "has_bias": (False, True),
    "activation": ("silu", "silu", None),
    "x_layout": ("dense", "projection"),
    "out_layout": (None, "projection"),
    "state_layout": ("dense", "projection", "transposed"),
    "index_dtype": (torch.int32, torch.int64),
    "pad_slot": (None, 0),
}
CHOICES = _USUAL_CHOICES | {
    "channels": (1, 7, 12, 64, 514),
    "width": (2, 3, 4, 4),
    "dtype": (torch.float16, torch.bfloat16),
    "state_dtype": _REALS,
    "x_layout": ("dense", *LAYOUTS),
    "out_layout": (None, None, *LAYOUTS),
    "weight_layout": LAYOUTS,
    "state_layout": ("transposed", *LAYOUTS),
    "spare_columns": (0, 0, 2),
}


@dataclass(frozen=True)
class ConvCase:
    form: str = "slots"
    lengths: tuple[int, ...] = (1, 40, 2, 14)
    ragged: bool = True
    trims: bool = False  # seq_lens leaves out the last third of each request
    channels: int = 64
    width: int = 4
    dtype: torch.dtype = torch.bfloat16
    weight_dtype: torch.dtype = torch.bfloat16
    state_dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int32
    has_bias: bool = True
    activation: str | None = "silu"
    x_layout: str = "dense"
    out_layout: str | None = None  # None: the call allocates it
    weight_layout: str = "dense"
    state_layout: str = "dense"
    spare_columns: int = 0
    pad_slot: int | None = None

    def arguments(self, arena: Arena) -> dict[str, Any]:
        counts = [min(n, _MOST_DRAFTS) if self.form in DRAFT_FORMS else n for n in self.lengths]
        real = [n - n // 3 if self.trims else n for n in counts]
        rows = (sum(counts) + sum(_UNUSED_ROWS),) if self.ragged else (len(counts), max(counts))
        shape, channels = (*rows, self.channels), self.channels
        given: dict[str, Any] = {
            "x": laid_out(arena, "x", shape, self.dtype, self.x_layout),
            "weight": laid_out(
                arena, "weight", (channels, self.width), self.weight_dtype, self.weight_layout
            ),
            "activation": self.activation,
        }
        if self.pad_slot is not None:
            given["pad_slot"] = self.pad_slot
        if self.has_bias:
            given["bias"] = laid_out(arena, "bias", (channels,), self.weight_dtype, self.weight_layout)
        if self.out_layout:
            given["out"] = laid_out(arena, "out", shape, self.dtype, self.out_layout)
        if self.ragged:
            given["cu_seqlens"] = self._indices(arena, list(accumulate(counts, initial=_UNUSED_ROWS[0])))
        if self.trims or (not self.ragged and min(counts) < max(counts)):
            given["seq_lens"] = self._indices(arena, real)
        return given | (self._drafts if self.form in DRAFT_FORMS else self._states)(arena, real)

    def check(self, device: torch.device | str) -> None:
        expect_same_outcome(self, self.arguments, causal_conv, reference.causal_conv, device)

    def _states(self, arena: Arena, lengths: list[int]) -> dict[str, Any]:
        batch = len(lengths)
        if self.form == "no state":
            return {}
        if self.form in ("own slots", "from zeros"):
            return {"state": self._pool(arena, "state", batch), "has_initial_state": self.form == "own slots"}
        if self.form == "second pool":
            return {name: self._pool(arena, name, batch) for name in ("state", "initial_state")}
        table = self._slot_table(arena, batch, 5)
        given = {
            "state": self._pool(arena, "state", table.numel() + 1),
            "slots": table[:, 0],
            "has_initial_state": arena.indices([index % 3 != 2 for index in range(batch)], torch.bool),
        }
        if self.form == "prefix hits":
            offsets = [[1, n // 2 + 1, n] for n in lengths]
            given["read_slots"], given["checkpoint_slots"] = table[:, 1], table[:, 2:]
            given["checkpoint_offsets"] = self._indices(arena, offsets)
            table[:, 3:].masked_fill_(arena.indices(lengths)[:, None] < 3, -1)
        return given

    def _drafts(self, arena: Arena, lengths: list[int]) -> dict[str, Any]:
        batch, drafts = len(lengths), max(*lengths, 1)
        is_widened = self.form.startswith("widened")
        table = self._slot_table(arena, batch, 1 if is_widened else drafts, pads="tree" not in self.form)
        given: dict[str, Any] = {"slots": table[:, 0]} if is_widened else {"draft_slots": table}
        given["state"] = self._pool(arena, "state", table.numel() + 1, drafts - 1 if is_widened else 0)
        if self.form.endswith("second pool"):
            given["initial_state"] = self._pool(arena, "initial_state", batch + 1)
            given["read_slots"], given["keeps_drafts"] = self._slot_table(arena, batch, 1)[:, 0], is_widened
        else:
            accepted = torch.randint(0 if is_widened else 1, drafts + 1, (batch,), generator=arena.generator)
            given["accepted"] = self._indices(arena, accepted)
        if "tree" in self.form:
            parents = (torch.rand(batch, drafts, generator=arena.generator) * torch.arange(drafts)).long()
            parents[:, 0] = -1
            given["parents"] = self._indices(arena, parents)
        return given

    def _pool(self, arena: Arena, name: str, slots: int, draft_columns: int = 0) -> Tensor:
        shape = (slots, self.width - 1 + draft_columns + self.spare_columns, self.channels)
        return laid_out(arena, name, shape, self.state_dtype, self.state_layout)

    def _slot_table(self, arena: Arena, batch: int, columns: int, pads: bool = True) -> Tensor:
        """Distinct slots from 1 on. With `pads`, every seventh is padding."""
        slots = 1 + torch.randperm(batch * columns, generator=arena.generator)
        if pads:
            slots[slots % 7 == 3] = -1 if self.pad_slot is None else self.pad_slot
        return self._indices(arena, slots.view(batch, columns))

    def _indices(self, arena: Arena, values: Any) -> Tensor:
        return arena.indices(values, self.index_dtype)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, causal_conv, ConvCase().arguments(Arena("cpu")))
    for choices in (_USUAL_CHOICES, CHOICES):
        for mixture in mixtures(choices, _CASES):
            ConvCase(**mixture).check(device)
    ConvCase("no state", lengths=(20, 20), ragged=False).check(device)  # with no option of the batch at all
    ConvCase(lengths=(*[1] * 140, 50, *[1] * 9), channels=8).check(device)
    is_gpu = torch.empty(0, device=device).is_cuda
    multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 1
    for tokens in _LONG_TOKENS:
        ConvCase("prefix hits", lengths=(70, 1, tokens * multiprocessors, 62), channels=8).check(device)
