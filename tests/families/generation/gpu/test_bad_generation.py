"""Bad values in sampling, the decoder, beams and the TensorRT-LLM drop-in.

On the CPU each must be refused before anything is written, and junk that is not in use must pass there too.
"""

import math
import random

import pytest
import torch
from tests.families.generation.beams.trtllm_session import Session
from tests.support.bad_values import above, assert_reported, below, reports_of, same_bits
from tests.support.outcomes import (
    assert_others_same,
    assert_unchanged,
    bad_outcome,
    clean_outcome,
    each_seed,
    ints,
    not_in,
    one_of,
    randn,
    spoil,
    spoiled_outcome,
    tensors_in,
)

import attngen
from attngen._core.verifying.twins import Arena
from attngen._families.generation.cases.beam_search import BeamCase
from attngen._families.generation.operations import (
    BEAM_STEP,
    DECODER_STEP,
    GATHER_BEAMS,
    PROCESS_LOGITS,
    TRACE_BEAMS,
)
from attngen._families.generation.reference.words import pack_words
from attngen_families.generation.decoder import ProcessLogits

VOCAB, LENGTH, WORD_WIDTH, BEAMS = 4200, 10, 5, 4
EMPTY, BAD_VALUE = 8, 32
ROWS = [2, -1, 0, 1]  # their slots
NOT_FINITE = [math.nan, math.inf, -math.inf]
WORDS = [[4, 5], [6]]

NO_FRACTION = one_of(-0.5, 1.5, *NOT_FINITE)

# Each has an argument, a place within a request's part of it, and what to put there.
FILTERS = [("top_k", (), below), ("top_p", (), NO_FRACTION), ("min_p", (), NO_FRACTION)]
TEMPERATURE = ("temperature", (), one_of(-1.5, *NOT_FINITE))
END_TOKENS = ("end_tokens", (1,), not_in(-1, VOCAB))
MAX_LENGTHS = ("max_lengths", (), below)
STOP_WORDS = [
    ("stop_words", (0, 1), not_in(0, VOCAB)),
    ("stop_words", (1, 1), lambda rng: rng.choice([1, above(rng, WORD_WIDTH + 1)])),
]
PROCESSING = [
    TEMPERATURE,
    END_TOKENS,
    *(("bad_words", place, draw) for _, place, draw in STOP_WORDS),
    ("lengths", (), not_in(0, LENGTH + 1)),
    ("prompt_lengths", (), not_in(0, 4)),
    ("tokens", (1,), not_in(0, VOCAB)),
    ("repetition_penalty", (), one_of(0.0, -1.5, *NOT_FINITE)),
    ("presence_penalty", (), one_of(*NOT_FINITE)),
    ("frequency_penalty", (), one_of(*NOT_FINITE)),
    ("min_new_tokens", (), below),
    ("no_repeat_ngram_size", (), below),
]
STEPPING = [
    *(*PROCESSING, *FILTERS, *STOP_WORDS, MAX_LENGTHS),
    ("current_top_p", (), NO_FRACTION),
    ("top_p_decay", (), one_of(0.0, 1.5, *NOT_FINITE)),
    ("top_p_floor", (), NO_FRACTION),
    ("top_p_reset_token", (), lambda rng: below(rng, -1)),
]
BEAM_LENGTHS = ("lengths", (2,), not_in(0, LENGTH + 1))
BEAM_STATE = [
    BEAM_LENGTHS,
    ("prompt_lengths", (), not_in(0, 6)),
    ("cum_log_probs", (1,), one_of(math.nan, math.inf)),
    ("hypothesis_counts", (), not_in(0, BEAMS + 1)),
    ("length_penalty", (), one_of(*NOT_FINITE)),
]
SEARCHING = [*BEAM_STATE, *STOP_WORDS, END_TOKENS, MAX_LENGTHS, ("diversity_rate", (), one_of(*NOT_FINITE))]


def each_of(faults):
    return pytest.mark.parametrize("fault", faults, ids=[f"{name}{list(place)}" for name, place, _ in faults])


# Sampling.


def sample(**arguments):
    return dict(
        zip(("out", "log_probs"), attngen.sample(**arguments, seed=1, return_log_probs=True), strict=True)
    )


