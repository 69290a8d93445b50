"""The arguments of the beam search operations, which templates/include/attngen/beam_search.h describes.

They are in the order of templates/binding/beam_search.cpp.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._checks import INDEX, expect, expect_within

from ._decoder_arguments import NO_SLOT, Finished
from ._settings import LOGITS

MAX_BEAMS = 64
DONE = Finished.END_TOKEN | Finished.STOP_WORD | Finished.LENGTH
FLOAT = (torch.float32,)
FLAGS = (torch.uint8, torch.bool)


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


class BeamTrace(NamedTuple):
    tree_tokens: Tensor
    tree_parents: Tensor
    lengths: Tensor
    tokens: Tensor
    tree_log_probs: Tensor | None = None
    log_probs: Tensor | None = None


class WordCollection(NamedTuple):
    addresses: Tensor
    widths: Tensor
    out: Tensor


def check_step(step: BeamStep) -> None:
    """Of the tensors that users pass. The others are made or checked by this package's own callers."""
    slots, width, _ = step.tokens.shape
    expect("slots", step.slots, INDEX, ("rows",))
    rows = slots if step.slots is None else len(step.slots)
    expect("logits", step.logits, LOGITS, (rows * width, "vocab"))
    expect("out", step.out, INDEX, (rows, width))
    expect("parents", step.parents, INDEX, (rows, width))
    check_step_values(step)


def check_step_values(step: BeamStep) -> None:
    """Waits for the device."""
    slots, _, max_length = step.tokens.shape
    expect_within("lengths", step.lengths, 0, max_length + 1)
    expect_within("prompt_lengths", step.prompt_lengths, 0, max_length + 1)
    if step.slots is not None:
        expect_within("slots", step.slots, NO_SLOT, slots)
        used = step.slots[step.slots != NO_SLOT]
        if len(torch.unique(used)) < len(used):
            raise ValueError(f"slots must not repeat, got {used.tolist()}")


def check_trace_values(trace: BeamTrace) -> None:
    _, width, max_length = trace.tokens.shape
    expect_within("lengths", trace.lengths, 0, max_length + 1)
    used = torch.arange(max_length, device=trace.lengths.device) < trace.lengths.amax(1)[:, None, None]
    expect_within("the parents in use", trace.tree_parents * used, 0, width)


def check_collection_values(lists: WordCollection) -> None:
    expect_within("the widths of word lists", lists.widths, 0, lists.out.shape[2] + 1)
