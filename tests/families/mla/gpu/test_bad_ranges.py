"""Bad values in the ranges and positions of sparse MLA."""

import random

import pytest
import torch
from tests.support.bad_values import SEEDS, above, assert_reported, guarded_call, outside, same_bits
from tests.support.latent_batches import ints

import attngen
from attngen import mla
from attngen.reference import mla as reference

PAGE_SIZE, PAGES, LONGEST, POSITIONS = 16, 24, 150, 10
VICTIM = 1  # the one token of sequence 1
FAULTS = ["page_table", "longest", "bounds", "sequences", "positions"]


def valid_call(is_packed):
    call = {
        "q": torch.randn(4, 8, 512).bfloat16(),
        "sequences": ints([0, 1, 0, -7]),  # the last token is padding
        "positions": ints([3, 9, 0, -1]),
        "rope": attngen.rope.plain(64, POSITIONS),
    }
    for pool in range(2):
        call[f"cache {pool}"] = rows = torch.randn(PAGES, PAGE_SIZE, 1, 512).bfloat16()
        if is_packed:
            call[f"cache {pool}"] = packed = torch.zeros(PAGES, PAGE_SIZE, 1, 584, dtype=torch.uint8)
            reference.append(rows.view(-1, 512), None, packed, slot_mapping=torch.arange(PAGES * PAGE_SIZE))
        call[f"page_table {pool}"] = torch.randperm(PAGES).int().view(2, -1)
        call[f"bounds {pool}"] = ints([[-5, 70], [37, 181], [100, 101], [9, 9]])
    return call


def attend(backend, **call):
    first, extra = (mla.Ranges(call[f"page_table {i}"], call[f"bounds {i}"], LONGEST) for i in range(2))
    options = {
        "scale": 0.05,
        "rope_dim": 0,
        "extra_cache": call["cache 1"],
        "extra_indices": extra,
        "backend": backend,
    }
    options |= {"sequences": call["sequences"], "inverse_rope": call["rope"], "positions": call["positions"]}
    return mla.sparse(call["q"], call["cache 0"], first, **options)


def run(device, backend, arguments):
    out, _, reports = guarded_call(device, attend, arguments | {"backend": backend})
    return out.cpu(), reports


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("is_packed", [False, True], ids=["same", "packed"])
def test_a_bad_value_is_reported_and_spoils_one_token(device, backend, is_packed, fault, seed):
    torch.manual_seed(seed)
    rng, call, pool = random.Random(seed), valid_call(is_packed), seed % 2
    good, reports = run(device, backend, call)
    assert not reports and good.isfinite().all() and not good[-1].any()
    if fault == "page_table":
        call[f"page_table {pool}"][1, rng.randrange(2, 12)] = value = outside(rng, 0, PAGES)
    elif fault == "longest":
        value = LONGEST + 1 + seed
        call[f"bounds {pool}"][VICTIM] = ints([3, 3 + value])
    elif fault == "bounds":
        value = above(rng, PAGES // 2 * PAGE_SIZE + 1)
        call[f"bounds {pool}"][VICTIM] = ints([value - 20, value])
    else:
        call[fault][VICTIM] = value = outside(rng, 0, 2 if fault == "sequences" else POSITIONS)
    found, reports = run(device, backend, call)

    assert_reported(reports, fault, VICTIM, value)
    assert found[VICTIM].isnan().all()
    found[VICTIM] = good[VICTIM]
    assert same_bits(found, good)
