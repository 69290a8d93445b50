"""The checks of the beam search operations that need arithmetic, or values."""

import math

from torch import Tensor

from attngen._core.checks import expect, expect_within
from attngen._families.generation.reference.decoder_checks import check_slots
from attngen._families.generation.reference.settings import LOGITS
from attngen._families.generation.reference.words import check_words
from attngen_families.generation.beam_search import BeamStep, GatherBeams
from attngen_families.generation.decoder import NO_SLOT, Finished


def is_bad(finished: Tensor | None, slot: int) -> bool:
    return finished is not None and bool((finished[slot] & Finished.BAD_VALUE).any())


def is_running(finished: Tensor | None, slot: int) -> bool:
    """Only then are the request's values in use."""
    if finished is None:
        return True
    return not (finished[slot].all() or (finished[slot] & (Finished.EMPTY | Finished.BAD_VALUE)).any())


def check_step(step: BeamStep) -> None:
    slots = step.size.slots
    expect("logits", step.logits, LOGITS, (step.out.numel(), "vocab"))
    check_slots(step.slots, slots)
    for slot in range(slots) if step.slots is None else step.slots.tolist():
        if slot != NO_SLOT and is_running(step.finished, slot) and not _is_done(step, slot):
            _check_request(step, slot)


def check_gather(gather: GatherBeams) -> None:
    for slot in range(len(gather.tokens)):
        count = 0 if gather.hypothesis_counts is None else int(gather.hypothesis_counts[slot])
        if is_bad(gather.finished, slot) or (_is_done(gather, slot) and count == 0):
            continue
        _check_scoring(gather, slot)
        if not _is_done(gather, slot):
            _check_beams(gather, slot)
        if count and gather.hypothesis_lengths is not None:
            _check_lengths(gather, slot, "hypothesis_lengths", gather.hypothesis_lengths[slot, :count])


# These check values as templates/generation/beam_search/inspect.cuh does.


def _check_request(step: BeamStep, slot: int) -> None:
    vocab = step.logits.shape[1]
    _check_beams(step, slot)
    _check_scoring(step, slot)
    _expect_finite("diversity_rate", step.diversity_rate, slot)
    if step.end_tokens is not None:
        expect_within("end_tokens", step.end_tokens[slot], -1, vocab)
    if step.stop_words is not None:
        check_words("stop_words", step.stop_words[slot], vocab)
    if step.max_lengths is not None:
        expect_within("max_lengths", step.max_lengths[slot], 0)


def _check_beams(state: BeamStep | GatherBeams, slot: int) -> None:
    _check_lengths(state, slot, "lengths", state.lengths[slot])
    if not (state.cum_log_probs[slot] < math.inf).all():
        raise ValueError(f"cum_log_probs must be finite or -inf, got {state.cum_log_probs[slot].tolist()}")


def _check_lengths(state: BeamStep | GatherBeams, slot: int, name: str, lengths: Tensor) -> None:
    expect_within(name, lengths, 0, state.tokens.shape[2] + 1)
    expect_within("prompt_lengths", state.prompt_lengths[slot], 0, int(lengths.min()) + 1)


def _check_scoring(state: BeamStep | GatherBeams, slot: int) -> None:
    if state.hypothesis_counts is not None:
        expect_within("hypothesis_counts", state.hypothesis_counts[slot], 0, state.tokens.shape[1] + 1)
    _expect_finite("length_penalty", state.length_penalty, slot)


def _expect_finite(name: str, values: Tensor | None, slot: int) -> None:
    if values is not None and not values[slot].isfinite():
        raise ValueError(f"{name} must be finite, got {float(values[slot])}")


def _is_done(state: BeamStep | GatherBeams, slot: int) -> bool:
    return state.done is not None and bool(state.done[slot])