@each_seed
@each_of([TEMPERATURE, *FILTERS])
def test_a_rows_option(device, fault, seed):
    rng, row = random.Random(seed), seed % 3
    given = {
        "logits": randn(3, VOCAB),
        "out": ints([0] * 3),
        "temperature": torch.ones(3),
        "min_p": torch.zeros(3),
    }
    given["top_p"] = torch.full((3,), 0.9)
    given["top_k"] = ints([0, 50, 2000]) if fault[0] == "top_k" or seed % 2 else 50
    clean = clean_outcome(device, sample, given)
    if found := spoiled_outcome(device, sample, given, fault, row, rng):
        assert found["out"][row] == -1 and found["log_probs"][row].isnan()
        assert_others_same(found, clean, ["out", "log_probs"], row)


def test_a_bad_option_among_more_rows_than_multiprocessors(device):
    given = {"logits": randn(200, 300), "temperature": torch.ones(200), "top_k": 5}
    clean = clean_outcome(device, sample, given)
    if found := spoiled_outcome(device, sample, given, TEMPERATURE, 150, random.Random(0)):
        assert found["out"][150] == -1
        assert_others_same(found, clean, ["out", "log_probs"], 150)


# The decoder.

HISTORY = ["tokens", "lengths", "log_probs", "cum_log_probs", "current_top_p"]


def step(**arguments):
    DECODER_STEP.run(arguments)


def process(**arguments):
    PROCESS_LOGITS.run(arguments)


def step_arguments():
    decoder = attngen.Decoder(3, VOCAB, LENGTH, device="cpu", max_word_tokens=WORD_WIDTH)
    bans = {"bad_words": WORDS, "no_repeat_ngram_size": 2, "end_tokens": [7], "min_new_tokens": 2}
    for slot in range(3):
        decoder.add(slot, [1, 2, 4], seed=slot, top_p=0.9, repetition_penalty=1.5, stop_words=WORDS, **bans)
    rows = {"logits": randn(4, VOCAB), "out": ints([0] * 4), "slots": ints(ROWS)}
    return decoder._requests.tensors | rows | {"vocab_size": VOCAB, "pad_token": 3}


def process_arguments():
    given = {name: value for name, value in step_arguments().items() if name in ProcessLogits.parameters()}
    return given | {"out": torch.zeros(4, VOCAB)}


@each_seed
@each_of(STEPPING)
def test_a_value_of_a_step(device, fault, seed):
    given, slot = step_arguments(), seed % 3
    clean = clean_outcome(device, step, given)
    if found := spoiled_outcome(device, step, given, fault, slot, random.Random(seed)):
        assert (found["out"][ROWS.index(slot)], found["finished"][slot]) == (-1, BAD_VALUE)
        assert_unchanged(found, given, set(HISTORY) - {fault[0]}, slot)
        assert_others_same(found, clean, ["out"], ROWS.index(slot))
        assert_others_same(found, clean, ["finished", *HISTORY], slot)


@each_seed
@each_of(PROCESSING)
def test_a_value_of_processing(device, fault, seed):
    given, slot = process_arguments(), seed % 3
    clean = clean_outcome(device, process, given)
    if found := spoiled_outcome(device, process, given, fault, slot, random.Random(seed)):
        assert found["out"][ROWS.index(slot)].isnan().all()
        assert found["finished"].tolist() == [BAD_VALUE * (each == slot) for each in range(3)]
        assert_others_same(found, clean, ["out"], ROWS.index(slot))


@each_seed
@pytest.mark.parametrize("flags", [1, EMPTY, BAD_VALUE | 7])
def test_a_finished_request_may_hold_anything(device, flags, seed):
    rng = random.Random(seed)
    for call, given, faults in (
        (step, step_arguments(), STEPPING),
        (process, process_arguments(), PROCESSING),
    ):
        given["finished"][2] = flags
        clean = clean_outcome(device, call, given)
        for fault in faults:
            spoil(given, fault, 2, rng)
        found = clean_outcome(device, call, given)
        assert_others_same(found, clean, ["out"], 0)
        assert found["finished"][2] == flags
        if call is step:
            assert found["out"][0] == (-1 if flags & BAD_VALUE else 3)


