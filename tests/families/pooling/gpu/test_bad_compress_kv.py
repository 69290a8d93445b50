"""Bad values in the lengths, offsets and pages of compress_kv."""

import random

import pytest
import torch
from tests.support.bad_values import SEEDS, above, assert_reported, guarded_call, outside, same_bits
from tests.support.latent_batches import ints

import attngen

RATIO, DIM, RING, PAGE_SIZE = 4, 64, 7, 8
COUNTS, LENGTHS, POSITIONS = (9, 14, 6), (11, 20, 6), 24
VICTIM = 1


def valid_call():
    """Sequence i has page i of the cache and of the state."""
    values, gates = torch.randn(2, sum(COUNTS), 2 * DIM).bfloat16()
    return {
        "values": values,
        "gates": gates,
        "cache": torch.zeros(3, PAGE_SIZE, 1, DIM, dtype=torch.bfloat16),
        "page_table": ints([[0], [1], [2]]),
        "kv_lens": ints(LENGTHS),
        "cu_seqlens_q": ints([0, *COUNTS]).cumsum(0).int(),
        "ratio": RATIO,
        "overlap": True,
        "state": torch.randn(3, RING, 1, 4 * DIM),
        "state_page_table": ints([[0], [1], [2]]),
        "rope": attngen.rope.plain(16, POSITIONS),
        "out": torch.zeros(sum(COUNTS), DIM, dtype=torch.bfloat16),
    }


def run(device, arguments):
    _, placed, reports = guarded_call(device, attngen.compress_kv, arguments)
    return {name: placed[name].cpu() for name in ("cache", "state", "out")}, reports


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", ["page_table", "state_page_table", "kv_lens", "past rope", "cu_seqlens_q"])
def test_a_bad_value_is_reported_and_harms_no_other_sequence(device, fault, seed):
    torch.manual_seed(seed)
    rng, call = random.Random(seed), valid_call()
    good, reports = run(device, call)
    assert not reports
    name, value = {
        "kv_lens": ("kv_lens", above(rng, RATIO * (PAGE_SIZE + 1))),
        "past rope": ("kv_lens", POSITIONS + RATIO + seed),
        "cu_seqlens_q": ("cu_seqlens_q", above(rng, sum(COUNTS) + 1)),
    }.get(fault, (fault, outside(rng, 0, 3)))
    victim = 2 if name == "cu_seqlens_q" else VICTIM
    spoiled = call[name].clone()
    spoiled[victim + (name == "cu_seqlens_q")] = value
    found, reports = run(device, call | {name: spoiled})

    assert_reported(reports, name, victim, value)
    others, rows = [i for i in range(3) if i != victim], slice(*call["cu_seqlens_q"][victim : victim + 2])
    assert all(same_bits(found[pool][others], good[pool][others]) for pool in ("cache", "state"))
    if name == "state_page_table":  # only its first two groups reach into the state
        assert found["out"][rows].isnan().any(1).nonzero().flatten().tolist() == [1, 5]
        assert not found["cache"][victim, :3].any() and same_bits(
            found["cache"][victim, 3:], good["cache"][victim, 3:]
        )
    else:
        assert not found["cache"][victim].any()
        assert name == "page_table" or found["out"][rows].isnan().all()
    found["out"][rows] = good["out"][rows]
    assert same_bits(found["out"], good["out"])
