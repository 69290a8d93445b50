"""The tests of ../beams on a GPU, and those of graphs and large sizes."""

import pytest
import torch
from tests.families.generation.beams.test_beam_search import *  # noqa: F403
from tests.families.generation.beams.test_trtllm import *  # noqa: F403
from tests.families.generation.beams.trigrams import END, Trigrams, search
from tests.families.generation.beams.trtllm_session import Session

import attngen
from attngen._families.generation.cases.beam_search import BeamCase


def test_one_graph_serves_requests_that_come_later(cuda):
    model = Trigrams(40).to(cuda)
    searcher = attngen.BeamSearch(2, 4, 40, 32, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        searcher.step(model.logits(searcher.tokens, searcher.lengths))
        beams = searcher.gather()
    for options in ({"early_stopping": True}, {"length_penalty": 2.0, "no_repeat_ngram_size": 2}):
        prompts = torch.randint(40, (2, 3)).tolist()
        for slot, prompt in enumerate(prompts):
            searcher.add(slot, prompt, end_tokens=END, **options)
        for _ in range(32):
            graph.replay()
        assert all(map(torch.equal, beams, search(model, prompts, 4, **options).gather()))


@pytest.mark.parametrize("beams", [1, 4])
def test_forward_is_captured_if_it_need_not_tell_when_to_stop(cuda, beams):
    eager, captured = (Session(cuda, [[1], [3, 4]], beams, runtime_top_k=3) for _ in range(2))
    logits = torch.randn(2, beams, 6, device=cuda)
    captured.given.sequence_limit_length = eager.given.sequence_limit_length = None
    captured.step(logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step(logits)
    for _ in range(3):
        graph.replay()
    for _ in range(4):
        eager.step(logits)
    for name in ("output_token_ids", "parent_ids", "cum_log_probs", "sequence_lengths"):
        assert torch.equal(getattr(captured.given, name), getattr(eager.given, name))


def test_more_beams_than_a_grid_has_rows(cuda):
    slots, beams = 1100, 64
    searcher = attngen.BeamSearch(slots, beams, 70, 4, device=cuda)
    for slot in (0, slots - 1):
        searcher.add(slot, [1], end_tokens=END)
    for logits in torch.randn(3, 1, beams, 70, device=cuda):
        searcher.step(logits.expand(slots, -1, -1))
    assert searcher.result(0) == searcher.result(slots - 1)
    assert len(searcher.result(0)) == beams


@pytest.mark.parametrize(
    "case",
    [
        BeamCase((2, 300_000), pattern="ties"),
        BeamCase((64, 9000), pattern="ramp"),
        BeamCase((3, 50), prompt=4500),
    ],
    ids=["vocabulary", "width", "length"],
)
def test_large_sizes(device, case):
    case.check(device)
