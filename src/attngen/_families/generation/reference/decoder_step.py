"""One step of the decoder, a request at a time."""

from typing import Any

from torch import Tensor

from attngen._core.checks import expect_within
from attngen._core.declared import checked
from attngen._families.generation.reference.decoder_checks import (
    check_request,
    check_sizes,
    check_slots,
    generated_count,
    running_slots,
    setting_of,
    slots_of,
)
from attngen._families.generation.reference.process_logits import processed
from attngen._families.generation.reference.sample import NO_TOKEN, sample
from attngen._families.generation.reference.words import check_words, ends_with_word
from attngen_families.generation.decoder import NO_SLOT, DecoderStep, Finished


def decoder_step(**given: Any) -> None:
    call = checked(DecoderStep, given)
    check_sizes(call, call.vocab_size)
    check_slots(call.slots, call.size.slots)
    for slot in running_slots(call):
        _check_values(call, slot)
    call.out.fill_(call.pad_token)
    for row, slot in enumerate(slots_of(call)):
        if slot == NO_SLOT:
            continue
        if finished := int(call.finished[slot]):
            if finished & Finished.BAD_VALUE:
                call.out[row] = NO_TOKEN
            continue
        if call.lengths[slot] >= _limit(call, slot):
            call.finished[slot] = Finished.LENGTH
            continue
        token, log_prob = _draw(call, row, slot)
        if token == NO_TOKEN:
            call.finished[slot] = Finished.INVALID_LOGITS
            continue
        call.out[row] = token
        _decay_top_p(call, slot, token)
        call.finished[slot] = _append(call, slot, token, log_prob)


def _check_values(call: DecoderStep, slot: int) -> None:
    check_request(call, slot, slot, call.vocab_size)
    if call.stop_words is not None:
        check_words("stop_words", call.stop_words[slot], call.vocab_size)
    if call.max_lengths is not None:
        expect_within("max_lengths", call.max_lengths[slot], 0)
    if call.current_top_p is not None and not 0 <= (top_p := float(call.current_top_p[slot])) <= 1:
        raise ValueError(f"current_top_p must be from 0 to 1, got {top_p}")


def _limit(call: DecoderStep, slot: int) -> int:
    capacity = call.tokens.shape[1]
    return capacity if call.max_lengths is None else min(capacity, int(call.max_lengths[slot]))


def _draw(call: DecoderStep, row: int, slot: int) -> tuple[int, Tensor]:
    options = {name: setting_of(call, name, slot) for name in ("top_k", "top_p", "min_p", "seed")}
    if call.current_top_p is not None:
        options["top_p"] = call.current_top_p[slot]
    token, log_prob = sample(
        processed(call, call.logits[row, : call.vocab_size], slot, slot)[None],
        temperature=float(setting_of(call, "temperature", slot) > 0),  # the logits are divided by now
        offset=generated_count(call, slot),
        return_log_probs=True,
        out=None,
        **options,
    )
    return int(token), log_prob[0]


def _decay_top_p(call: DecoderStep, slot: int, token: int) -> None:
    if (current := call.current_top_p) is None:
        return
    if token == setting_of(call, "top_p_reset_token", slot):
        current[slot] = setting_of(call, "top_p", slot)
    else:
        decayed = current[slot] * setting_of(call, "top_p_decay", slot)
        current[slot] = decayed.maximum(setting_of(call, "top_p_floor", slot))


def _append(call: DecoderStep, slot: int, token: int, log_prob: Tensor) -> int:
    position = int(call.lengths[slot])
    call.tokens[slot, position] = token
    if call.log_probs is not None:
        call.log_probs[slot, position] = log_prob
    if call.cum_log_probs is not None:
        call.cum_log_probs[slot] += log_prob

    finished = 0
    if call.end_tokens is not None and token in call.end_tokens[slot]:
        finished |= Finished.END_TOKEN
        if call.drop_end_token:
            return finished
    call.lengths[slot] = length = position + 1
    history = call.tokens[slot, :length].tolist()
    if call.stop_words is not None and ends_with_word(call.stop_words[slot], history):
        finished |= Finished.STOP_WORD
    if length >= _limit(call, slot):
        finished |= Finished.LENGTH
    return finished
