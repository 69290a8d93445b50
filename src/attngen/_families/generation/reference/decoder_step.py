"""One step of the decoder, a request at a time."""

import torch
from torch import Tensor

from attngen._core.checks import INDEX, expect, expect_within
from attngen._families.generation.reference.decoder_arguments import (
    NO_SLOT,
    STEP_WRITES,
    Finished,
    StepArguments,
    check_request,
    check_shapes,
    check_slots,
    generated_count,
    running_slots,
    setting_of,
    slots_of,
)
from attngen._families.generation.reference.process_logits import processed
from attngen._families.generation.reference.sample import NO_TOKEN, sample
from attngen._families.generation.reference.words import check_words, ends_with_word
from attngen._families.generation.reference.written import expect_written_apart


def decoder_step(arguments: StepArguments) -> None:
    _check(arguments)
    arguments.out.fill_(arguments.pad_token)
    for row, slot in enumerate(slots_of(arguments)):
        if slot == NO_SLOT:
            continue
        if finished := int(arguments.finished[slot]):
            if finished & Finished.BAD_VALUE:
                arguments.out[row] = NO_TOKEN
            continue
        if arguments.lengths[slot] >= _limit(arguments, slot):
            arguments.finished[slot] = Finished.LENGTH
            continue
        token, log_prob = _draw(arguments, row, slot)
        if token == NO_TOKEN:
            arguments.finished[slot] = Finished.INVALID_LOGITS
            continue
        arguments.out[row] = token
        _decay_top_p(arguments, slot, token)
        arguments.finished[slot] = _append(arguments, slot, token, log_prob)


def _check(arguments: StepArguments) -> None:
    check_shapes(arguments, arguments.vocab_size)
    slots = len(arguments.tokens)
    expect("out", arguments.out, INDEX, arguments.logits.shape[:1])
    expect("finished", arguments.finished, (torch.uint8,), (slots,))
    expect("stop_words", arguments.stop_words, INDEX, (slots, 2, "width"))
    expect("max_lengths", arguments.max_lengths, INDEX, (slots,))
    expect("log_probs", arguments.log_probs, (torch.float32,), arguments.tokens.shape)
    for name in ("current_top_p", "cum_log_probs"):
        expect(name, getattr(arguments, name), (torch.float32,), (slots,))
    for name in ("top_p_decay", "top_p_floor", "top_p_reset_token"):
        if arguments.current_top_p is None and getattr(arguments, name) is not None:
            raise ValueError(f"{name} needs current_top_p")
    expect_written_apart(arguments._asdict(), STEP_WRITES)
    check_slots(arguments.slots, slots)
    for slot in running_slots(arguments):
        _check_values(arguments, slot)


def _check_values(arguments: StepArguments, slot: int) -> None:
    check_request(arguments, slot, slot, arguments.vocab_size)
    if arguments.stop_words is not None:
        check_words("stop_words", arguments.stop_words[slot], arguments.vocab_size)
    if arguments.max_lengths is not None:
        expect_within("max_lengths", arguments.max_lengths[slot], 0)
    if arguments.current_top_p is not None and not 0 <= (top_p := float(arguments.current_top_p[slot])) <= 1:
        raise ValueError(f"current_top_p must be from 0 to 1, got {top_p}")


def _limit(arguments: StepArguments, slot: int) -> int:
    capacity = arguments.tokens.shape[1]
    return capacity if arguments.max_lengths is None else min(capacity, int(arguments.max_lengths[slot]))


def _draw(arguments: StepArguments, row: int, slot: int) -> tuple[int, Tensor]:
    options = {name: setting_of(arguments, name, slot) for name in ("top_k", "top_p", "min_p", "seed")}
    if arguments.current_top_p is not None:
        options["top_p"] = arguments.current_top_p[slot]
    token, log_prob = sample(
        processed(arguments, arguments.logits[row, : arguments.vocab_size], slot, slot)[None],
        temperature=float(setting_of(arguments, "temperature", slot) > 0),  # the logits are divided by now
        offset=generated_count(arguments, slot),
        return_log_probs=True,
        out=None,
        **options,
    )
    return int(token), log_prob[0]


def _decay_top_p(arguments: StepArguments, slot: int, token: int) -> None:
    if (current := arguments.current_top_p) is None:
        return
    if token == setting_of(arguments, "top_p_reset_token", slot):
        current[slot] = setting_of(arguments, "top_p", slot)
    else:
        decayed = current[slot] * setting_of(arguments, "top_p_decay", slot)
        current[slot] = decayed.maximum(setting_of(arguments, "top_p_floor", slot))


def _append(arguments: StepArguments, slot: int, token: int, log_prob: Tensor) -> Finished:
    position = int(arguments.lengths[slot])
    arguments.tokens[slot, position] = token
    if arguments.log_probs is not None:
        arguments.log_probs[slot, position] = log_prob
    if arguments.cum_log_probs is not None:
        arguments.cum_log_probs[slot] += log_prob

    finished = Finished(0)
    if arguments.end_tokens is not None and token in arguments.end_tokens[slot]:
        finished |= Finished.END_TOKEN
        if arguments.drop_end_token:
            return finished
    arguments.lengths[slot] = length = position + 1
    history = arguments.tokens[slot, :length].tolist()
    if arguments.stop_words is not None and ends_with_word(arguments.stop_words[slot], history):
        finished |= Finished.STOP_WORD
    if length >= _limit(arguments, slot):
        finished |= Finished.LENGTH
    return finished