def test_a_decoder_goes_on_after_a_prompt_with_a_bad_token(cuda):
    decoder, logits = attngen.Decoder(3, 9, 4, device=cuda), randn(3, 9).to(cuda)
    for slot, token in enumerate([-1, 5, 2**32 + 5]):
        decoder.add(slot, torch.tensor([1, token], device=cuda), temperature=0, presence_penalty=1e-6)
    tokens, reports = reports_of(lambda: decoder.step(logits))
    assert [(report.argument, report.request) for report in reports] == [("tokens", 0), ("tokens", 2)]
    assert tokens.tolist() == decoder.step(logits).tolist() == [-1, logits[1].argmax().item(), -1]
    attngen.check()
    assert decoder.all_finished() and decoder.result(0) == ([], [], "bad_value")
    decoder.add(0, [1], temperature=0)
    assert decoder.step(logits)[0] == logits[0].argmax()


# Beams.

SEQUENCES = ["tokens", "lengths", "cum_log_probs", "log_probs"]
SEARCH_STATE = [*SEQUENCES, *(f"hypothesis_{name}" for name in (*SEQUENCES, "scores", "counts"))]
SEARCH_STATE += ["done", "cache_indirection", "tree_tokens", "tree_parents", "tree_log_probs"]
GATHERED = ["scores", *(f"out_{name}" for name in SEQUENCES)]


def search(**arguments):
    BEAM_STEP.run(arguments)


def gather(**arguments):
    GATHER_BEAMS.run(arguments)


def trace(**arguments):
    TRACE_BEAMS.run(arguments)


def beam_arguments():
    """Of a search's first step and of its gather, with prompts of at most 4 tokens."""
    made = BeamCase((BEAMS, VOCAB), mapped=True).arguments(Arena("cpu"))
    words = pack_words(WORDS, WORD_WIDTH).repeat(3, 1, 1)
    return made["steps"][0] | {"stop_words": words}, made["gather"]


@each_seed
@each_of(SEARCHING)
def test_a_value_of_a_search(device, fault, seed):
    given, slot = beam_arguments()[0], seed % 3
    clean, row = clean_outcome(device, search, given), ROWS.index(slot)
    if found := spoiled_outcome(device, search, given, fault, slot, random.Random(seed)):
        assert found["out"][row].tolist() == found["parents"][row].tolist() == [-1] * BEAMS
        assert (found["finished"][slot] & BAD_VALUE).all()
        assert_unchanged(found, given, set(SEARCH_STATE) - {fault[0]}, slot)
        assert_others_same(found, clean, ["out", "parents"], row)
        assert_others_same(found, clean, ["finished", *SEARCH_STATE], slot)


@each_seed
@pytest.mark.parametrize("flags", [[1] * 4, [0, EMPTY, 0, 0], [0, 0, BAD_VALUE, 0]], ids=str)
def test_a_finished_search_may_hold_anything(device, flags, seed):
    given, rng = beam_arguments()[0], random.Random(seed)
    given["finished"][2] = torch.tensor(flags)
    clean = clean_outcome(device, search, given)
    for fault in SEARCHING:
        spoil(given, fault, 2, rng)
    found = clean_outcome(device, search, given)
    assert same_bits(found["out"], clean["out"])
    assert found["out"][0].tolist() == [-1 if BAD_VALUE in flags else 0] * BEAMS


STEPS = {
    "decoder": (step, step_arguments),
    "processing": (process, process_arguments),
    "beams": (search, lambda: beam_arguments()[0]),
}


@each_seed
@pytest.mark.parametrize("kind", STEPS)
def test_a_row_that_names_no_slot(device, kind, seed):
    call, make = STEPS[kind]
    given = make()
    clean = clean_outcome(device, call, given)
    if found := spoiled_outcome(device, call, given, ("slots", (), not_in(-1, 3)), 1, random.Random(seed)):
        assert found["out"][1].isnan().all() if kind == "processing" else (found["out"][1] == -1).all()
        assert_others_same(found, clean, ["out"], 1)
        assert_others_same(found, clean, ["finished", "tokens", "lengths"])


