"""Sampling, steps and buffers on a fake GPU: what the library refuses, and what it launches."""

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
