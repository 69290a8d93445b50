"""Checks a beam search kernel on whole searches, with their gather and their tree.

Logits that are added as they are leave no room for rounding, so most cases must match byte for byte, ties and
all. The log-softmax is compared within a tolerance.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attngen._core.operation import Operator
from attngen._core.verifying.twins import Arena, expect_close, expect_kernel, expect_same_bytes, mixtures
from attngen._core.verifying.verdicts import Kernel
from attngen._families.generation.operations import BEAM_STEP, COLLECT_WORDS, GATHER_BEAMS, TRACE_BEAMS
from attngen._families.generation.reference.beam_gather import collect_words, gather_beams, trace_beams
from attngen._families.generation.reference.beam_step import beam_step
from attngen._families.generation.reference.words import pack_words

_CASES = 24
_SLOTS = 3
_STEPS = 6
_FAVOURITES = 3  # the first tokens are likely, so that they can end sequences
_TOLERANCE = 1e-5


def _run(operator: Operator, **given: Any) -> None:
    operator.run(given)


_KERNELS = tuple(partial(_run, each) for each in (BEAM_STEP, GATHER_BEAMS, TRACE_BEAMS, COLLECT_WORDS))
_REFERENCES = beam_step, gather_beams, trace_beams, collect_words

CHOICES: dict[str, tuple[Any, ...]] = {
    "sizes": (*((1, 50), (2, 3), (4, 300), (7, 20)) * 2, (2, 40000), (5, 8193), (33, 1000), (64, 600)),
    "dtype": (torch.float32, torch.float16, torch.bfloat16),
    "rules": ("own", "own", "trtllm", "trtllm without hypotheses"),
    "prompt": (0, 3, 300),
    "pattern": ("random", "random", "ties", "ramp", "sparse"),
    "length_penalty": (0, 1, 0.7, -0.5, 2),
    "diversity_rate": (0, 0, 0.3),
    "end_tokens": (0, 1, 1, 3),
    "ring": (False, True),
    "mapped": (False, True),
}


@dataclass(frozen=True)
class BeamCase:
    sizes: tuple[int, int] = (4, 300)  # beams and vocabulary
    dtype: torch.dtype = torch.float32
    rules: str = "own"
    prompt: int = 3
    pattern: str = "random"
    length_penalty: float = 1
    diversity_rate: float = 0
    end_tokens: int = 1
    ring: bool = False
    mapped: bool = False
    keep_scale: bool = True

    def check(self, device: torch.device | str) -> None:
        if self.keep_scale:
            twins = partial(_search, _KERNELS), partial(_search, _REFERENCES)
            expect_same_bytes(self, self.arguments, *twins, device)
            return
        found, expected = self.arguments(Arena(device)), self.arguments(Arena("cpu"))
        _search(_KERNELS, **found)
        _search(_REFERENCES, **expected)
        for name in ("out_tokens", "scores", "out_log_probs"):
            pair = found["gather"][name], expected["gather"][name]
            expect_close(self, name, *pair, atol=_TOLERANCE, rtol=_TOLERANCE)

    def arguments(self, arena: Arena) -> dict[str, Any]:
        beams, length = self.sizes[0], self.prompt + _STEPS + 1
        each, by_token = (_SLOTS, beams), (_SLOTS, beams, length)

        def table(name: str, shape: tuple[int, ...], dtype: torch.dtype, values: Any = None) -> Tensor:
            noise = arena.noise(name, shape, dtype)
            return noise if values is None else noise.copy_(torch.as_tensor(values, dtype=dtype))

        def sequences(kind: str, **values: Any) -> dict[str, Tensor]:
            forms: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
                "tokens": (by_token, torch.int32),
                "log_probs": (by_token, torch.float32),
                "lengths": (each, torch.int32),
                "cum_log_probs": (each, torch.float32),
            }
            return {kind + name: table(kind + name, *form, values.get(name)) for name, form in forms.items()}

        prompts = torch.tensor([self.prompt, self.prompt + 1, self.prompt // 2])
        tokens = torch.randint(_FAVOURITES, (_SLOTS, 1, length), generator=arena.generator)
        unused = -math.inf if self.rules == "own" else -1e20
        first_beam = [0] + [unused] * (beams - 1)
        state: dict[str, Any] = sequences(
            "", tokens=tokens, log_probs=0, lengths=prompts[:, None], cum_log_probs=first_beam
        )
        state |= {
            "prompt_lengths": arena.indices(prompts),
            "pad_tokens": arena.indices([0] * _SLOTS),
            "length_penalty": table("length_penalty", (_SLOTS,), torch.float32, self.length_penalty),
        }
        if "without" not in self.rules:
            state |= sequences("hypothesis_") | {
                "hypothesis_scores": table("hypothesis_scores", each, torch.float32),
                "hypothesis_counts": table("hypothesis_counts", (_SLOTS,), torch.int32, 0),
                "done": table("done", (_SLOTS,), torch.uint8, 0),
            }
        lists = arena.indices(pack_words([[1, 2], [2, 2, 1]], 5))
        addresses = arena.indices([lists.data_ptr(), 0, lists.data_ptr()], torch.int64)
        words = {"addresses": addresses, "widths": arena.indices([5] * _SLOTS)}
        words["out"] = table("words", (_SLOTS, 2, 6), torch.int32)
        slots = [2, -1, 0, 1] if self.mapped else range(_SLOTS)
        cache = (*each, 5 if self.ring else length)
        is_own = self.rules == "own"
        options: dict[str, Any] = {
            "out": table("out", (len(slots), beams), torch.int32),
            "parents": table("parents", (len(slots), beams), torch.int32),
            "finished": table("finished", each, torch.uint8, 0),
            "slots": arena.indices(slots) if self.mapped else None,
            "end_tokens": arena.indices([*range(self.end_tokens), -1]).expand(_SLOTS, -1),
            "stop_words": words["out"],
            "max_lengths": arena.indices(prompts + torch.tensor([4, _STEPS + 5, _STEPS + 1])),
            "diversity_rate": table("diversity_rate", (_SLOTS,), torch.float32, self.diversity_rate),
            "early_stopping": arena.indices([1, 0, 2]).roll(beams),
            "keep_scale": self.keep_scale,
            "cache_indirection": table("cache_indirection", cache, torch.int32),
            "next_cache_indirection": None if is_own else table("next_cache_indirection", cache, torch.int32),
            "kept_tokens": 2 * self.ring,
            "ring_size": 5 * self.ring,
            "trtllm_rules": not is_own,
            "worst_scores": table("worst_scores", (_SLOTS,), torch.float32) if "done" in state else None,
            "tree_tokens": table("tree_tokens", by_token, torch.int32, tokens),
            "tree_parents": table("tree_parents", by_token, torch.int32, 0),
            "tree_log_probs": table("tree_log_probs", by_token, torch.float32, 0),
        }
        traced = sequences("traced_")
        return {
            "words": words,
            "lists": lists,
            "steps": [
                {"logits": self._logits(arena, len(slots) * beams), **state, **options} for _ in range(_STEPS)
            ],
            "gather": {"scores": table("scores", each, torch.float32), **sequences("out_"), **state},
            "trace": {name: tensor for name, tensor in options.items() if name.startswith("tree_")}
            | {name: traced[f"traced_{name}"] for name in ("tokens", "log_probs")}
            | {"lengths": state["lengths"]},
        }

    def _logits(self, arena: Arena, rows: int) -> Tensor:
        """Negative, in rows of odd alignment with NaN between them."""
        vocab = self.sizes[1]
        logits = torch.rand(rows, vocab, generator=arena.generator).clamp_min(1e-9).log().neg().log().neg()
        if self.pattern == "ties":
            logits = logits.clamp_max(1).round()
        elif self.pattern == "ramp":  # a few threads hold all the best
            logits = logits / 1000 - torch.arange(vocab) % 256 / 16
        elif self.pattern == "sparse":
            logits = logits.masked_fill(logits < math.log(vocab / 2), -math.inf)
        best = logits.amax(1, keepdim=True).nan_to_num(neginf=0)
        logits[:, :_FAVOURITES] = (
            best - torch.randint(-1, 6, (rows, _FAVOURITES), generator=arena.generator) / 2
        )
        padded = torch.nn.functional.pad(logits - best - 1, (1, 0), value=math.nan)
        return padded.to(self.dtype).to(arena.device)[:, 1:]


def _search(functions: tuple[Any, ...], steps: list[dict[str, Any]], **others: Any) -> None:
    step, gather, trace, collect = functions
    collect(**others["words"])
    for arguments in steps:
        step(**arguments)
    gather(**others["gather"])
    trace(**others["trace"])


def verify(kernel: Kernel, device: torch.device | str) -> None:
    first_step = BeamCase().arguments(Arena("cpu"))["steps"][0]
    expect_kernel(kernel, partial(_run, BEAM_STEP), first_step)
    for mixture in mixtures(CHOICES, _CASES):
        BeamCase(**mixture).check(device)
    for sizes in ((2, 40000), (4, 300), (5, 8193)):
        BeamCase(sizes, keep_scale=False).check(device)
