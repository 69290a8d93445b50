"""Bad values in the lengths, offsets and pages of block_maxima and expand."""

import random

import pytest
import torch
from tests.support.bad_values import SEEDS, above, assert_reported, below, guarded_call, outside, same_bits
from tests.support.latent_batches import ints

from attngen import indexer

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def run(device, function, arguments):
    _, placed, reports = guarded_call(device, function, arguments)
    return placed["out"].cpu(), reports


@pytest.mark.parametrize("name", ["page_table", "kv_lens", "cu_seqlens_q"])
def test_block_maxima(device, name, seed):
    torch.manual_seed(seed)
    rng, rows = random.Random(seed), slice(11, 30)  # of the last sequence
    call = {
        "q": torch.randn(30, 4, 64).bfloat16(),
        "cache": torch.randn(12, 16, 1, 64).bfloat16(),
        "page_table": torch.randperm(12).int().view(3, 4),
        "kv_lens": ints([40, 64, 60]),
        "cu_seqlens_q": ints([0, 10, 11, 30]),
        "block_size": 16,
        "out": torch.zeros(30, 4, 4),
    }
    good, reports = run(device, indexer.block_maxima, call)
    assert not reports
    value = {"page_table": outside(rng, 0, 12), "kv_lens": above(rng, 65), "cu_seqlens_q": above(rng, 31)}[
        name
    ]
    call[name][(2, 1) if name == "page_table" else -1] = value
    found, reports = run(device, indexer.block_maxima, call)

    assert_reported(reports, name, 2, value)
    good[rows, :, 1 if name == "page_table" else slice(None)] = torch.nan
    assert torch.equal(found.isnan(), good.isnan()) and same_bits(found.nan_to_num(), good.nan_to_num())


@pytest.mark.parametrize("name", ["page_table", "sequences"])
def test_expand(device, name, seed):
    rng = random.Random(seed)
    call = {"groups": ints([[0, 1], [1, -1]]), "lengths": ints([9, 8]), "ratio": 4, "page_size": 16}
    call |= {"page_table": ints([[3], [5]]), "sequences": ints([0, 1]), "out": torch.zeros(2, 11).int()}
    good, reports = run(device, indexer.expand, call)
    assert not reports
    call[name][1] = value = below(rng) if name == "page_table" else outside(rng, 0, 2)
    found, reports = run(device, indexer.expand, call)

    assert_reported(reports, name, 1, value)
    assert torch.equal(found[0], good[0]) and (found[1] == -1).all()
