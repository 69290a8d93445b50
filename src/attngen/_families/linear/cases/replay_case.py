"""Steps of drafts by replay, compared with the float64 recurrence over the tokens that were accepted."""

import random
from dataclasses import dataclass
from typing import Any

import torch

from attngen._core.verifying.verdicts import Mismatch
from attngen._families.linear.cases.mixer_accuracy import FLOAT32_NOISE, expect_one_rounding
from attngen._families.linear.cases.mixer_case import MixerCase, expect_same_memory, on_device
from attngen._families.linear.cases.mixer_inputs import among_nan
from attngen._families.linear.reference import mixers as reference
from attngen._families.linear.replay import Replay


@dataclass(frozen=True, repr=False)
class ReplayCase(MixerCase):
    """`lengths` are those of each step. The logs start as NaN, and are settled halfway and at the end."""

    lengths: tuple[int, ...] = (4, 1, 3)
    capacity: int = 6
    steps: int = 6

    def check(self, device: torch.device | str, backend: str | None = None) -> None:
        rng, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        first = self.arguments()
        first.pop("out", None)
        empty = Replay.of(first["state"], self.capacity)
        before = {
            "state": first.pop("state"),
            "log": among_nan(empty.log / 0, torch.float32),
            "counts": empty.counts - 9,
        }
        kept, exact = on_device(before, device), before["state"].double()
        replay, state = Replay(kept["log"], kept["counts"]), kept["state"]
        run_exactly: Any = reference.mamba2 if self.mixer == "mamba2" else reference.delta_rule
        is_real, _ = self._rows()
        named = first["slots"].tolist() if "slots" in first else range(len(self.lengths))
        slots = [slot if length else -1 for slot, length in zip(named, self.lengths, strict=True)]
        is_used = torch.zeros(len(state), dtype=torch.bool)
        is_used[[slot for slot in slots if slot not in (-1, first.get("pad_slot"))]] = True
        settled = {"slots": self.indices(slots)} if "slots" in first or -1 in slots else {}
        # A narrow state is rounded whenever its log is full.
        noise = FLOAT32_NOISE + torch.finfo(self.state_dtype).eps * self.steps**0.5

        accepted = [0] * len(self.lengths)
        for step in range(self.steps):
            given = first | self.tokens(is_real, generator)
            if step:
                given.pop("has_initial_state", None)
            placed = on_device(given | {"accepted": self.indices(accepted)}, device)
            out = self.operation(**placed, state=state, replay=replay, backend=backend).cpu()
            wanted = run_exactly(**_in_float64(given), state=exact.clone())
            expect_one_rounding(self, f"out of step {step}", out, wanted, torch.ones_like(is_real), noise)

            accepted = [rng.randint(min(length, 1), length) for length in self.lengths]
            run_exactly(**_in_float64(given) | {"seq_lens": torch.tensor(accepted)}, state=exact)
            if step + 1 in (self.steps // 2, self.steps):
                placed = on_device(settled | {"accepted": self.indices(accepted)}, device)
                replay.settle(state, **placed, pad_slot=first.get("pad_slot"))
                expect_one_rounding(self, f"state after step {step}", state.cpu(), exact, is_used, noise)
                accepted = [0] * len(accepted)

        after = on_device(kept, "cpu")
        if after["counts"][is_used].any():
            raise Mismatch(f"{self}\n  settled logs have the counts {after['counts'][is_used].tolist()}")
        for name, tensor in before.items():
            after[name][is_used] = tensor[is_used]
        expect_same_memory(self, before, after)


def _in_float64(given: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in given.items()
    }
