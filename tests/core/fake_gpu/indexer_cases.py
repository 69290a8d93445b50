"""The indexer's launches, down to the driver's calls."""

import pytest
import torch
from tests.support.fake_gpu import clean_driver, driver, events, ints, zeros  # noqa: F401

from attngen import indexer


@pytest.fixture
def partition():
    yield driver.fake_reset
    driver.fake_reset(132, 8)


@pytest.mark.parametrize(("largest_cluster", "streams"), [(1, True), (2, True), (4, False)])
def test_topk_streams_a_row_whose_cluster_does_not_fit(partition, largest_cluster, streams):
    partition(4, largest_cluster)
    indexer.topk(zeros(2, 100_000), 5)
    [[name, *_]] = events("launch")
    assert name.endswith("_streaming") == streams


def packed(q):
    keys = zeros(9, 16, dtype=torch.uint8), ints([0] * 9)
    return (q, ints([[0]] * 3)), keys, torch.zeros(3, 1), ints([0] * 3), ints([9] * 3)


def test_select_checks_every_part_before_its_first_launch():
    q = zeros(3, 1, 24, dtype=torch.uint8)[..., :16]  # only the first row is aligned
    with pytest.raises(ValueError, match="q must start at a multiple of 16 bytes"):
        indexer.select(*packed(q), 2, budget=256)
    assert not events("launch")
    indexer.select(*packed(q.contiguous()), 2, budget=256)
    assert len(events("launch")) == 6
