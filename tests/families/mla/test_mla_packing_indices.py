"""How requests that share a prefix are packed, by the kernels' own arithmetic compiled for the host."""

import ctypes
from collections import Counter, namedtuple
from itertools import chain, pairwise, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

STEP, PAGE, WIDTH, PAGES, TILE_ROWS = 64, 128, 12, 1000, 8

Part = namedtuple("Part", "request unit owner begin end slot")
Request = namedtuple("Request", "length claim pages")

junk = st.integers(-(2**31), 2**31 - 1)
requests = st.builds(
    Request,
    st.sampled_from([512, 513, 1024, 1300, 1536]) | st.integers(-1, PAGE * WIDTH + 1),
    st.sampled_from([(0, 512), (1, 1024), (1, 300)])
    | st.sampled_from([(0, 512), (-1, 0)])
    | st.tuples(junk, junk),
    st.sampled_from([range(WIDTH)] * 5 + [[0, 1, 2, *range(20, 29)], [0, PAGES, *range(2, WIDTH)]]),
)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return load_probe("families/mla/packing_probe.cpp", tmp_path_factory)


def ints(values):
    values = list(values)
    return (ctypes.c_int32 * len(values))(*values)


def parts_of(probe, batch, tokens, teams):
    lengths, claims, table = zip(*batch, strict=True)
    written, read = ((ctypes.c_int32 * width * 2000)() for width in (6, 2))
    tensors = ints(lengths), ints(chain(*claims)), ints(chain(*table))
    slots = probe.list_parts(*tensors, WIDTH, len(batch), tokens, teams, written, read)
    assert slots > 0
    written, read = ([tuple(x) for x in takewhile(lambda x: x[0] >= 0, rows)] for rows in (written, read))
    return [Part(*row) for row in written], read, slots


@given(st.lists(requests, min_size=2, max_size=30), st.integers(1, 4), st.sampled_from([1, 3, 33, 132]))
def test_each_key_counts_once_and_comes_from_the_own_page_whatever_is_claimed(probe, batch, tokens, teams):
    parts, read, slots = parts_of(probe, batch, tokens, teams)
    for index, request in enumerate(batch):
        own = [part for part in parts if part.request == index]
        steps = -(-max(request.length, 0) // STEP) if request.length <= PAGE * WIDTH else 0
        spans = sorted((min(part.begin, steps), min(part.end, steps)) for part in own)
        assert (spans[0][0], spans[-1][1]) == (0, steps)
        assert all(before[1] == after[0] for before, after in pairwise(spans))
        assert [part.slot for part in own if part.unit == index] + [
            part.slot for part in own if part.unit != index
        ] == ([slot for reader, slot in read if reader == index] or [-1])
        for part in (part for part in own if part.unit != index):
            owner, pages = batch[part.owner], -(-part.end * STEP // PAGE)
            assert list(owner.pages[:pages]) == list(request.pages[:pages])
            assert PAGES not in request.pages[:pages]
            assert part.end * STEP <= min(owner.length, request.length) - (tokens - 1)
    used = [slot for _, slot in read]
    assert len(set(used)) == len(used)
    assert all(0 <= slot < slots for slot in used)


def test_groups_fill_their_packs_and_leave_one_request_alone(probe):
    first, second = (Request(1100, claim, range(WIDTH)) for claim in ((0, 512), (1, 1024)))
    parts, _, _ = parts_of(probe, [first, second] * 9 + [second], tokens=2, teams=1)
    assert sorted(Counter(part.unit for part in parts if part.unit >= 19).values()) == [2, 4, 4, 4, 4]
