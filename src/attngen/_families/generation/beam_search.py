"""Searches for each request's likeliest continuations, a step at a time."""

import math
import numbers
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import INDEX, checked_integer, expect, expect_device, require_tensor
from attngen._core.operation import State
from attngen._core.several_launches import several_launches
from attngen._core.signatures import implemented_by
from attngen._families.generation.operations import BEAM_STEP, PROCESS_LOGITS, gathered
from attngen._families.generation.reference.settings import LOGITS
from attngen._families.generation.reference.words import ends_with_word
from attngen._families.generation.requests import Requests, Tokens, new_table
from attngen_families.generation.beam_search import MAX_BEAMS, BeamStep
from attngen_families.generation.decoder import NO_SLOT, Finished, ProcessLogits
from attngen_families.generation.settings import FINITE, NOT_NEGATIVE, Setting

_EARLY_STOPPING = (False, True, "never")  # numbered as `BeamStep` takes them


class Beams(NamedTuple):
    """Each slot's best sequences, best first. A missing one has length 0 and score -inf.

    Those of a request with a bad value have length 0, tokens of -1, and NaN.
    """

    tokens: Tensor  # int32 [slots, beams, max_length]: the prompt, the generated tokens, then padding
    lengths: Tensor  # int32 [slots, beams], prompt included
    scores: Tensor  # float32 [slots, beams]: what they are ranked by
    cum_log_probs: Tensor  # float32 [slots, beams]
    log_probs: Tensor  # float32 [slots, beams, max_length]: from the first generated token on, then zeros


class Hypothesis(NamedTuple):
    tokens: list[int]  # the generated ones
    log_probs: list[float]
    score: float
    finish_reason: str | None  # "end_token", "stop_word", "length", "invalid_logits" or "bad_value"


