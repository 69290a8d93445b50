"""The kernels' own index arithmetic, compiled for the host."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

import attngen

PAGES = 2**20

int32s = st.one_of(st.integers(-3, 60), st.integers(-(2**31), 2**31 - 1), st.sampled_from([PAGES - 1, PAGES]))


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = load_probe("families/cache/index_probe.cpp", tmp_path_factory)
    library.slot_written.restype = ctypes.c_int64
    return library


def slot_written(probe, table, page_size, token, *, start=0, kept=0, ring_size=0, length=0):
    row, token = (ctypes.c_int32 * len(table))(*table), ctypes.c_int64(token)
    return probe.slot_written(row, len(table), PAGES, page_size, start, kept, ring_size, token, length)


@given(
    st.lists(int32s, max_size=6), st.sampled_from([1, 7, 16, 2**14]), int32s, st.sampled_from([0, 0, 2**32])
)
def test_a_token_gets_its_slot_or_none_whatever_the_device_holds(probe, table, page_size, start, excess):
    for token in (*range(excess - 2, excess + 50), 2**31 - 1, -start):
        column, offset = divmod(start + token, page_size)
        inside = 0 <= token < 2**31 and start >= 0 and column < len(table) and 0 <= table[column] < PAGES
        expected = table[column] * page_size + offset if inside else -1
        assert slot_written(probe, table, page_size, token, start=start) == expected


@given(st.integers(0, 5), st.integers(1, 20), st.one_of(st.integers(0, 90), st.integers(0, 2**31 - 1)))
def test_each_slot_of_a_ring_has_one_writer_its_last(probe, kept, cycle, length):
    tokens = range(max(length - 70, 0), length)
    last = {token if token < kept else kept + (token - kept) % cycle: token for token in tokens}
    ring = {"kept": kept, "ring_size": kept + cycle, "length": length}
    writes = [(slot_written(probe, range(9), 3, token, **ring), token) for token in tokens]
    assert sorted(write for write in writes if write[0] >= 0) == sorted(last.items())


@given(st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(0, 9)), st.booleans())
def test_mrope_rows_are_the_references(probe, sections, interleaved):
    count = sum(sections)
    cos = torch.arange(3.0)[:, None].expand(3, count)
    options = {"mrope_sections": sections, "mrope_interleaved": interleaved}
    rows = attngen.rope.rotate(
        torch.ones(1, 1, 2 * count), (cos, 0 * cos), torch.arange(3)[:, None], **options
    )
    assert [probe.position_row(*sections, interleaved, k) for k in range(count)] == rows[
        0, 0, :count
    ].tolist()
