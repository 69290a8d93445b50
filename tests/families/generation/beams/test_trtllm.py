"""The TensorRT-LLM drop-in, against Transformers and against steps worked out by hand."""

import math

import pytest
import torch
from pytest import approx
from tests.families.generation.beams.trigrams import END, Trigrams, generate
from tests.families.generation.beams.trtllm_session import Session

PROMPTS = [[5, 9], [7, 4, 11, 4, 8], [30, 6, 6]]
FALLING = [5.0, 4, -9, 3, 2, 1]


def log_of(*rows):
    return torch.tensor(rows).log()


def generated(session, row=0):
    given = session.given
    return given.output_token_ids[row, 0, given.input_lengths[row] : given.sequence_lengths[row]].tolist()


def test_greedy_is_transformers(device):
    model = Trigrams(40).to(device)
    session = Session(device, PROMPTS, vocab=40, new_tokens=12, repetition_penalty=1.3, min_length=4).run(
        model
    )
    options = {"max_new_tokens": 12, "min_new_tokens": 4, "repetition_penalty": 1.3, "eos_token_id": END}
    for row, prompt in enumerate(PROMPTS):
        tokens = model.generate(torch.tensor([prompt], device=device), use_cache=False, **options)[0].tolist()
        assert prompt + generated(session, row) == (tokens[:-1] if tokens[-1] == END else tokens)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_the_end_token_is_written_but_not_counted(device, dtype):
    session = Session(device, [[4]], dtype=dtype)
    given, logits = session.given, log_of(0.1, 0.3, 0.5, 0.1, 0, 0)
    assert session.step(logits).tolist() == [False]  # min_length is 1 by default
    should_stop = session.step(logits)
    assert (should_stop.tolist(), should_stop.dtype, should_stop.is_cpu) == ([True], torch.bool, True)
    session.step(FALLING)
    assert given.output_token_ids[0, 0, :3].tolist() == [4, 1, END]
    assert (given.sequence_lengths.item(), given.newTokens.item(), given.finished_output.item()) == (2, 1, 1)
    assert given.output_log_probs[0, 0, :4].exp().tolist() == approx([1, 0.6, 0.5, 1], rel=1e-3)
    assert torch.equal(given.output_log_probs_tiled[:, 0, 0], given.output_log_probs[0, 0])
    assert given.cum_log_probs.exp().item() == approx(0.3, rel=1e-3)


def test_words_ngrams_and_limits(device):
    session = Session(device, [[0], [0], [1], [1]], new_tokens=4)
    session.set_words("bad", [], [[0, 0], [1]], [], [])
    session.set_words("stop", [[0, 0, 0]], [], [], [[5], [1, 0]])
    session.given.no_repeat_ngram_size = session.indices([0, 0, 1, 0])
    assert [bool(session.step(FALLING)) for _ in range(4)] == [False, False, False, True]
    assert [generated(session, row) for row in range(4)] == [[0, 0], [3, 0, 3, 0], [0, 3, 4, 5], [0]]
    assert session.given.finished_output.flatten().tolist() == [2, 4, 4, 2]


def test_one_bias_serves_every_row_and_comes_before_the_penalties(device):
    session = Session(device, [[3], [3], [3]], presence_penalty=[0, 1.5, 0], frequency_penalty=[0, 0, 0.6])
    session.given.embedding_bias = torch.tensor([0, 0, 0, 3.0] + [0] * 10, device=device)
    for _ in range(2):
        session.step(FALLING)
    assert [generated(session, row) for row in range(3)] == [[3, 3], [0, 3], [3, 0]]


def test_finished_inputs_are_copied_and_left_alone(device):
    session = Session(device, [[4], [4], [4]])
    given = session.given
    given.finished_input = torch.tensor([[2], [0], [8]], dtype=torch.uint8, device=device)
    session.step(FALLING)
    assert given.finished_output.flatten().tolist() == [2, 0, 8]
    assert given.sequence_lengths.tolist() == [1, 2, 1]


