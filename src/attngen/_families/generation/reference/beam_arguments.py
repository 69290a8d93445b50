"""The arguments of the beam search operations, which templates/include/attngen/beam_search.h describes.

They are in the order of templates/binding/beam_search.cpp.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import INDEX, expect, expect_within
from attngen._core.overlap import is_same_view
from attngen._families.generation.reference.decoder_arguments import NO_SLOT, Finished, check_slots
from attngen._families.generation.reference.settings import LOGITS
from attngen._families.generation.reference.words import check_words
from attngen._families.generation.reference.written import expect_written_apart

MAX_BEAMS = 64
DONE = Finished.END_TOKEN | Finished.STOP_WORD | Finished.LENGTH
FLOAT = (torch.float32,)


class BeamStep(NamedTuple):
    logits: Tensor
    out: Tensor
    finished: Tensor
    tokens: Tensor
    lengths: Tensor
    cum_log_probs: Tensor
    prompt_lengths: Tensor
    pad_tokens: Tensor
    log_probs: Tensor | None = None
    length_penalty: Tensor | None = None
    hypothesis_tokens: Tensor | None = None
    hypothesis_lengths: Tensor | None = None
    hypothesis_cum_log_probs: Tensor | None = None
    hypothesis_log_probs: Tensor | None = None
    hypothesis_scores: Tensor | None = None
    hypothesis_counts: Tensor | None = None
    done: Tensor | None = None
    slots: Tensor | None = None
    parents: Tensor | None = None
    end_tokens: Tensor | None = None
    stop_words: Tensor | None = None
    max_lengths: Tensor | None = None
    diversity_rate: Tensor | None = None
    early_stopping: Tensor | None = None
    keep_scale: bool = False
    cache_indirection: Tensor | None = None
    next_cache_indirection: Tensor | None = None
    kept_tokens: int = 0
    ring_size: int = 0
    trtllm_rules: bool = False
    worst_scores: Tensor | None = None
    tree_tokens: Tensor | None = None
    tree_parents: Tensor | None = None
    tree_log_probs: Tensor | None = None


class BeamGather(NamedTuple):
    scores: Tensor
    out_tokens: Tensor
    out_lengths: Tensor
    out_cum_log_probs: Tensor
    out_log_probs: Tensor | None
    tokens: Tensor
    lengths: Tensor
    cum_log_probs: Tensor
    prompt_lengths: Tensor
    pad_tokens: Tensor
    log_probs: Tensor | None = None
    length_penalty: Tensor | None = None
    hypothesis_tokens: Tensor | None = None
    hypothesis_lengths: Tensor | None = None
    hypothesis_cum_log_probs: Tensor | None = None
    hypothesis_log_probs: Tensor | None = None
    hypothesis_scores: Tensor | None = None
    hypothesis_counts: Tensor | None = None
    done: Tensor | None = None
    finished: Tensor | None = None


class BeamTrace(NamedTuple):
    tree_tokens: Tensor
    tree_parents: Tensor
    lengths: Tensor
    tokens: Tensor
    tree_log_probs: Tensor | None = None
    log_probs: Tensor | None = None
    finished: Tensor | None = None


class WordCollection(NamedTuple):
    addresses: Tensor
    widths: Tensor
    out: Tensor
    finished: Tensor | None = None


_SEQUENCES = ("tokens", "lengths", "cum_log_probs", "log_probs")
STEP_WRITES = (
    *("out", "parents", "finished", "done", "worst_scores"),
    *("cache_indirection", "next_cache_indirection"),
    *_SEQUENCES,
    *(f"hypothesis_{name}" for name in (*_SEQUENCES, "scores", "counts")),
    *("tree_tokens", "tree_parents", "tree_log_probs"),
)
GATHER_WRITES = ("scores", *(f"out_{name}" for name in _SEQUENCES))


def is_bad(finished: Tensor | None, slot: int) -> bool:
    return finished is not None and bool((finished[slot] & Finished.BAD_VALUE).any())


def is_running(finished: Tensor | None, slot: int) -> bool:
    """Only then are the request's values in use."""
    if finished is None:
        return True
    return not (finished[slot].all() or (finished[slot] & (Finished.EMPTY | Finished.BAD_VALUE)).any())


def check_step(step: BeamStep) -> None:
    """Of the tensors that users pass. The others are made or checked by this package's own callers."""
    slots, width, _ = step.tokens.shape
    expect("slots", step.slots, INDEX, ("rows",))
    rows = slots if step.slots is None else len(step.slots)
    expect("logits", step.logits, LOGITS, (rows * width, "vocab"))
    expect("out", step.out, INDEX, (rows, width))
    expect("parents", step.parents, INDEX, (rows, width))
    tensors = step._asdict()
    if is_same_view(step.cache_indirection, step.next_cache_indirection):
        del tensors["next_cache_indirection"]
    expect_written_apart(tensors, STEP_WRITES)
    check_slots(step.slots, slots)
    for slot in range(slots) if step.slots is None else step.slots.tolist():
        if slot != NO_SLOT and is_running(step.finished, slot) and not _is_done(step, slot):
            _check_request(step, slot)


def check_gather(gather: BeamGather) -> None:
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


def _check_beams(state: BeamStep | BeamGather, slot: int) -> None:
    _check_lengths(state, slot, "lengths", state.lengths[slot])
    if not (state.cum_log_probs[slot] < math.inf).all():
        raise ValueError(f"cum_log_probs must be finite or -inf, got {state.cum_log_probs[slot].tolist()}")


def _check_lengths(state: BeamStep | BeamGather, slot: int, name: str, lengths: Tensor) -> None:
    expect_within(name, lengths, 0, state.tokens.shape[2] + 1)
    expect_within("prompt_lengths", state.prompt_lengths[slot], 0, int(lengths.min()) + 1)


def _check_scoring(state: BeamStep | BeamGather, slot: int) -> None:
    if state.hypothesis_counts is not None:
        expect_within("hypothesis_counts", state.hypothesis_counts[slot], 0, state.tokens.shape[1] + 1)
    _expect_finite("length_penalty", state.length_penalty, slot)


def _expect_finite(name: str, values: Tensor | None, slot: int) -> None:
    if values is not None and not values[slot].isfinite():
        raise ValueError(f"{name} must be finite, got {float(values[slot])}")


def _is_done(state: BeamStep | BeamGather, slot: int) -> bool:
    return state.done is not None and bool(state.done[slot])
