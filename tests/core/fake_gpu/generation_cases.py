"""Sampling, steps and buffers on a fake GPU: what the library refuses, and what it launches."""

import copy

import pytest
import torch
from tests.families.generation.gpu.test_generation_memory import (  # noqa: F401
    test_a_refused_forward_has_written_nothing,
    test_buffers_refuse_to_write_their_indices,
    test_buffers_refuse_to_write_what_they_read,
    test_steps_refuse_to_write_what_they_read,
)
from tests.support.fake_gpu import clean_driver, driver, events  # noqa: F401

import attngen


@pytest.fixture
def device():
    return torch.device("cpu")


def stepper_of(kind):
    if kind == "decoder":
        return attngen.Decoder(4, 10, 8, device="cpu")
    return attngen.BeamSearch(2, 2, 10, 8, device="cpu")


@pytest.mark.parametrize("kind", ["decoder", "beams"])
def test_a_step_counts_as_a_write_of_the_state(kind):
    stepper = stepper_of(kind)
    before = stepper.tokens._version, stepper.finished._version
    stepper.step(torch.zeros(4, 10))
    assert stepper.tokens._version > before[0] and stepper.finished._version > before[1]


@pytest.mark.parametrize("kind", ["decoder", "beams"])
def test_a_copy_steps_on_its_own_tensors(kind):
    original, logits = stepper_of(kind), torch.zeros(4, 10)
    original.step(logits)
    twin = copy.deepcopy(original)
    twin.step(logits, out=original.lengths)
    with pytest.raises(ValueError, match="must not overlap"):
        twin.step(logits, out=twin.lengths)


def test_a_refused_beam_step_launches_nothing():
    with pytest.raises(ValueError, match="parents must have shape"):
        stepper_of("beams").step(torch.zeros(4, 10), parents=torch.zeros(4, dtype=torch.int32))
    assert events("launch") == []


def test_top_p_runs_on_a_partition_without_clusters():
    driver.fake_reset(4, 1)
    try:
        attngen.sample(torch.zeros(1, 100), top_p=0.5, seed=1)
    finally:
        driver.fake_reset(132, 8)
    assert [name for name, *_ in events("launch")] == [
        "sample_sm90_portable_summarise",
        "sample_sm90_portable",
    ]
