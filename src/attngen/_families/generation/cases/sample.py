"""Checks a sampling kernel against float64. Both draw the same random numbers, so the tokens are equal."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen import reference
from attngen._core.verifying.memory import Guarded
from attngen._core.verifying.twins import expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.generation.sample import sample

_CASES = 35
_TOKENS_OF_A_CASE = 1 << 20
_MOST_ROWS = 96
LOG_PROB_TOLERANCE = 2e-5  # relative and absolute: about a hundred float32 roundings

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.float32, torch.float16, torch.bfloat16),
    "vocab": (1, 5, 128, 1000, 4100, 50257, 140000),
    "shape": ("normal", "ties", "falling", "masked", "far"),
    "first_column": (0, 4, 1),
    "log_probs": (False, True),
}

FILTERS: dict[str, tuple[float, ...]] = {
    "temperature": (1.0, 1.0, 0.0, 0.7, 2.5, 0.01),
    "top_k": (0, 0, 0, 1, 2, 50, 700, 1024, 1025, 3000, 1 << 20),
    "top_p": (1.0, 1.0, 0.0, 0.013, 0.47, 0.91, 0.997),
    "min_p": (0.0, 0.0, 0.0, 0.003, 0.3, 1.0),
}


@dataclass(frozen=True)
class SampleCase:
    dtype: torch.dtype = torch.float32
    vocab: int = 1000
    shape: str = "normal"
    first_column: int = 0
    log_probs: bool = False
    seed: int = 0

    @property
    def rows(self) -> int:
        return min(_TOKENS_OF_A_CASE // self.vocab, _MOST_ROWS)

    def logits_on(self, device: torch.device | str) -> Tensor:
        """They lie among NaN. The first row holds one too, and the second is all -inf."""
        generator = torch.Generator().manual_seed(self.seed)
        logits = 3 * torch.randn(self.rows, self.vocab, generator=generator)
        if self.shape == "ties":
            logits = (logits / 4).round().clamp(max=1)
        elif self.shape == "falling":  # as in a vocabulary that is sorted by frequency
            logits = logits / 10 - torch.arange(1, self.vocab + 1).log()
        elif self.shape == "masked":
            logits[torch.rand(logits.shape, generator=generator) * self.vocab > 20] = -math.inf
        elif self.shape == "far":
            logits -= 3000
        logits[0, -1], logits[1] = math.nan, -math.inf
        memory = torch.full((self.rows, self.vocab + 8), math.nan, dtype=self.dtype, device=device)
        return memory[:, self.first_column : self.first_column + self.vocab].copy_(logits)

    def options(self) -> dict[str, Any]:
        chooser, rows = random.Random(self.seed), range(self.rows)
        filters = {name: [chooser.choice(values) for _ in rows] for name, values in FILTERS.items()}
        return filters | {name: [chooser.getrandbits(64) for _ in rows] for name in ("seed", "offset")}

    def check(self, device: torch.device | str) -> None:
        logits, options = self.logits_on(device), self.options()
        tokens, log_probs = reference.sample(logits.cpu(), **options, return_log_probs=True)
        out = Guarded((self.rows,), torch.int32, torch.device(device))
        if self.log_probs:
            found = sample(logits, **options, out=out.tensor, return_log_probs=True)[1].cpu()
        else:
            sample(logits, **options, out=out.tensor)
            found = log_probs
        if not out.guards_hold():
            raise Mismatch(f"{self}\n  bytes around out were written")
        close = found.isclose(log_probs, LOG_PROB_TOLERANCE, LOG_PROB_TOLERANCE, equal_nan=True)
        if wrong := ((out.tensor.cpu() != tokens) | ~close).nonzero().flatten().tolist():
            row, filters = wrong[0], {name: options[name][wrong[0]] for name in FILTERS}
            raise Mismatch(
                f"{self}\n  {len(wrong)} rows differ. Row {row}, with {filters}, "
                f"gave {out.tensor[row]} ({found[row]}), not {tokens[row]} ({log_probs[row]})"
            )


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, sample, {"logits": torch.zeros(1, 8), "seed": 0})
    for seed, mixture in enumerate(mixtures(CHOICES, _CASES)):
        SampleCase(**mixture, seed=seed).check(device)
