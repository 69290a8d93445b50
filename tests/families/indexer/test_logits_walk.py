"""The kernels' own division of work, compiled for the host."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

from attngen import indexer

KEYS = 700

blocks = st.sampled_from([1, 2, 5, 132])
positions = st.one_of(st.integers(-3, KEYS + 3), st.sampled_from([-(2**31), 0, 64, 2**31 - 1]))


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return load_probe("families/indexer/walk_probe.cpp", tmp_path_factory, "-O1")


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def walk(function, rows, keys, *arguments):
    """How often each logit is written, and each block's steps. The last argument counts the blocks."""
    counts, steps = torch.zeros(rows, keys, dtype=torch.int32), torch.zeros(arguments[-1], dtype=torch.int32)
    values = rows, keys, *arguments, counts, steps
    function(*(ctypes.c_void_p(x.data_ptr()) if isinstance(x, torch.Tensor) else x for x in values))
    return counts, steps


def within(starts, ends):
    keys = torch.arange(KEYS)
    return ((starts.view(-1, 1) <= keys) & (keys < ends.view(-1, 1))).int()


@given(
    st.lists(st.tuples(positions, positions), min_size=1), st.integers(1, 40), st.sampled_from([5, 6]), blocks
)
def test_each_packed_logit_has_one_writer(probe, ranges, repeats, head_bits, blocks):
    starts, ends = ints(ranges * repeats).T.contiguous()
    counts, _ = walk(probe.walk_packed, len(starts), KEYS, head_bits, starts, ends, blocks)
    assert torch.equal(counts, within(starts, ends))


@given(st.lists(positions, min_size=15), st.integers(1, 15), blocks, st.booleans())
def test_each_paged_logit_has_one_writer_even_by_a_stale_schedule(probe, lengths, next_n, blocks, is_stale):
    kv_lens = ints(lengths[len(lengths) % next_n :]).view(-1, next_n)
    schedule = indexer.schedule(kv_lens.flip(0) // 3 if is_stale else kv_lens, blocks=blocks)
    counts, _ = walk(probe.walk_paged, kv_lens.numel(), KEYS, next_n, kv_lens, None, schedule, blocks)
    assert torch.equal(counts, within(0 * kv_lens, kv_lens))


@given(st.lists(st.sampled_from([1, 2, 5, 6, 7, 13, 100]), min_size=1, max_size=9), blocks)
def test_runs_of_indices_have_one_writer(probe, runs, blocks):
    indices = torch.repeat_interleave(ints(runs)) % 2
    kv_lens = ints(torch.arange(len(indices)) * 37 % KEYS).view(-1, 1)
    schedule = indexer.schedule(kv_lens, indices=indices, blocks=blocks)
    counts, _ = walk(probe.walk_paged, len(kv_lens), KEYS, 1, kv_lens, indices, schedule, blocks)
    assert torch.equal(counts, within(0 * kv_lens, kv_lens))


junk = st.lists(st.tuples(st.integers(0, 15) | positions, st.integers(0, 12) | positions), min_size=2)


@given(junk, st.sampled_from([1, 2, 7, 14]), st.booleans())
def test_any_schedule_covers_the_ranges_and_no_more(probe, boundaries, next_n, has_runs):
    kv_lens = ints([5, 300, 0, 0, KEYS, 64, 650] * 2).view(-1, next_n)
    indices = ints([0] * 9 + [1] * 5) if has_runs and next_n == 1 else None
    arguments = next_n, kv_lens, indices, ints(boundaries), len(boundaries) - 1
    counts, _ = walk(probe.walk_paged, 14, KEYS, *arguments)
    assert torch.equal(counts > 0, within(0 * kv_lens, kv_lens) > 0)
    assert counts.max() < 100


@pytest.mark.parametrize("queries", [7, 700, 4096])
def test_causal_work_is_even(probe, queries):
    ends = ints(range(8193 - queries, 8193))
    _, steps = walk(probe.walk_packed, queries, 8192, 6, 0 * ends, ends, 132)
    assert steps.max() <= 1.06 * steps.float().mean() + 1


def test_ragged_work_is_even_and_a_run_shares_its_keys(probe):
    kv_lens = ints([20000 // (1 + i) for i in range(16)]).repeat_interleave(4).view(-1, 1)
    indices = ints(range(64)) // 4
    schedule = indexer.schedule(kv_lens, indices=indices, blocks=20)
    _, steps = walk(probe.walk_paged, 64, 20000, 1, kv_lens, indices, schedule, 20)
    assert steps.sum() == ((kv_lens[::4] + 63) // 64).sum()
    assert steps.max() <= steps.float().mean() + 3
