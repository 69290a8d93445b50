"""The arguments of the decoder's two operations, which templates/include/attngen/decoder.h describes.

They are in the order of templates/binding/decoder.cpp.
"""

from enum import IntFlag
from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import INDEX, LARGEST_INT, expect, expect_within
from attngen._families.generation.reference.settings import LOGITS, SETTINGS, check_values
from attngen._families.generation.reference.words import check_words

NO_SLOT = -1
FLAGS = (torch.uint8, torch.bool)


class Finished(IntFlag):
    END_TOKEN = 1
    STOP_WORD = 2
    LENGTH = 4
    EMPTY = 8
    INVALID_LOGITS = 16
    BAD_VALUE = 32


class ProcessArguments(NamedTuple):
    logits: Tensor
    out: Tensor
    tokens: Tensor
    lengths: Tensor
    prompt_lengths: Tensor | None = None
    slots: Tensor | None = None
    embedding_bias: Tensor | None = None
    temperature: Tensor | None = None
    repetition_penalty: Tensor | None = None
    presence_penalty: Tensor | None = None
    frequency_penalty: Tensor | None = None
    min_new_tokens: Tensor | None = None
    end_tokens: Tensor | None = None
    no_repeat_ngram_size: Tensor | None = None
    bad_words: Tensor | None = None
    allows_virtual_tokens: bool = False
    rows_per_setting: int = 1
    finished: Tensor | None = None


class StepArguments(NamedTuple):
    logits: Tensor
    out: Tensor
    finished: Tensor
    vocab_size: int
    tokens: Tensor
    lengths: Tensor
    prompt_lengths: Tensor | None = None
    slots: Tensor | None = None
    embedding_bias: Tensor | None = None
    temperature: Tensor | None = None
    repetition_penalty: Tensor | None = None
    presence_penalty: Tensor | None = None
    frequency_penalty: Tensor | None = None
    min_new_tokens: Tensor | None = None
    end_tokens: Tensor | None = None
    no_repeat_ngram_size: Tensor | None = None
    bad_words: Tensor | None = None
    allows_virtual_tokens: bool = False
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    seed: Tensor | None = None
    current_top_p: Tensor | None = None
    top_p_decay: Tensor | None = None
    top_p_floor: Tensor | None = None
    top_p_reset_token: Tensor | None = None
    stop_words: Tensor | None = None
    max_lengths: Tensor | None = None
    log_probs: Tensor | None = None
    cum_log_probs: Tensor | None = None
    pad_token: int = 0
    drop_end_token: bool = False


Arguments = ProcessArguments | StepArguments

PROCESS_WRITES = ("out", "finished")
STEP_WRITES = ("out", "finished", "tokens", "lengths", "current_top_p", "log_probs", "cum_log_probs")


def check_shapes(arguments: Arguments, vocab: int, rows_per_setting: int = 1) -> None:
    """Of the arguments that both operations have."""
    logits, tokens = arguments.logits, arguments.tokens
    expect("logits", logits, LOGITS, ("rows", "columns"))
    if not 0 < vocab <= logits.shape[1]:
        raise ValueError(f"logits must have at least {max(vocab, 1)} columns, got {logits.shape[1]}")
    expect("tokens", tokens, INDEX, ("slots", "max_length"))
    rows, slots = len(logits), len(tokens)
    if arguments.slots is None and rows != slots:
        raise ValueError(f"without slots, logits must have a row for each of the {slots} slots, got {rows}")
    if rows_per_setting < 1 or slots % rows_per_setting:
        raise ValueError(f"rows_per_setting must divide the {slots} slots, got {rows_per_setting}")
    expect("slots", arguments.slots, INDEX, (rows,))
    expect("lengths", arguments.lengths, INDEX, (slots,))
    expect("finished", arguments.finished, FLAGS, (slots,))
    expect("prompt_lengths", arguments.prompt_lengths, INDEX, (slots,))
    requests = slots // rows_per_setting
    expect("embedding_bias", arguments.embedding_bias, LOGITS, (requests, vocab))
    expect("end_tokens", arguments.end_tokens, INDEX, (requests, "count"))
    expect("bad_words", arguments.bad_words, INDEX, (requests, 2, "width"))
    for name, setting in SETTINGS.items():
        expect(name, getattr(arguments, name, None), (setting.dtype,), (requests,))


def check_slots(slots: Tensor | None, count: int, *, distinct: bool = True) -> None:
    if slots is None:
        return
    expect_within("slots", slots, NO_SLOT, count)
    used = slots[slots != NO_SLOT]
    if distinct and len(torch.unique(used)) < len(used):
        raise ValueError(f"slots must not repeat, got {used.tolist()}")


def running_slots(arguments: Arguments) -> list[int]:
    """Only their values are in use."""
    slots = (slot for slot in slots_of(arguments) if slot != NO_SLOT)
    return [slot for slot in slots if arguments.finished is None or not arguments.finished[slot]]


def check_request(arguments: Arguments, slot: int, request: int, vocab: int) -> None:
    """The values that both operations read, as templates/generation/decoder/inspect.h checks them."""
    expect_within("lengths", arguments.lengths[slot], 0, arguments.tokens.shape[1] + 1)
    length, generated = int(arguments.lengths[slot]), generated_count(arguments, slot)
    if arguments.prompt_lengths is not None:
        expect_within("prompt_lengths", arguments.prompt_lengths[slot], 0, length + 1)
    for name in SETTINGS:
        if (values := getattr(arguments, name, None)) is not None:
            check_values(name, values[request])
    if generated == 0:
        end = LARGEST_INT + 1 if arguments.allows_virtual_tokens else vocab
        expect_within("tokens of a prompt", arguments.tokens[slot, :length], 0, end)
    if arguments.bad_words is not None:
        check_words("bad_words", arguments.bad_words[request], vocab)
    is_step = isinstance(arguments, StepArguments)
    if arguments.end_tokens is not None and (
        is_step or generated < setting_of(arguments, "min_new_tokens", request)
    ):
        expect_within("end_tokens", arguments.end_tokens[request], -1, vocab)


def slots_of(arguments: Arguments) -> list[int]:
    return list(range(len(arguments.logits))) if arguments.slots is None else arguments.slots.tolist()


def setting_of(arguments: Arguments, name: str, request: int) -> Tensor:
    values: Tensor | None = getattr(arguments, name)
    if values is None:
        return arguments.logits.new_tensor(SETTINGS[name].off, dtype=SETTINGS[name].dtype)
    return values[request]


def generated_count(arguments: Arguments, slot: int) -> int:
    prompt = 0 if arguments.prompt_lengths is None else int(arguments.prompt_lengths[slot])
    return int(arguments.lengths[slot]) - prompt