class BeamSearch:
    """Searches for the likeliest continuations of requests that each have a slot, like those of a `Decoder`.

    Requests join and leave between steps. The tensors below never move, so a captured `step` serves them all.

    Args:
        slots: How many requests it can hold.
        beams: The width of each search, from 1 to 64.
        vocab_size: Logits in further columns are padding, and are never read.
        max_length: The most tokens of a request, prompt included.
        device: Where the logits will be. The CPU runs the reference.
        renormalize: Whether the log-softmax comes after the penalties and bans. If not, it comes before.
        kept_tokens: Of a bounded cache, as in `paged_attention`.
        ring_size: Likewise.
        pad_token: What a beam gets when it generates nothing.
        max_end_tokens: The most end tokens of a request, up to 64.
        max_word_tokens: The most tokens in all bad words of a request, and likewise in its stop words.
        embedding_bias: Whether to keep room for a bias in each slot.

    Attributes:
        tokens: int32 `[slots, beams, max_length]`: each running beam's prompt and generated tokens.
        lengths: int32 `[slots, beams]`: the `kv_lens` for attending with the newest tokens.
        cache_indirection: int32 `[slots, beams, max_length or ring_size]`, for `paged_attention`. The prompt
            is read from a request's first beam.
        finished: uint8 `[slots, beams]`: 0 for a beam that is running.
    """

    def __init__(
        self,
        slots: int,
        beams: int,
        vocab_size: int,
        max_length: int,
        *,
        device: torch.device | str,
        renormalize: bool = True,
        kept_tokens: int | None = None,
        ring_size: int | None = None,
        pad_token: int = 0,
        max_end_tokens: int = 8,
        max_word_tokens: int = 64,
        embedding_bias: bool = False,
    ) -> None:
        self._beams, self._vocab_size = checked_integer("beams", beams, 1, MAX_BEAMS), vocab_size
        self._renormalize = bool(renormalize)
        if kept_tokens and ring_size is None:
            raise ValueError("kept_tokens needs ring_size")
        ring_size = 0 if ring_size is None else checked_integer("ring_size", ring_size, 1)
        kept_tokens = checked_integer("kept_tokens", kept_tokens, 0, ring_size - 1) if kept_tokens else 0
        self._requests = Requests(
            slots,
            vocab_size,
            max_length,
            device=device,
            pad_token=pad_token,
            max_end_tokens=checked_integer("max_end_tokens", max_end_tokens, 0, MAX_BEAMS),
            max_word_tokens=max_word_tokens,
            embedding_bias=embedding_bias,
        )

        table = partial(new_table, slots, device)
        self._state: dict[str, Any] = {
            "prompt_lengths": self._requests.tensors["prompt_lengths"],
            "pad_tokens": table(torch.int32, value=pad_token),
            "length_penalty": table(torch.float32),
            "hypothesis_scores": table(torch.float32, beams),
            "hypothesis_counts": table(torch.int32),
            "done": table(torch.uint8, value=1),
        }
        for kind in ("", "hypothesis_"):
            self._state |= {
                f"{kind}tokens": table(torch.int32, beams, max_length, value=pad_token),
                f"{kind}lengths": table(torch.int32, beams),
                f"{kind}cum_log_probs": table(torch.float32, beams),
                f"{kind}log_probs": table(torch.float32, beams, max_length),
            }
        self.tokens: Tensor = self._state["tokens"]
        self.lengths: Tensor = self._state["lengths"]
        self.cache_indirection = table(torch.int32, beams, ring_size or max_length)
        self.finished = table(torch.uint8, beams, value=int(Finished.EMPTY))
        self._beam_prompt_lengths = new_table(slots * beams, device, torch.int32)
        # Each beam as a slot of its own. The last row is for whatever names no slot.
        self._beam_slots = new_table(slots + 1, device, torch.int32, beams, value=NO_SLOT)
        self._beam_slots[:slots] = torch.arange(slots * beams, device=device).view(slots, beams)

        settings = self._requests.tensors
        processing = {name: settings[name] for name in ProcessLogits.parameters() if name in settings}
        for name in ("tokens", "lengths", "finished"):  # each step gives the beams' own
            del processing[name]
        processing |= {"prompt_lengths": self._beam_prompt_lengths, "rows_per_setting": self._beams}
        self._processing = State(ProcessLogits, processing)
        stepping = {
            **{name: settings[name] for name in ("end_tokens", "stop_words", "max_lengths")},
            "finished": self.finished,
            "diversity_rate": table(torch.float32),
            "early_stopping": table(torch.int32),
            "keep_scale": not self._renormalize,
            "cache_indirection": self.cache_indirection,
            "kept_tokens": kept_tokens,
            "ring_size": ring_size,
        }
        self._stepping = State(BeamStep, self._state | stepping)

    def _add(
        self,
        slot: int,
        prompt: Tokens,
        *,
        length_penalty: float = 1.0,
        early_stopping: bool | Literal["never"] = False,
        diversity_rate: float = 0.0,
        **options: Any,
    ) -> None:
        length_penalty = _real("length_penalty", length_penalty, FINITE)
        diversity_rate = _real("diversity_rate", diversity_rate, NOT_NEGATIVE)
        if early_stopping not in _EARLY_STOPPING:
            raise ValueError(f"early_stopping must be False, True or 'never', got {early_stopping!r}")
        if options.get("temperature") == 0:
            raise ValueError("temperature must be positive, got 0")
        self._requests.add(slot, prompt, **options)
        state = self._stepping.arguments
        self.tokens[slot].copy_(self._requests.tokens[slot])
        state["cum_log_probs"][slot, :1].zero_()
        state["cum_log_probs"][slot, 1:].fill_(-math.inf)
        for table, value in (
            (self.lengths, len(prompt)),
            (self._beam_prompt_lengths.view_as(self.lengths), len(prompt)),
            (state["length_penalty"], length_penalty),
            (state["diversity_rate"], diversity_rate),
            (state["early_stopping"], _EARLY_STOPPING.index(early_stopping)),
        ):
            table[slot].fill_(value)
        for table in (self.finished, self.cache_indirection, state["hypothesis_counts"], state["done"]):
            table[slot].zero_()

    @implemented_by(_add)
    def add(
        self,
        slot: int,
        prompt: Tokens,
        *,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        end_tokens: int | Tokens = (),
        length_penalty: float = 1.0,
        early_stopping: bool | Literal["never"] = False,
        diversity_rate: float = 0.0,
        temperature: float = 1.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        no_repeat_ngram_size: int = 0,
        bad_words: Sequence[Tokens] = (),
        stop_words: Sequence[Tokens] = (),
        embedding_bias: Tensor | None = None,
    ) -> None:
        """Starts a request in `slot`, in the place of any other. A refused request changes nothing.

        Other arguments than these are as in `Decoder.add`.

        Args:
            length_penalty: A sequence's score is its log-probability / generated tokens ** length_penalty.
            early_stopping: Once as many sequences as there are beams have ended, the search stops: if True at
                once; if False when no beam would now score better; if "never" when none ever could.
            diversity_rate: Times a beam's number, is added to its candidates' log-probabilities to rank them.
            temperature: Must be positive.
        """

    def remove(self, slot: int) -> None:
        """Empties a slot, whether or not its request has finished."""
        self._requests.remove(slot)
        self.finished[slot].fill_(int(Finished.EMPTY))
        self._state["done"][slot].fill_(1)
        prompt_lengths = self._beam_prompt_lengths.view_as(self.lengths)
        for table in (self.lengths, prompt_lengths, self._state["hypothesis_counts"]):
            table[slot].zero_()

    def step(
        self,
        logits: Tensor,
        slots: Tensor | None = None,
        *,
        out: Tensor | None = None,
        parents: Tensor | None = None,
    ) -> Tensor:
        """Extends the beams of each running request that has a row. It never waits for the GPU.

        Args:
            logits: float32, float16 or bfloat16 `[rows, beams, at least vocab_size]`, or with the first two
                axes as one. Left unchanged. In a request's first step, only its first beam's count.
            slots: int32 `[rows]`: each row's slot, or -1. None may repeat. By default row i is slot i.
            out: Where to write the tokens.
            parents: int32 `[rows, beams]`. Receives the beam that each new one continues.

        Returns:
            int32 `[rows, beams]`: each beam's new token, or `pad_token`. A bad value gives -1.
        """
        shape = require_tensor("logits", logits).shape
        expect("slots", slots, INDEX, ("rows",))
        rows, beams = (self.tokens if slots is None else slots).shape[0], self._beams
        # `expect` is too slow for every step, and so only words the refusal.
        if logits.dtype not in LOGITS or shape[:-1] not in ((rows, beams), (rows * beams,)):
            expect("logits", logits, LOGITS, (rows, beams, "columns"), (rows * beams, "columns"))
        if shape[-1] < self._vocab_size:
            raise ValueError(f"logits must have at least {self._vocab_size} columns, got {shape[-1]}")
        if not logits.is_meta:
            expect_device(self.tokens.device, logits=logits, slots=slots)
        if out is None:
            out = logits.new_empty((rows, beams), dtype=torch.int32)
        if logits.requires_grad:
            logits = logits.detach()
        self._process_and_step(logits.flatten(0, -2), slots, out, parents)
        return out

    def all_finished(self) -> bool:
        """Whether no request is running. It waits for the GPU."""
        return bool(self.finished.all())

    def gather(self) -> Beams:
        """Each slot's best sequences so far. It changes nothing, and never waits for the GPU."""
        return self._gather(slice(None))

    def result(self, slot: int) -> list[Hypothesis]:
        """One request's best sequences so far, best first. It waits for the GPU."""
        slot = self._requests.checked_slot(slot)
        finished, begin = int(self.finished[slot, 0]), int(self._state["prompt_lengths"][slot])
        if finished & Finished.EMPTY:
            raise ValueError(f"slot {slot} holds no request")
        if finished & Finished.BAD_VALUE:
            return [Hypothesis([], [], math.nan, "bad_value")]
        tokens, lengths, scores, _, log_probs = (
            part[0].cpu() for part in self._gather(slice(slot, slot + 1))
        )
        end_tokens, stop_words, limit = (
            self._requests.tensors[name][slot].cpu() for name in ("end_tokens", "stop_words", "max_lengths")
        )

        def hypothesis(rank: int, length: int) -> Hypothesis:
            history = tokens[rank, :length].tolist()
            reasons = {
                "end_token": length > begin and history[-1] in end_tokens,
                "stop_word": length > begin and ends_with_word(stop_words, history),
                "length": length >= limit,
                "invalid_logits": finished & Finished.INVALID_LOGITS,
            }
            reason = next((name for name, holds in reasons.items() if holds), None)
            return Hypothesis(
                history[begin:], log_probs[rank, : length - begin].tolist(), float(scores[rank]), reason
            )

        return [
            hypothesis(rank, length)
            for rank, length in enumerate(lengths.tolist())
            if scores[rank] > -math.inf
        ]

    def _gather(self, slots: slice) -> Beams:
        found = gathered(
            {name: table[slots] for name, table in (self._state | {"finished": self.finished}).items()}
        )
        return Beams(**{name.removeprefix("out_"): tensor for name, tensor in found.items()})

    @several_launches
    def _process_and_step(
        self, logits: Tensor, slots: Tensor | None, out: Tensor, parents: Tensor | None
    ) -> None:
        step = {"logits": self._processed(logits, slots), "slots": slots, "out": out, "parents": parents}
        BEAM_STEP.run_with(self._stepping, step)

    def _processed(self, logits: Tensor, slots: Tensor | None) -> Tensor:
        """The penalties and bans, for each beam as if it were a request of its own."""
        if not self._renormalize:
            logits = logits[:, : self._vocab_size].log_softmax(1, dtype=torch.float32)
        if slots is not None:
            slots = self._beam_slots.to(slots.device)[slots.clamp(NO_SLOT, len(self.tokens))].flatten()
        out = logits.new_empty((logits.shape[0], self._vocab_size), dtype=torch.float32)
        given = {
            "logits": logits,
            "out": out,
            "tokens": self.tokens.flatten(0, 1),
            "lengths": self.lengths.flatten(),
            "slots": slots,
            "finished": self.finished.flatten(),
        }
        PROCESS_LOGITS.run_with(self._processing, given)
        return out


def _real(name: str, value: object, setting: Setting) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}")
    if not setting.low <= float(value) <= setting.high:
        raise ValueError(f"{name} must be {setting.needs}, got {value}")
    return float(value)
