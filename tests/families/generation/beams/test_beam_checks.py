"""What BeamSearch, the TensorRT-LLM drop-in and the library refuse, and how they are planned and traced."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.families.generation.beams.trtllm_session import Session
from tests.support.probes import load_probe
from torch import zeros

import attngen
from attngen._core.verifying.twins import Arena
from attngen._families.generation.cases.beam_search import BeamCase
from attngen._families.generation.operations import BEAM_STEP
from attngen.compat.trtllm import DynamicDecodeOp


def integers(*shape):
    return zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beams": 65}, "beams must be from 1 to 64"),
        ({"kept_tokens": 2}, "kept_tokens needs ring_size"),
        ({"kept_tokens": 4, "ring_size": 4}, "kept_tokens must be from 0 to 3"),
        ({"max_end_tokens": 65}, "max_end_tokens must be from 0 to 64"),
    ],
)
def test_refused_searches(options, message):
    with pytest.raises(ValueError, match=message):
        attngen.BeamSearch(
            **{"slots": 1, "beams": 2, "vocab_size": 5, "max_length": 8} | options, device="cpu"
        )


@pytest.mark.parametrize(
    "options",
    [
        {"length_penalty": math.nan},
        {"diversity_rate": -1},
        {"early_stopping": "always"},
        {"temperature": 0},
        {"end_tokens": [5]},
        {"max_new_tokens": 8},
    ],
    ids=str,
)
def test_a_refused_request_changes_nothing(options):
    searcher = attngen.BeamSearch(1, 2, 5, 8, device="cpu")
    with pytest.raises(ValueError, match=next(iter(options))):
        searcher.add(0, [1], **options)
    with pytest.raises(ValueError, match="holds no request"):
        searcher.result(0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": zeros(2, 5)}, "logits has shape"),
        ({"logits": zeros(4, 4)}, "at least 5 columns"),
        ({"logits": zeros(4, 5).double()}, "logits has dtype"),
        ({"slots": integers(2)}, "slots must not repeat"),
        ({"slots": integers(2) + 2}, "slots must be in"),
        ({"parents": integers(4)}, "parents must have shape"),
    ],
)
def test_refused_steps(arguments, message):
    with pytest.raises(ValueError, match=message):
        attngen.BeamSearch(2, 2, 5, 8, device="cpu").step(**{"logits": zeros(4, 5)} | arguments)


def test_explain_names_the_kernels(library_dir):
    searcher = attngen.BeamSearch(2, 2, 5, 8, device="cpu")
    searcher.add(0, [1])
    assert attngen.explain(searcher.step, zeros(4, 5), sm=90)[-1] == "beam_search_sm90_portable"
    assert attngen.explain(searcher.gather, sm=90) == ["beam_search_sm90_portable"]
    assert searcher.lengths[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": zeros(11, 300)}, r"logits must have shape \[rows \* beams, vocab\]"),
        ({"logits": zeros(12, 0)}, "logits must have from 1"),
        ({"lengths": integers(3, 4).long()}, "lengths must be int32"),
        ({"out": integers(1, 1).expand(3, 4)}, "out is written"),
        ({"done": None}, "hypothesis_tokens needs done"),
        ({"hypothesis_tokens": None}, "needs hypothesis_tokens"),
        ({"log_probs": None}, "hypothesis_log_probs needs log_probs"),
        ({"end_tokens": integers(3, 65)}, "end_tokens must have at most 64"),
        ({"cache_indirection": integers(3, 4, 9)}, "cache_indirection must have 10 cache slots"),
        ({"ring_size": 4, "kept_tokens": 4}, "kept_tokens must be below ring_size"),
        ({"ring_size": 4, "kept_tokens": -1}, "kept_tokens must be at least 0"),
    ],
)
def test_the_library_refuses(library_dir, changes, message):
    arguments = BeamCase().arguments(Arena("cpu"))["steps"][0] | changes
    with pytest.raises(ValueError, match=message):
        attngen.explain(lambda **fields: BEAM_STEP.run(fields), sm=90, **arguments)


def test_the_library_refuses_too_many_beams(library_dir):
    arguments = BeamCase((65, 300)).arguments(Arena("cpu"))["steps"][0]
    with pytest.raises(ValueError, match="tokens must have from 1 to 64 beams"):
        attngen.explain(lambda **fields: BEAM_STEP.run(fields), sm=90, **arguments)


@pytest.mark.parametrize("slots", [None, integers(1)], ids=["all", "slots"])
def test_a_compiled_step_equals_an_eager_one(slots):
    eager, compiled = (attngen.BeamSearch(1, 3, 9, 8, device="cpu") for _ in range(2))
    step = torch.compile(compiled.step, fullgraph=True, backend="aot_eager")
    for searcher in (eager, compiled):
        searcher.add(0, [1], end_tokens=2)
    for logits in torch.randn(4, 3, 9, generator=torch.Generator().manual_seed(0)):
        assert torch.equal(step(logits, slots), eager.step(logits, slots))
    assert compiled.result(0) == eager.result(0)


def test_the_constructor_and_setup_refuse():
    with pytest.raises(ValueError, match="multiple of tensor_para_size"):
        DynamicDecodeOp(1, 1, 10, 10, 4, 1, torch.float16)
    with pytest.raises(ValueError, match="scalar_type must be"):
        DynamicDecodeOp(1, 1, 10, 10, 1, 1, torch.int32)
    with pytest.raises(RuntimeError, match="setup must be called"):
        DynamicDecodeOp(1, 1, 10, 10, 1, 1, torch.float16).forward(*[None] * 38)
    for name, value in {
        "temperature": 0,
        "top_p_decay": 2,
        "min_length": -1,
        "runtime_top_p": [1, 1, 1],
    }.items():
        with pytest.raises(ValueError, match=name):
            Session("cpu", [[1], [1]], **{name: value})


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ite", 1),
        ("sequence_lengths", None),
        ("end_id", integers(1)),
        ("newTokens", integers(5)),
        ("finished_output", integers(2, 1)),
        ("embedding_bias", zeros(2, 14)),
        ("output_log_probs_tiled", zeros(7, 1, 1)),
        ("max_stop_words_len", -1),
    ],
)
def test_forward_refuses_before_it_writes(beams, name, value):
    session = Session("cpu", [[1], [1]], beams)
    tokens = session.given.output_token_ids.clone()
    setattr(session.given, name, value)
    with pytest.raises((ValueError, TypeError), match=name):
        session.step(zeros(6))
    assert torch.equal(session.given.output_token_ids, tokens)


@pytest.mark.parametrize(
    "name", ["parent_ids", "input_lengths", "tgt_cache_indirection", "beam_hyps_is_done"]
)
def test_what_beams_need(name):
    session = Session("cpu", [[1]], 2)
    setattr(session.given, name, None)
    with pytest.raises(TypeError, match=f"{name} must be a tensor"):
        session.step(zeros(6))


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return load_probe("families/generation/beams/ring_probe.cpp", tmp_path_factory)


@given(st.integers(0, 5), st.integers(1, 20), st.one_of(st.integers(0, 60), st.integers(0, 2**30)))
def test_each_slot_of_a_ring_holds_its_last_writer(probe, kept, cycle, position):
    tokens = [*range(min(kept, position + 1)), *range(max(position - 30, 0), position + 1)]
    last = {token if token < kept else kept + (token - kept) % cycle: token for token in tokens}
    assert {slot: probe.newest_token_in(slot, position, kept, cycle) for slot in last} == last