@pytest.mark.parametrize("kind", ["decoder", "beams"])
def test_a_repeated_slot_fails_both_rows(device, kind):
    call, make = STEPS[kind]
    given = make()
    clean = clean_outcome(device, call, given)
    found, reports = bad_outcome(device, call, given | {"slots": ints([2, 1, 0, 1])}, "slots must not repeat")
    if found:
        assert [(each.argument, each.request, each.value) for each in reports] == [
            ("slots", 1, 1),
            ("slots", 3, 1),
        ]
        assert (found["out"][[1, 3]] == -1).all() and (found["finished"][1] & BAD_VALUE).all()
        assert_unchanged(found, given, SEQUENCES, 1)
        assert_others_same(found, clean, ["out"], 1, 3)
        assert_others_same(found, clean, ["finished", *SEQUENCES], 1)


@each_seed
@each_of([*BEAM_STATE, ("hypothesis_lengths", (0,), not_in(0, LENGTH + 1))])
def test_a_value_of_a_gather(device, fault, seed):
    given, slot = beam_arguments()[1], seed % 3
    for name, value in {"counts": 1, "lengths": 5, "scores": -1, "cum_log_probs": -1}.items():
        given[f"hypothesis_{name}"].view(3, -1)[:, 0] = value
    clean = clean_outcome(device, gather, given)
    if found := spoiled_outcome(device, gather, given, fault, slot, random.Random(seed)):
        assert (found["out_tokens"][slot] == -1).all() and not found["out_lengths"][slot].any()
        assert all(
            found[name][slot].isnan().all() for name in ("scores", "out_cum_log_probs", "out_log_probs")
        )
        assert_others_same(found, clean, GATHERED, slot)


@each_seed
@each_of(
    [BEAM_LENGTHS, ("tree_parents", (1, 5), not_in(0, BEAMS)), ("tree_parents", (0, 1), not_in(0, BEAMS))]
)
def test_a_value_of_a_tree(device, fault, seed):
    shape, slot = (3, BEAMS, LENGTH), seed % 3
    parents = torch.zeros(shape, dtype=torch.int32)
    parents[:, :, 0] = parents[:, :, 6:] = parents[:, 1:, :5] = -7  # on no beam's path
    given = {
        "tree_tokens": (9 * randn(*shape)).int(),
        "tree_parents": parents,
        "tree_log_probs": randn(*shape),
    }
    given |= {"lengths": ints([[6] * BEAMS] * 3), "finished": torch.zeros(3, BEAMS, dtype=torch.uint8)}
    given |= {"tokens": torch.zeros_like(parents), "log_probs": torch.zeros(shape)}
    clean = clean_outcome(device, trace, given)
    if found := spoiled_outcome(device, trace, given, fault, slot, random.Random(seed)):
        assert (found["tokens"][slot] == -1).all() and found["log_probs"][slot].isnan().all()
        assert (found["finished"][slot] & BAD_VALUE).all()
        assert_others_same(found, clean, ["tokens", "log_probs", "finished"], slot)


def test_a_search_goes_on_after_a_bad_prompt_and_a_slot_that_would_wrap(cuda):
    searcher, alone = (attngen.BeamSearch(2, BEAMS, 9, 6, device=cuda) for _ in range(2))
    searcher.add(0, torch.tensor([1, -1], device=cuda))
    for each in (searcher, alone):
        each.add(1, [1, 2])
    logits, slots = randn(3, BEAMS, 9).to(cuda), ints([0, 1, 2**30]).to(cuda)
    tokens, reports = reports_of(lambda: searcher.step(logits, slots))
    found = [(report.argument, report.request, report.value) for report in reports]
    assert found == [("tokens", 0, -1), ("slots", 2, 2**30)]
    assert (tokens[[0, 2]] == -1).all() and torch.equal(tokens[1], alone.step(logits[:2])[1])
    assert searcher.step(logits[:2]).tolist() == [[-1] * BEAMS, alone.step(logits[:2])[1].tolist()]
    assert searcher.gather().scores[0].isnan().all()
    assert [each.finish_reason for each in searcher.result(0)] == ["bad_value"]
    assert searcher.result(1) == alone.result(1)
    attngen.check()


