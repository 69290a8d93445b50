"""The CPU path and the library refuse the same calls of sampling, the decoder, beams and buffers."""

from functools import partial

import torch
from hypothesis import given, settings
from tests.support.parity import assert_same_verdict, spoiled_calls

import attngen
from attngen import buffers

ints = partial(torch.tensor, dtype=torch.int32)

VALUE_ERRORS = ["must be in [", "must not repeat", "must give ranges"]


def decoder_step(**arguments):
    decoder = attngen.Decoder(3, 10, 8, device="cpu")
    decoder.add(0, [1])
    return decoder.step(**arguments)


def beam_step(**arguments):
    searcher = attngen.BeamSearch(3, 2, 10, 8, device="cpu")
    searcher.add(0, [1])
    return searcher.step(**arguments)


def merge_logits(first, second, **arguments):
    return buffers.merge_logits([first, second], **arguments)


SAMPLING = {"logits": torch.zeros(2, 10), "out": ints([0, 0]), "return_log_probs": True}
NUMBERS = {"temperature": 0.5, "top_k": 3, "top_p": 0.5, "min_p": 0.25, "seed": 1, "offset": 2}
BY_ROW = {name: torch.tensor([value] * 2) for name, value in NUMBERS.items()} | {"top_k": ints([3, 3])}
ROWS = {"slots": ints([0, -1])}
TILING = {"rows": torch.zeros(2, 3), "beams": 2, "out": torch.zeros(4, 3)}
RANGES = {"source_offsets": ints([0, 2]), "target_offsets": ints([4, 0]), "sizes": ints([2, 1])}
FRAGMENTS = {"first": torch.zeros(1, 2, 3), "second": torch.zeros(1, 2, 3)}

GENERATION_CALLS = [
    (attngen.sample, SAMPLING | NUMBERS),
    (attngen.sample, SAMPLING | BY_ROW),
    (decoder_step, ROWS | {"logits": torch.zeros(2, 12), "out": ints([0, 0])}),
    (
        beam_step,
        ROWS | {"logits": torch.zeros(2, 2, 12), "out": ints([[0, 0]] * 2), "parents": ints([[0, 0]] * 2)},
    ),
]
BUFFER_CALLS = [
    (buffers.fill, {"buffer": torch.zeros(2, 3), "value": 1.0}),
    (buffers.fill, {"buffer": torch.zeros(2, 3), "value": torch.tensor(1.0)}),
    (buffers.fill_batch, ROWS | {"buffer": torch.zeros(2, 3), "values": torch.ones(2)}),
    (buffers.gather_batch, ROWS | {"buffer": torch.zeros(4, 3), "out": torch.zeros(2, 3)}),
    (buffers.copy_batch, RANGES | {"source": torch.zeros(2, 3), "target": torch.zeros(8)}),
    (buffers.tile_beams, TILING),
    (buffers.scatter_beams, TILING | {"out": torch.zeros(4, 5)}),
    (merge_logits, FRAGMENTS | {"out": torch.zeros(2, 2, 4, 3), "first_slot": 1, "first_step": 1}),
]


def test_the_calls_are_valid(library_dir):
    for operation, arguments in GENERATION_CALLS + BUFFER_CALLS:
        operation(**arguments)
        assert attngen.explain(operation, sm=90, **arguments)


@settings(max_examples=400)
@given(call=spoiled_calls(GENERATION_CALLS))
def test_generation(library_dir, call):
    assert_same_verdict(*call, VALUE_ERRORS)


@settings(max_examples=400)
@given(call=spoiled_calls(BUFFER_CALLS))
def test_buffers(library_dir, call):
    assert_same_verdict(*call, VALUE_ERRORS)