def test_only_required_tensors(device):
    session = Session(device, [[4]], new_tokens=2)
    required = ("end_id", "output_token_ids", "newTokens", "sequence_lengths")
    for name, value in vars(session.given).items():
        if torch.is_tensor(value) and name not in required:
            setattr(session.given, name, None)
    assert not any(session.step(FALLING) for _ in range(3))
    assert session.given.output_token_ids.flatten().tolist() == [4, 0, 0]


@pytest.mark.parametrize(
    ("k", "p", "drawn"),
    [
        (0, 0, {0}),
        (2, 0, {0, 1}),
        (3, 0.7, {0, 1}),
        (0, 0.8, {0, 1, 3}),
        (5000, 7, {0, 1, 3, 4}),
        (-1, -1, {0}),
    ],
)
def test_top_k_and_top_p(device, k, p, drawn):
    session = Session(device, [[4]] * 100, runtime_top_k=k, runtime_top_p=p, random_seed=range(100))
    session.step(log_of(0.4, 0.3, 0, 0.2, 0.1, 0))
    assert set(session.given.newTokens.flatten().tolist()) == drawn


def test_tokens_follow_the_seed(device):
    session = Session(device, [[4], [4, 4], [4]], new_tokens=12, runtime_top_p=1, random_seed=[-7, -7, 8])
    for _ in range(12):
        session.step([0, 0, -math.inf, 0, 0, 0])
    assert generated(session, 0) == generated(session, 1) != generated(session, 2)


def test_top_p_decays_and_the_new_token_resets_it(device):
    rows, decay = 40, {"top_p_decay": 0.1, "top_p_min": 0.01, "top_p_reset_ids": 5}
    session = Session(device, [[4]] * rows, runtime_top_p=0.9, random_seed=range(rows), **decay)
    even, only_five = log_of(0.55, 0.45, 0, 0, 0, 0), log_of(0, 0, 0, 0, 0, 1)
    drawn = []
    for logits in (even, even, only_five, even):
        session.step(logits)
        drawn.append(set(session.given.newTokens.flatten().tolist()))
    assert drawn == [{0, 1}, {0}, {5}, {0, 1}]


@pytest.mark.parametrize(("mode", "penalty"), [(1, 0.0), (1, 1.0), (0, 0.0), (2, 0.0), (2, 1.0)])
def test_beams_are_transformers(device, mode, penalty):
    model = Trigrams(40).to(device)
    settings = {"early_stopping": mode, "length_penalty": penalty, "min_length": 2}
    session = Session(device, PROMPTS, 4, vocab=40, new_tokens=16, **settings)
    session.given.no_repeat_ngram_size = session.indices([2] * 3)
    tokens, given = session.run(model).gather(), session.given
    options = {"early_stopping": (False, True, "never")[mode], "length_penalty": penalty, "min_new_tokens": 2}
    for row, prompt in enumerate(PROMPTS):
        sequences, scores = generate(model, prompt, 4, max_new_tokens=16, no_repeat_ngram_size=2, **options)
        for rank, (sequence, score) in enumerate(zip(sequences, scores, strict=True)):
            assert tokens[row, rank].tolist() == (prompt + sequence + [END] * 21)[:21]
            assert given.sequence_lengths[4 * row + rank] == len(prompt + sequence) - (sequence[-1] == END)
            assert given.cum_log_probs[row, rank].item() == approx(score * len(sequence) ** penalty, rel=1e-5)


