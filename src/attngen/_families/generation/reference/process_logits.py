"""Bias, temperature, penalties and bans. Each operation rounds to float32, as in the kernel."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from attngen._core.checks import expect
from attngen._core.overlap import is_same_view
from attngen._families.generation.reference.decoder_arguments import (
    NO_SLOT,
    PROCESS_WRITES,
    Arguments,
    ProcessArguments,
    check_request,
    check_shapes,
    check_slots,
    generated_count,
    running_slots,
    setting_of,
    slots_of,
)
from attngen._families.generation.reference.words import ends_with, unpack_words
from attngen._families.generation.reference.written import expect_written_apart


def process_logits(arguments: ProcessArguments) -> None:
    expect("out", arguments.out, (torch.float32,), (len(arguments.logits), "vocab"))
    vocab = arguments.out.shape[1]
    check_shapes(arguments, vocab, arguments.rows_per_setting)
    tensors = arguments._asdict()
    if is_same_view(arguments.out, arguments.logits[:, :vocab]):
        del tensors["logits"]
    expect_written_apart(tensors, PROCESS_WRITES)
    check_slots(arguments.slots, len(arguments.tokens), distinct=False)
    for slot in running_slots(arguments):
        check_request(arguments, slot, slot // arguments.rows_per_setting, vocab)
    for row, slot in enumerate(slots_of(arguments)):
        if slot != NO_SLOT:
            request = slot // arguments.rows_per_setting
            arguments.out[row] = processed(arguments, arguments.logits[row, :vocab], slot, request)


def processed(arguments: Arguments, logits: Tensor, slot: int, request: int) -> Tensor:
    """One row, by the history of `slot` and the settings of `request`."""
    history, vocab = arguments.tokens[slot, : arguments.lengths[slot].clamp_min(0)], len(logits)
    x = logits.float()
    if arguments.embedding_bias is not None:
        x = x + arguments.embedding_bias[request].float()
    if (temperature := setting_of(arguments, "temperature", request)) > 0:
        x = x / temperature

    repetition, presence, frequency = (
        setting_of(arguments, f"{kind}_penalty", request) for kind in ("repetition", "presence", "frequency")
    )
    counts = history[(history >= 0) & (history < vocab)].bincount(minlength=vocab)
    penalised = torch.where(x < 0, x * repetition, x / repetition) - (presence + frequency * counts)
    x = torch.where(counts > 0, penalised, x)
    banned = _banned(arguments, history.tolist(), slot, request)
    x[[token for token in banned if 0 <= token < vocab]] = -math.inf
    return x


def _banned(arguments: Arguments, history: list[int], slot: int, request: int) -> Iterator[int]:
    too_short = generated_count(arguments, slot) < setting_of(arguments, "min_new_tokens", request)
    if too_short and arguments.end_tokens is not None:
        yield from arguments.end_tokens[request].tolist()
    words = [] if arguments.bad_words is None else unpack_words(arguments.bad_words[request])
    if (size := int(setting_of(arguments, "no_repeat_ngram_size", request))) > 0:
        words += [history[start : start + size] for start in range(len(history) - size + 1)]
    yield from (word[-1] for word in words if ends_with(history, word[:-1]))
