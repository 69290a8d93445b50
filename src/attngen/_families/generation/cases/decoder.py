"""Checks a decoder kernel against the CPU path, while requests with mixed settings join and leave."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attngen._core.verifying.memory import Guarded
from attngen._core.verifying.twins import expect_close, expect_kernel, mixtures
from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.generation.cases.sample import FILTERS, LOG_PROB_TOLERANCE
from attngen._families.generation.decoder import Decoder
from attngen._families.generation.operations import PROCESS_LOGITS
from attngen_families.generation.decoder import ProcessLogits

_CASES = 6
_SLOTS, _STEPS, _MAX_LENGTH = 8, 12, 320
_LIKELY_TOKENS = 6  # so few that words and n-grams do occur

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (torch.float32, torch.float16, torch.bfloat16),
    "vocab": (7, 4100, 9001),
    "by_slots": (False, True),
}

_SETTINGS: dict[str, tuple[Any, ...]] = FILTERS | {
    "max_new_tokens": (None, 1, 5),
    "min_new_tokens": (0, 1, 4),
    "repetition_penalty": (1.0, 1.3, 0.8),
    "presence_penalty": (0.0, 0.6, -0.4),
    "frequency_penalty": (0.0, 0.03),
    "no_repeat_ngram_size": (0, 0, 1, 2, 4, 40),
    "top_p_decay": (1.0, 0.83),
}


@dataclass(frozen=True)
class DecoderCase:
    dtype: torch.dtype = torch.float32
    vocab: int = 7
    by_slots: bool = False
    seed: int = 0

    def check(self, device: torch.device | str) -> None:
        chooser, generator = random.Random(self.seed), torch.Generator().manual_seed(self.seed)
        likely = [self.vocab - 1, *chooser.sample(range(self.vocab - 1), _LIKELY_TOKENS - 1)]
        found, expected = (
            Decoder(_SLOTS, self.vocab, _MAX_LENGTH, device=place, pad_token=3, embedding_bias=True)
            for place in (device, "cpu")
        )
        for step in range(_STEPS):
            for slot in expected.finished.nonzero().flatten().tolist():
                if chooser.random() < 0.7:
                    request = self._request(chooser, generator, likely)
                    found.add(slot, **request)
                    expected.add(slot, **request)
            slots = torch.tensor(chooser.sample(range(-1, _SLOTS), _SLOTS - 1), dtype=torch.int32)
            logits = self._logits(len(slots) if self.by_slots else _SLOTS, generator, likely)
            if step % 4 == 3:
                logits[0, likely[0]] = math.nan
            rows = [logits, slots] if self.by_slots else [logits]
            moved = [tensor.to(device) for tensor in rows]
            self._expect(
                "processed logits", step, self._process(found, *moved), self._process(expected, *rows)
            )
            self._expect("new tokens", step, found.step(*moved), expected.step(*rows))
            for name, tensor in expected._requests.tensors.items():
                self._expect(name, step, found._requests.tensors[name], tensor)

    def _request(
        self, chooser: random.Random, generator: torch.Generator, likely: list[int]
    ) -> dict[str, Any]:
        def words() -> list[list[int]]:
            return [chooser.choices(likely, k=chooser.randint(1, 3)) for _ in range(chooser.randrange(3))]

        request = {name: chooser.choice(values) for name, values in _SETTINGS.items()}
        return request | {
            "prompt": chooser.choices(likely, k=chooser.choice((0, 1, 9, 314))),
            "end_tokens": chooser.sample(likely, chooser.randrange(3)),
            "seed": chooser.getrandbits(64),
            "bad_words": words(),
            "stop_words": words(),
            "embedding_bias": chooser.choice((None, torch.randn(self.vocab, generator=generator))),
            "top_p_floor": chooser.choice((0, request["top_p"] * 0.7)),
            "top_p_reset_token": chooser.choice((None, likely[0])),
        }

    def _logits(self, rows: int, generator: torch.Generator, likely: list[int]) -> Tensor:
        logits = torch.randn(rows, self.vocab + 4, generator=generator)
        logits[:, likely] += math.log(self.vocab) - 1
        logits[:, self.vocab :] = math.nan
        return logits.to(self.dtype)

    def _process(self, decoder: Decoder, logits: Tensor, slots: Tensor | None = None) -> Tensor:
        out = Guarded((len(logits), self.vocab), torch.float32, logits.device, gaps=True)
        tensors = decoder._requests.tensors
        state = {name: tensors[name] for name in ProcessLogits.parameters() if name in tensors}
        PROCESS_LOGITS.run({"logits": logits, "out": out.tensor, "slots": slots, **state})
        if not out.guards_hold():
            raise Mismatch(f"{self}\n  bytes around the processed logits were written")
        return out.tensor

    def _expect(self, name: str, step: int, found: Tensor, expected: Tensor) -> None:
        tolerance = LOG_PROB_TOLERANCE if name.endswith("log_probs") else 0
        where = f"{name} at step {step}"
        expect_close(self, where, found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    expect_kernel(kernel, Decoder(1, 8, 8, device="cpu").step, {"logits": torch.zeros(1, 8)})
    for seed, mixture in enumerate(mixtures(CHOICES, _CASES)):
        DecoderCase(**mixture, seed=seed).check(device)