def test_hypotheses_and_the_tree_by_hand(device):
    session = Session(device, [[3]], 2, vocab=4, new_tokens=3, min_length=0, length_penalty=1)
    given = session.given
    assert not session.step(log_of(0.5, 0.1, 0.25, 0.15))
    assert (given.beam_hyps_num_beams.item(), given.beam_hyps_is_done.item()) == (1, False)
    assert given.src_cache_indirection.tolist() == [[[0, 0, 0, 0], [0, 1, 0, 0]]]
    assert session.step(log_of([0.1, 0.1, 0.6, 0.2], [0, 0.9, 0.1, 0]))
    assert given.output_token_ids[0, :, :3].tolist() == [[3, 0, 1], [3, 3, 3]]
    assert given.parent_ids[0, :, :3].tolist() == [[0, 0, 1], [0, 0, 0]]
    assert given.newTokens.flatten().tolist() == [1, 3]
    assert (given.finished_output.tolist(), given.beam_hyps_is_done.item()) == ([[7, 7]], True)
    assert given.beam_hyps_seq_len_cba.tolist() == [[1, 2, 0, 0]]
    assert given.beam_hyps_normed_scores_cba[0, :2].exp().tolist() == approx([0.25, 0.3**0.5])
    assert given.beam_hyps_min_normed_scores.exp().item() == approx(0.25)
    assert given.beam_hyps_log_probs_cba[0, 1, :3].exp().tolist() == approx([1, 0.5, 0.6])
    assert session.gather().tolist() == [[[3, 0, END, END], [3, END, END, END]]]
    assert given.output_log_probs[0, 0].exp().tolist() == approx([0.5, 1, 1, 1])


def test_without_hypotheses_an_ended_beam_keeps_its_flag_wherever_it_goes(device):
    session = Session(device, [[3]], 2, vocab=4, new_tokens=4, min_length=0)
    given = session.given
    given.use_beam_hyps = False
    session.step(log_of(0.6, 0, 0.4, 0))
    assert given.finished_output.tolist() == [[0, 1]]
    session.step(log_of([0.45, 0.55, 0, 0], [math.nan] * 4))
    assert (given.finished_output.tolist(), given.sequence_lengths.tolist()) == ([[1, 0]], [2, 3])
    assert session.gather().tolist() == [[[3, END, END, END, END], [3, 0, 1, END, END]]]
    assert given.cum_log_probs[0].exp().tolist() == approx([0.4, 0.33])


def test_penalties_count_the_newest_parents_tokens(device):
    session = Session(device, [[3]], 2, presence_penalty=100)
    session.step(log_of(0.6, 0.4, 0, 0, 0, 0))
    session.step(log_of([0, 0, 0, 0, 0.5, 0.5], [0, 0, 0, 0, 1, 0]))  # the beams change places
    session.step(log_of(0.5, 0.5, 0, 0, 0, 0))
    assert session.gather()[0, :, :4].tolist() == [[3, 1, 4, 0], [3, 0, 4, 1]]


def test_a_beam_that_meets_a_stop_word_becomes_a_hypothesis(device):
    session = Session(device, [[3]], 2, vocab=4, new_tokens=3)
    session.set_words("stop", [[3, 0]])
    session.step(log_of(0.6, 0.4, 0, 0))
    assert session.given.finished_output.tolist() == [[2, 0]]
    session.step(log_of([0, 1, 0, 0], [0, 0.7, 0, 0.3]))
    assert session.given.newTokens.flatten().tolist() == [1, 3]
    assert session.gather()[0].tolist() == [[3, 0, END, END], [3, 1, 1, END]]


def test_cache_indirection_in_a_window_with_sinks(device):
    session = Session(device, [[5, 9]], 4, vocab=40, new_tokens=12, min_length=99)
    given = session.given
    given.max_attention_window, given.sink_token_length = 7, 3
    given.src_cache_indirection, given.tgt_cache_indirection = session.indices([[[[0] * 7] * 4]] * 2)
    session.run(Trigrams(40).to(device))
    for beam, found in enumerate(given.src_cache_indirection[0].tolist()):
        expected = {0: 0, 1: 0}
        for position in reversed(range(2, 14)):
            expected.setdefault(position if position < 3 else 3 + (position - 3) % 4, beam)
            beam = given.parent_ids[0, beam, position].item()
        assert dict(enumerate(found)) == expected
