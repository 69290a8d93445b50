"""The convolution as an engine uses it."""

import math
from functools import partial

import pytest
import torch
from tests.support.bad_values import same_bits
from torch.nn.functional import pad, silu

from attngen.linear import causal_conv

CHANNELS = 72
each_orientation = pytest.mark.parametrize("transposed", [False, True], ids=["channels last", "columns last"])


@pytest.fixture
def normal(device):
    return lambda *shape: torch.randn(shape, device=device).bfloat16()


@pytest.fixture
def ints(device):
    return partial(torch.tensor, dtype=torch.int32, device=device)


def pool(normal, slots, columns, transposed):
    return normal(slots, CHANNELS, columns).mT if transposed else normal(slots, columns, CHANNELS)


@pytest.mark.parametrize("padding", [-1, 0])
def test_padding_touches_no_state(normal, ints, padding):
    x, weight, memory = normal(3, 1, CHANNELS), normal(CHANNELS, 4), normal(5, 3, CHANNELS)
    before, state = memory.clone(), memory[1:]
    out = causal_conv(x, weight, state=state, slots=ints([padding, 2, padding]), pad_slot=padding)
    before[3] = torch.cat([before[3, 1:], x[1]])
    assert torch.equal(memory, before) and torch.equal(out[::2], causal_conv(x[::2], weight))


@each_orientation
def test_a_one_token_prompt_in_a_recycled_slot_starts_from_zeros(normal, ints, transposed):
    x, weight = normal(1, 1, CHANNELS), normal(CHANNELS, 4)
    state = pool(normal, 2, 3, transposed).fill_(math.nan)
    out = causal_conv(x, weight, state=state, slots=ints([1]), has_initial_state=ints([0]).bool())
    assert torch.equal(out, causal_conv(x, weight)) and torch.equal(state[1], pad(x[0], (0, 0, 2, 0)))


@each_orientation
@pytest.mark.parametrize("width", [2, 4])
def test_a_step_goes_on_from_the_accepted_drafts(normal, ints, width, transposed):
    """A prompt, four drafts of which two hold, a step without drafts, and a plain step."""
    x, weight = normal(1, 9, CHANNELS), normal(CHANNELS, width)
    step = partial(causal_conv, weight=weight, state=pool(normal, 3, width + 2, transposed), slots=ints([2]))
    parts = [
        step(x[:, :5], has_initial_state=False),
        step(torch.cat([x[:, 5:7], normal(1, 2, CHANNELS)], 1), accepted=ints([1]))[:, :2],
        step(x[:, 7:8], accepted=ints([2])),
        step(x[:, 8:]),
    ]
    assert torch.equal(torch.cat(parts, 1), causal_conv(x, weight))


def test_a_prompt_has_the_same_bits_whole_in_pieces_from_a_checkpoint_and_transposed(normal, ints):
    x, weight, state = normal(1, 150, CHANNELS), normal(CHANNELS, 4), normal(3, 3, CHANNELS).zero_()
    step = partial(causal_conv, weight=weight, bias=normal(CHANNELS), state=state)
    whole = step(x, slots=ints([0]), checkpoint_slots=ints([[1]]), checkpoint_offsets=ints([[77]]))
    assert torch.equal(step(x[:, 77:], slots=ints([1])), whole[:, 77:])
    pieces = [step(piece, slots=ints([2])) for piece in x.split([1, 2, 46, 100, 1], 1)]
    assert torch.equal(torch.cat(pieces, 1), whole) and torch.equal(state, x[:, -3:].expand(3, -1, -1))
    assert torch.equal(step(x.mT.contiguous().mT, slots=ints([-1])), whole)


@pytest.mark.parametrize("width", [2, 3, 4])
def test_an_infinite_input_reaches_only_its_window_in_its_request(normal, ints, width):
    x, weight = normal(40, CHANNELS), normal(CHANNELS, width).abs() + 1
    x[11, 5] = x[19, 6] = math.inf
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[11 : 11 + width, 5] = expected[19, 6] = True
    assert torch.equal(~causal_conv(x, weight, cu_seqlens=ints([0, 20, 40])).isfinite(), expected)