def test_a_search_raises_between_its_steps_and_never_within_one(cuda):
    searcher, logits = attngen.BeamSearch(2, BEAMS, 9, 6, device=cuda), randn(2, BEAMS, 9).to(cuda)
    searcher.add(0, torch.tensor([9], device=cuda))
    searcher.add(1, [1])
    assert searcher.step(logits)[0].tolist() == [-1] * BEAMS
    with pytest.raises(attngen.BadValueError, match=r"tokens .* got 9 for request 0"):
        searcher.step(logits)
    assert searcher.lengths[:, 0].tolist() == [1, 2]
    searcher.step(logits)
    assert searcher.lengths[:, 0].tolist() == [1, 3]
    attngen.check()


# The TensorRT-LLM drop-in. Each fault comes with the name that the operations report.

FORWARD = {
    "lengths": ("sequence_lengths", (0,), not_in(0, 10)),
    "prompt_lengths": ("input_lengths", (0,), not_in(0, 4)),
    "end_tokens": ("end_id", (), not_in(-1, 6)),
    "max_lengths": ("sequence_limit_length", (0,), below),
    "no_repeat_ngram_size": ("no_repeat_ngram_size", (), below),
    "tokens": ("output_token_ids", (0, 1), below),
    "widths": ("stop_words_lens", (), not_in(0, 3)),
    "addresses": ("stop_words_list_ptrs", (), one_of(-4, 2)),
    "tree_parents": ("parent_ids", (0, 2), not_in(0, 2)),
}
FORWARD_STATE = ["output_token_ids", "sequence_lengths", "cum_log_probs", "output_log_probs", "parent_ids"]


def forward_of(device, beams):
    """The prompts hold an id past the vocabulary, as those of prompt tuning do."""
    session = Session(device, [[1, 3, 100]] * 3, beams, runtime_top_k=1, repetition_penalty=1.5)
    session.set_words("stop", *[[[3, 4]]] * 3)
    given = vars(session.given) | tensors_in(vars(session.given))
    given |= {name: given[name].view(3, beams) for name in ("sequence_lengths", "input_lengths", "newTokens")}
    given |= {
        "logits": randn(3, beams, 14),
        "no_repeat_ngram_size": ints([0] * 3),
        "end_id": given["end_id"][:3],
    }
    return lambda **arguments: {"stops": session.op.forward(**arguments)}, given


@each_seed
@pytest.mark.parametrize(
    ("beams", "argument"),
    [(beams, name) for beams in (1, 2) for name in FORWARD if (beams, name) != (1, "tree_parents")],
)
def test_a_value_of_forward(device, beams, argument, seed):
    (forward, given), request, fault = forward_of(device, beams), seed % 3, FORWARD[argument]
    clean = clean_outcome(device, forward, given)
    if found := spoiled_outcome(device, forward, given, fault, request, random.Random(seed), argument):
        assert (found["newTokens"][request] == -1).all() and (
            found["finished_output"][request] & BAD_VALUE
        ).all()
        assert_unchanged(found, given, set(FORWARD_STATE) - {fault[0]}, request)
        assert_others_same(found, clean, ["newTokens", "finished_output", *FORWARD_STATE], request)


@each_seed
@pytest.mark.parametrize("beams", [1, 2])
def test_a_skipped_request_of_forward_may_hold_anything(device, beams, seed):
    (forward, given), rng = forward_of(device, beams), random.Random(seed)
    given["finished_input"][1] = given["finished_output"][1] = EMPTY
    clean = clean_outcome(device, forward, given)
    for fault in FORWARD.values():
        spoil(given, fault, 1, rng)
    assert_others_same(clean_outcome(device, forward, given), clean, ["newTokens", *FORWARD_STATE], 1)


def test_gather_tree_with_a_bad_parent(cuda):
    sessions = [Session(cuda, [[1, 3]] * 2, 2) for _ in range(2)]
    for session in sessions:
        session.step(randn(6))
    sessions[0].given.parent_ids[1, 0, 2] = 2
    tokens, reports = reports_of(sessions[0].gather)
    assert_reported(reports, "tree_parents", 1, 2)
    assert (tokens[1] == -1).all() and sessions[0].given.cum_log_probs[1].isnan().all()
    assert torch.equal(tokens[0], sessions[1].gather()[0])
