"""Bias, temperature, penalties and bans. Each operation rounds to float32, as in the kernel."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from attngen._core.declared import checked
from attngen._core.overlap import is_same_view, require_apart
from attngen._families.generation.reference.decoder_checks import (
    Call,
    check_request,
    check_sizes,
    check_slots,
    generated_count,
    running_slots,
    setting_of,
    slots_of,
)
from attngen._families.generation.reference.words import ends_with, unpack_words
from attngen_families.generation.decoder import NO_SLOT, ProcessLogits


def process_logits(**given: Any) -> None:
    call = checked(ProcessLogits, given)
    vocab, rows_per_setting = call.size.vocab, call.rows_per_setting or 1
    check_sizes(call, vocab, rows_per_setting)
    if not is_same_view(call.out, call.logits[:, :vocab]):
        require_apart("out", call.out, logits=call.logits)
    check_slots(call.slots, call.size.slots, distinct=False)
    for slot in running_slots(call):
        check_request(call, slot, slot // rows_per_setting, vocab)
    for row, slot in enumerate(slots_of(call)):
        if slot != NO_SLOT:
            request = slot // rows_per_setting
            call.out[row] = processed(call, call.logits[row, :vocab], slot, request)


def processed(call: Call, logits: Tensor, slot: int, request: int) -> Tensor:
    """One row, by the history of `slot` and the settings of `request`."""
    history, vocab = call.tokens[slot, : call.lengths[slot].clamp_min(0)], len(logits)
    x = logits.float()
    if call.embedding_bias is not None:
        x = x + call.embedding_bias[request].float()
    if (temperature := setting_of(call, "temperature", request)) > 0:
        x = x / temperature

    repetition, presence, frequency = (
        setting_of(call, f"{kind}_penalty", request) for kind in ("repetition", "presence", "frequency")
    )
    counts = history[(history >= 0) & (history < vocab)].bincount(minlength=vocab)
    penalised = torch.where(x < 0, x * repetition, x / repetition) - (presence + frequency * counts)
    x = torch.where(counts > 0, penalised, x)
    banned = _banned(call, history.tolist(), slot, request)
    x[[token for token in banned if 0 <= token < vocab]] = -math.inf
    return x


def _banned(call: Call, history: list[int], slot: int, request: int) -> Iterator[int]:
    too_short = generated_count(call, slot) < setting_of(call, "min_new_tokens", request)
    if too_short and call.end_tokens is not None:
        yield from call.end_tokens[request].tolist()
    words = [] if call.bad_words is None else unpack_words(call.bad_words[request])
    if (size := int(setting_of(call, "no_repeat_ngram_size", request))) > 0:
        words += [history[start : start + size] for start in range(len(history) - size + 1)]
    yield from (word[-1] for word in words if ends_with(history, word[:-1]))
