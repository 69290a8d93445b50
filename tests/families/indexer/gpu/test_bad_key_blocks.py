"""Bad values in the lengths, offsets and pages of block_maxima, listed logits and expand."""

import random

import pytest
import torch
from tests.support.bad_values import SEEDS, above, assert_reported, below, guarded_call, outside, same_bits
from tests.support.latent_batches import ints

from attngen import indexer
from attngen.reference import indexer as reference

pytestmark = pytest.mark.parametrize("seed", SEEDS)


def run(device, function, arguments):
    _, placed, reports = guarded_call(device, function, arguments)
    return placed["out"].cpu(), reports


@pytest.mark.parametrize("name", ["page_table", "kv_lens", "cu_seqlens_q"])
@pytest.mark.parametrize("block_size", [16, 32])
def test_block_maxima(device, name, block_size, seed):
    torch.manual_seed(seed)
    rng, rows = random.Random(seed), slice(11, 30)  # of the last sequence
    call = {
        "q": torch.randn(30, 4, 64).bfloat16(),
        "cache": torch.randn(12, 16, 1, 64).bfloat16(),
        "page_table": torch.randperm(12).int().view(3, 4),
        "kv_lens": ints([40, 64, 60]),
        "cu_seqlens_q": ints([0, 10, 11, 30]),
        "block_size": block_size,
        "out": torch.zeros(30, 4, 64 // block_size),
    }
    good, reports = run(device, indexer.block_maxima, call)
    assert not reports
    value = {"page_table": outside(rng, 0, 12), "kv_lens": above(rng, 65), "cu_seqlens_q": above(rng, 31)}[
        name
    ]
    call[name][(2, 1) if name == "page_table" else -1] = value
    found, reports = run(device, indexer.block_maxima, call)

    assert_reported(reports, name, 2, value)
    good[rows, :, 16 // block_size if name == "page_table" else slice(None)] = torch.nan
    assert torch.equal(found.isnan(), good.isnan()) and same_bits(found.nan_to_num(), good.nan_to_num())


@pytest.mark.parametrize("name", ["page_table", "kv_lens"])
@pytest.mark.parametrize("dim", [64, 256], ids=["listed", "wide"])
def test_paged_logits(device, name, dim, seed):
    torch.manual_seed(seed)
    rng, cache, table = (
        random.Random(seed),
        indexer.new_cache(12, 16, dim),
        torch.randperm(12).int().view(3, 4),
    )
    reference.append(torch.randn(3, 64, dim), cache, table, ints([64] * 3))
    call = {
        "q": reference.quantize(torch.randn(3, 2, 16, dim)),
        "cache": cache,
        "weights": torch.randn(6, 16),
    }
    call |= {"page_table": table, "kv_lens": ints([40, 64, 60]), "out": torch.zeros(6, 64)}
    if dim == 64:
        blocks = [
            [rng.choice([below(rng), above(rng, 8)]) if i % 4 else i // 4 for i in range(8)] for _ in range(6)
        ]
        call |= {"blocks": ints(blocks), "block_size": 8}
    good, reports = run(device, indexer.paged_logits, call)
    assert not reports and good.isfinite().any(1).all()
    call[name][(2, 1) if name == "page_table" else 2] = value = (
        outside(rng, 0, 12) if name == "page_table" else above(rng, 65)
    )
    found, reports = run(device, indexer.paged_logits, call)

    assert_reported(reports, name, 2, value)
    assert same_bits(found[:4], good[:4]) and found[4:][good[4:].isfinite()].isnan().all()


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
