"""What the operations of generation may write over, and what their new results hold."""

import pytest
import torch
from tests.families.generation.beams.trtllm_session import Session

import attngen
from attngen import buffers
from attngen._families.generation.operations import PROCESS_LOGITS

OVERLAP = "is written, so it must not overlap"


def test_a_new_result_has_zeros_for_a_skipped_slot(device):
    buffer = torch.ones(3, 37, dtype=torch.bfloat16, device=device)
    for slots in ([0, 1, 2], [0, -1, 2]):  # the second result takes the memory of the first
        rows = buffers.gather_batch(buffer, torch.tensor(slots, device=device)).sum(1).tolist()
    assert rows == [37, 0, 37]


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.int16, torch.float32, torch.float64, torch.complex128], ids=str
)
def test_buffers_refuse_to_write_what_they_read(device, dtype):
    memory, slots = torch.ones(8, 6, dtype=dtype, device=device), torch.tensor([1, 0], device=device)
    for call in (
        lambda: buffers.fill(memory, memory[7, 5]),
        lambda: buffers.fill_batch(memory, slots, memory[:2, 0]),
        lambda: buffers.gather_batch(memory[:4], slots, out=memory[3:5]),
        lambda: buffers.tile_beams(memory[3:5], 2, out=memory[:4]),
        lambda: buffers.scatter_beams(memory[2:4], 2, out=memory[:4]),
        lambda: buffers.merge_logits([memory[None, 1:2]], out=memory[None, None], first_step=1),
    ):
        with pytest.raises(ValueError, match=OVERLAP):
            call()


def test_buffers_refuse_to_write_their_indices(device):
    memory = torch.zeros(4, 2, dtype=torch.int64, device=device)
    apart = torch.zeros(2, dtype=torch.int64, device=device)
    for call in (
        lambda: buffers.fill_batch(memory, memory[3], 1),
        lambda: buffers.gather_batch(apart, memory[0], out=memory[:2, 1]),
        lambda: buffers.copy_batch(apart, memory, apart, apart, memory[1]),
    ):
        with pytest.raises(ValueError, match=OVERLAP):
            call()


@pytest.mark.parametrize("dtype", [torch.int16, torch.float64], ids=str)
def test_buffers_may_read_what_they_do_not_write(device, dtype):
    memory = torch.arange(8, device=device).to(dtype).view(4, 2)
    buffers.scatter_beams(memory[1::2], 2, out=memory)
    assert memory.tolist() == [[2, 3], [2, 3], [6, 7], [6, 7]]
    buffers.merge_logits([memory[None, 3:]], out=memory[None, None], first_step=1)
    buffers.tile_beams(memory[:, 0], 1, out=memory[:, 1])
    assert memory.tolist() == [[2, 2], [6, 6], [6, 6], [6, 6]]


def test_steps_refuse_to_write_what_they_read(device):
    logits, slots = torch.zeros(2, 5, device=device), torch.tensor([1, 0], dtype=torch.int32, device=device)
    decoder, searcher = attngen.Decoder(2, 5, 8, device=device), attngen.BeamSearch(2, 1, 5, 8, device=device)
    column = torch.zeros(2, 1, dtype=torch.int32, device=device)
    for call in (
        lambda: attngen.sample(logits, top_k=slots, out=slots),
        lambda: attngen.sample(logits, out=logits.view(torch.int32)[:, 4]),
        lambda: attngen.sample(logits, out=slots[:1].expand(2)),
        lambda: decoder.step(logits, slots, out=slots),
        lambda: decoder.step(logits, out=decoder.lengths),
        lambda: decoder.step(logits, decoder.tokens[:, 3]),
        lambda: searcher.step(logits, out=column, parents=column),
        lambda: searcher.step(logits, slots, out=slots[:, None]),
        lambda: searcher.step(logits, parents=searcher.cache_indirection[..., 1]),
    ):
        with pytest.raises(ValueError, match=OVERLAP):
            call()


def test_logits_may_be_processed_in_place_but_not_shifted(device):
    logits, tokens = torch.ones(2, 5, device=device), torch.ones(2, 1, dtype=torch.int32, device=device)
    arguments = {"logits": logits, "out": logits[:, :4], "tokens": tokens, "lengths": tokens[:, 0]}
    arguments["presence_penalty"] = logits.new_ones(2)
    PROCESS_LOGITS.run(arguments)
    assert logits.tolist() == [[1, 0, 1, 1, 1]] * 2
    with pytest.raises(ValueError, match=OVERLAP):
        PROCESS_LOGITS.run(arguments | {"out": logits[:, 1:]})


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("newTokens", lambda given: given.sequence_lengths),
        ("output_log_probs", lambda given: given.output_log_probs[:1].expand_as(given.output_log_probs)),
        ("output_log_probs", lambda given: given.output_log_probs_tiled[:, :2].permute(1, 2, 0)),
        ("finished_output", lambda given: given.finished_output[:1].expand(2, -1)),
    ],
)
def test_a_refused_forward_has_written_nothing(device, beams, name, make):
    session = Session(device, [[1], [1]], beams)
    given = session.given
    given.finished_input = torch.tensor([[0] * beams, [1] * beams], dtype=torch.uint8, device=device)
    setattr(given, name, make(given))
    before = {name: value.clone() for name, value in vars(given).items() if isinstance(value, torch.Tensor)}
    with pytest.raises(ValueError, match=OVERLAP):
        session.step(torch.zeros(6))
    assert all(torch.equal(getattr(given, name), value) for name, value in before.items())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(device, dtype):
    logits = torch.randn(2, 2, 50).bfloat16().to(device)

    def generate():
        decoder = attngen.Decoder(2, 50, 8, device=device)
        searcher = attngen.BeamSearch(2, 2, 50, 8, device=device, renormalize=False)
        session = Session(device, [[1], [2]], 2, vocab=50, dtype=torch.bfloat16)
        decoder.add(0, [1], seed=1, top_p=0.9, repetition_penalty=1.5)
        searcher.add(0, [1], repetition_penalty=1.5)
        for _ in range(3):
            decoder.step(logits[0])
            searcher.step(logits)
            session.step(logits)
        drawn = attngen.sample(logits[0], top_p=0.9, seed=1, return_log_probs=True)
        return decoder.result(0), searcher.result(0), [each.tolist() for each in (*drawn, session.gather())]

    expected = generate()
    with torch.autocast(device.type, dtype):
        assert generate() == expected
