"""The checks of the decoder's two operations that need arithmetic, or values."""

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT, expect_within
from attngen._families.generation.reference.settings import SLOT_SETTINGS, check_values, dtype_of
from attngen._families.generation.reference.words import check_words
from attngen_families.generation.decoder import NO_SLOT, DecoderStep, ProcessLogits, Requests
from attngen_families.parameters import In

Call = ProcessLogits | DecoderStep

_BY_REQUEST = [f.name for f in Requests.fields() if isinstance(f.kind, In) and "~requests" in f.kind.shape]


def check_sizes(call: Call, vocab: int, rows_per_setting: int = 1) -> None:
    rows, slots = call.size.rows, call.size.slots
    if not 0 < vocab <= call.size.columns:
        raise ValueError(f"logits must have at least {max(vocab, 1)} columns, got {call.size.columns}")
    if call.slots is None and rows != slots:
        raise ValueError(f"without slots, logits must have a row for each of the {slots} slots, got {rows}")
    if slots % rows_per_setting:
        raise ValueError(f"rows_per_setting must divide the {slots} slots, got {rows_per_setting}")
    count = slots // rows_per_setting
    for name in _BY_REQUEST:
        if (tensor := getattr(call, name)) is not None and len(tensor) != count:
            raise ValueError(f"{name} must have an entry for each of {count} requests, got {[*tensor.shape]}")
    if (bias := call.embedding_bias) is not None and bias.shape[1] != vocab:
        raise ValueError(f"embedding_bias must have {vocab} columns, got {bias.shape[1]}")


def check_slots(slots: Tensor | None, count: int, *, distinct: bool = True) -> None:
    if slots is None:
        return
    expect_within("slots", slots, NO_SLOT, count)
    used = slots[slots != NO_SLOT]
    if distinct and len(torch.unique(used)) < len(used):
        raise ValueError(f"slots must not repeat, got {used.tolist()}")


def running_slots(call: Call) -> list[int]:
    """Only their values are in use."""
    slots = (slot for slot in slots_of(call) if slot != NO_SLOT)
    return [slot for slot in slots if call.finished is None or not call.finished[slot]]


def check_request(call: Call, slot: int, request: int, vocab: int) -> None:
    """The values that both operations read, as templates/generation/decoder/inspect.h checks them."""
    expect_within("lengths", call.lengths[slot], 0, call.tokens.shape[1] + 1)
    length, generated = int(call.lengths[slot]), generated_count(call, slot)
    if call.prompt_lengths is not None:
        expect_within("prompt_lengths", call.prompt_lengths[slot], 0, length + 1)
    for name in SLOT_SETTINGS:
        if (values := getattr(call, name, None)) is not None:
            check_values(name, values[request])
    if generated == 0:
        end = LARGEST_INT + 1 if call.allows_virtual_tokens else vocab
        expect_within("tokens of a prompt", call.tokens[slot, :length], 0, end)
    if call.bad_words is not None:
        check_words("bad_words", call.bad_words[request], vocab)
    is_step = isinstance(call, DecoderStep)
    if call.end_tokens is not None and (is_step or generated < setting_of(call, "min_new_tokens", request)):
        expect_within("end_tokens", call.end_tokens[request], -1, vocab)


def slots_of(call: Call) -> list[int]:
    return list(range(len(call.logits))) if call.slots is None else call.slots.tolist()


def setting_of(call: Call, name: str, request: int) -> Tensor:
    values: Tensor | None = getattr(call, name)
    if values is None:
        return call.logits.new_tensor(SLOT_SETTINGS[name].off, dtype=dtype_of(SLOT_SETTINGS[name]))
    return values[request]


def generated_count(call: Call, slot: int) -> int:
    prompt = 0 if call.prompt_lengths is None else int(call.prompt_lengths[slot])
    return int(call.lengths[slot]) - prompt
