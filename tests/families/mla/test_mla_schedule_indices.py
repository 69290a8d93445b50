"""The latent attention kernels' own index arithmetic, compiled for the host."""

import ctypes
from collections import Counter, namedtuple
from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

STEP = 64

Segment = namedtuple("Segment", "team request begin end slot first_sharer last_sharer")

length = st.one_of(st.integers(-1, 200), st.integers(0, 40_000), st.sampled_from([2**24, 2**26]))
lengths = st.one_of(
    st.lists(length, min_size=1, max_size=40),
    st.builds(lambda n, count: [n] * count, length, st.integers(1, 300)),
)
junk = st.integers(-(2**31), 2**31 - 1)
teams = st.sampled_from([2, 3, 33, 132])


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = load_probe("families/mla/schedule_probe.cpp", tmp_path_factory)
    library.listed_key.restype = ctypes.c_int64
    return library


def ints(values):
    return (ctypes.c_int32 * len(values))(*values)


def schedule_for(probe, kv_lens):
    return [0, *accumulate(map(probe.request_cost, kv_lens))]


@st.composite
def any_schedule(draw, probe, kv_lens):
    """A fresh one or a stale one, with up to three entries replaced by junk."""
    equal = length.map(lambda n: [n] * len(kv_lens))
    starts = schedule_for(probe, draw(st.just(kv_lens) | st.permutations(kv_lens) | equal))
    for place in draw(st.lists(st.integers(0, len(kv_lens)), max_size=3)):
        starts[place] = draw(
            junk | st.integers(-5, 5).map(starts[place].__add__).filter(lambda n: abs(n) < 2**31)
        )
    return starts


def segments_of(probe, kv_lens, teams, starts=None):
    starts = starts or schedule_for(probe, kv_lens)
    rows = (ctypes.c_int32 * 7 * (len(kv_lens) + teams))()
    count = probe.list_segments(ints(kv_lens), ints(starts), len(kv_lens), teams, rows)
    return [Segment(*row) for row in rows[:count]]


def steps(keys):
    return -(-max(keys, 0) // STEP)


@given(lengths, teams, st.data())
def test_every_key_is_attended_once_whatever_the_schedule_holds(probe, kv_lens, teams, data):
    segments = segments_of(probe, kv_lens, teams, data.draw(any_schedule(probe, kv_lens)))
    for request, keys in enumerate(kv_lens):
        parts = [segment for segment in segments if segment.request == request]
        assert all(part.begin < part.end for part in parts)
        spans = [(min(part.begin, steps(keys)), min(part.end, steps(keys))) for part in parts]
        assert (spans[0][0], spans[-1][1]) == (0, steps(keys))
        assert all(before[1] == after[0] for before, after in pairwise(spans))


@given(lengths, teams, st.data())
def test_the_combine_kernel_reads_the_slots_that_were_written(probe, kv_lens, teams, data):
    segments = segments_of(probe, kv_lens, teams, data.draw(any_schedule(probe, kv_lens)))
    for request in range(len(kv_lens)):
        parts = [segment for segment in segments if segment.request == request]
        first, last = parts[0].first_sharer, parts[0].last_sharer
        read = [2 * team + (team == first) for team in range(first, last + 1)] if first < last else [-1]
        assert [part.slot for part in parts] == read
    slots = [segment.slot for segment in segments if segment.slot >= 0]
    assert len(set(slots)) == len(slots)
    assert all(slot < 2 * teams for slot in slots)


@given(lengths.filter(lambda kv_lens: max(kv_lens) <= 2**24), teams)
def test_no_team_has_much_more_than_its_share(probe, kv_lens, teams):
    work = Counter()
    for segment in segments_of(probe, kv_lens, teams):
        work[segment.team] += segment.end - segment.begin
    assert max(work.values()) <= sum(map(probe.request_cost, kv_lens)) / teams + 10


@given(lengths, teams)
def test_a_schedule_for_empty_sequences_splits_none(probe, kv_lens, teams):
    segments = segments_of(probe, kv_lens, teams, schedule_for(probe, [0] * len(kv_lens)))
    assert {segment.slot for segment in segments} == {-1}


def test_equal_requests_that_nearly_fill_the_chip_stay_whole(probe):
    assert {segment.slot for segment in segments_of(probe, [4096] * 128, 132)} == {-1}
    assert len({segment.team for segment in segments_of(probe, [4096] * 70, 132)}) > 125


@given(
    st.lists(st.integers(-2, 44) | st.integers(-(2**31), 2**31 - 1), max_size=70),
    st.integers(-1, 80),
    st.integers(-1, 80),
)
def test_the_listed_keys_are_the_counted_slots_inside_each_pool(probe, slots, count, extra_count):
    pages = 10
    found = [probe.listed_key(ints(slots), len(slots), count, extra_count, pages, key) for key in range(256)]
    assert [address for address in found if address] == [
        start + 16 * slot
        for start, counted in ((4096, count), (8192, extra_count))
        for slot in slots[: max(counted, 0)]
        if 0 <= slot < 4 * pages and max(count, extra_count) <= len(slots)
    ]


@given(st.lists(st.integers(-2, 22) | junk, min_size=3, max_size=3), st.integers(1, 20))
def test_a_ragged_request_is_attended_whole_or_not_at_all(probe, offsets, bound):
    before, begin, end = offsets
    tokens = ints([0] * 64)
    count = probe.attended_tokens(ints(offsets), 1, 20, bound, tokens)
    is_good = begin >= 0 and not begin < before <= 20 and end <= 20 and end - begin <= bound
    assert tokens[:count] == (list(range(begin, end)) if is_good else [])