def test_out_may_not_be_x(normal):
    x = normal(1, 20, CHANNELS)
    with pytest.raises(ValueError, match="out is written, so it must not overlap x"):
        causal_conv(x, normal(CHANNELS, 4), out=x)


def test_calls_without_tokens_or_requests(normal, ints):
    weight, initial, state = normal(CHANNELS, 4), normal(2, 3, CHANNELS), normal(2, 3, CHANNELS)
    causal_conv(normal(2, 0, CHANNELS), weight, initial_state=initial, state=state)
    assert torch.equal(state, initial)
    assert causal_conv(normal(0, 5, CHANNELS), weight).shape == (0, 5, CHANNELS)
    assert not causal_conv(normal(5, CHANNELS), weight, cu_seqlens=ints([0])).any()


def test_offsets_above_2_to_the_31(device, normal, ints):
    rows, pitch = 41, 2**26
    memory = torch.empty(rows * pitch, dtype=torch.bfloat16, device=device)
    x, out = (memory.view(rows, pitch)[:, first : first + CHANNELS] for first in (0, 128))
    state = memory.view(rows, pitch)[:, 256 : 256 + 3 * CHANNELS].unflatten(1, (3, CHANNELS))
    near_x, near_state = normal(rows, CHANNELS), normal(rows, 3, CHANNELS)
    step = partial(
        causal_conv, weight=normal(CHANNELS, 4), cu_seqlens=ints([0, 37, 41]), slots=ints([40, 33])
    )
    step(x.copy_(near_x), state=state.copy_(near_state), out=out)
    assert torch.equal(out, step(near_x, state=near_state)) and torch.equal(state, near_state)


def test_a_long_prompt_among_decode_steps_at_a_model_s_size(cuda, normal, ints):
    lengths, channels = [*[1] * 200, 8100, *[1] * 100], 8192
    x, weight = normal(sum(lengths), channels + 4096)[:, :channels], normal(channels, 4)
    state = normal(len(lengths), 3, channels)
    before, offsets = state.clone(), ints([0, *lengths]).cumsum(0)
    out = causal_conv(x, weight, cu_seqlens=offsets, state=state)

    def check(requests, rows):
        inputs = torch.cat([before[requests], x[rows].view(len(before[requests]), -1, channels)], 1)
        tokens = inputs.shape[1] - 3
        exact = silu(sum(inputs[:, tap : tap + tokens].double() * weight[:, tap] for tap in range(4)))
        torch.testing.assert_close(out[rows].double(), exact.flatten(0, 1), rtol=2**-8 + 1e-5, atol=1e-5)
        assert torch.equal(state[requests], inputs[:, -3:])

    check(slice(0, 200), slice(0, 200))
    check(slice(200, 201), slice(200, 8300))
    check(slice(201, None), slice(8300, None))


def test_a_graph_reads_offsets_and_slots_anew(cuda, normal, ints):
    x, weight, state = normal(90, CHANNELS), normal(CHANNELS, 4), normal(4, 3, CHANNELS)
    offsets, slots = ints([0, 0, 0, 0]), ints([-1, -1, -1])
    step = partial(causal_conv, x, weight, cu_seqlens=offsets, slots=slots)
    step(state=state)
    graph, twin = torch.cuda.CUDAGraph(), state.clone()
    with torch.cuda.graph(graph):
        found = step(state=state)
    for new_offsets, new_slots in (([0, 1, 89, 90], [3, 0, 1]), ([0, 30, 31, 31], [1, 2, -1])):
        offsets.copy_(ints(new_offsets))
        slots.copy_(ints(new_slots))
        graph.replay()
        assert same_bits(found, step(state=twin)) and same_bits(state, twin)
