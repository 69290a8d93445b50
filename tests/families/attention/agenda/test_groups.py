"""The kernels that find and gather groups with shared prefixes, run on the CPU."""

import random

import pytest
import torch

import attngen
from attngen._families.attention.cases.shared_prefixes import branching_table


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def random_batch(seed):
    generator = torch.Generator().manual_seed(seed)
    batch = (2, 9, 40)[seed % 3]
    table = branching_table(batch, 100, generator)
    return table, torch.randint(-100, 3000, (batch,), generator=generator).clamp(max=1600).int()


def test_a_request_joins_the_group_that_saves_it_the_most():
    table = torch.arange(6 * 500, dtype=torch.int32).view(6, 500)
    table[:5, :20] = table[0, :20]  # all but the last start alike
    table[3, :400] = table[1, :400]  # and two go on alike
    claims = attngen.find_shared_prefixes(table, ints(*[8000] * 6), page_size=16)
    assert claims.tolist() == [[1, 320], [3, 6400], [1, 320], [3, 6400], [1, 320], [-1, 0]]


@pytest.mark.parametrize(("keys", "shared"), [(-5, 0), (256, 0), (257, 256), (320, 304), (10**9, 480)])
def test_only_whole_pages_before_the_last_key_are_shared(keys, shared):
    table = torch.arange(30, dtype=torch.int32).repeat(2, 1)
    assert (
        attngen.find_shared_prefixes(table, ints(keys, 480 + 1), page_size=16)[:, 1].tolist() == [shared] * 2
    )


@pytest.mark.parametrize("seed", range(9))
def test_the_kernel_finds_the_references_groups(probe, seed):
    table, kv_lens = random_batch(seed)
    claims = torch.empty(len(table), 2, dtype=torch.int32)
    probe("find", *table.shape, 16, table, kv_lens, claims)
    assert torch.equal(claims, attngen.find_shared_prefixes(table, kv_lens, page_size=16))
    groups = claims[claims[:, 0] >= 0].unique(dim=0)
    assert len(groups) == len(groups[:, 0].unique())


@pytest.mark.parametrize("are_junk", [False, True])
@pytest.mark.parametrize("seed", range(9))
def test_a_member_has_its_groups_pages_whatever_was_claimed(probe, seed, are_junk):
    (table, kv_lens), rng = random_batch(seed), random.Random(seed)
    batch = len(table)
    queries = ints(*(rng.choice([0, 1, 1, 1, 4, 5]) for _ in table))
    offsets = torch.nn.functional.pad(queries.cumsum(0), (1, 0)).int()
    claims = attngen.find_shared_prefixes(table, kv_lens, page_size=16)
    if are_junk:
        claims = ints(
            *([rng.choice([0, 1, batch, -1]), rng.choice([400, 400, 810, 2**31 - 1])] for _ in table)
        )
    q = torch.arange(4 * int(offsets[-1]), dtype=torch.int32).view(-1, 4)
    shapes = (batch, 2), (len(q), 2), (batch + 1,), (batch,), q.shape
    members, origins, group_offsets, group_keys, gathered = results = [
        torch.full(shape, -9).int() for shape in shapes
    ]
    most_tiles = rng.choice([2, 100])
    probe("gather", batch, 100, table, offsets, kv_lens, claims, q, most_tiles, *results)

    assert group_offsets[0] == 0 and group_offsets.diff().min() >= 0
    assert ((group_offsets.diff() + 7) // 8).sum() <= most_tiles
    found = [(request, keys, first) for request, (keys, first) in enumerate(members.tolist()) if keys]
    for request, keys, first in found:
        leader = int(torch.searchsorted(group_offsets, first, right=True)) - 1
        rows, own = slice(first, first + queries[request]), range(*offsets[request : request + 2])
        assert 0 < len(own) <= 4 and keys == group_keys[leader] <= kv_lens[request] - len(own)
        assert torch.equal(table[request, : keys // 16], table[leader, : keys // 16])
        assert origins[rows].tolist() == [[request, token] for token in own]
        assert torch.equal(gathered[rows], q[own]) and rows.stop <= group_offsets[leader + 1]
    assert (origins[: group_offsets[-1], 0] >= 0).sum() == sum(queries[request] for request, _, _ in found)
    assert origins[: group_offsets[-1], 0].ge(-1).all()
    assert found or batch < 40 or are_junk or most_tiles == 2
