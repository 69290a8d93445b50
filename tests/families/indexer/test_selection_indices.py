"""The kernels' own index arithmetic, compiled for the host."""

import ctypes
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

TILE, LARGEST = 32768, 2**31 - 1

int32s = st.integers(-3, 60) | st.integers(-LARGEST - 1, LARGEST)
widths = st.integers(0, 9 * TILE) | st.integers(0, LARGEST) | st.integers(1, 9).map(lambda n: n * TILE)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return load_probe("families/indexer/selection_probe.cpp", tmp_path_factory)


def answers(function, count, *arguments):
    found = (ctypes.c_int * count)()
    function(*arguments, found)
    return list(found)


@given(widths, st.floats(0, 1), st.sampled_from([1, 2, 4, 8]))
def test_the_blocks_of_a_row_cover_its_range(probe, columns, part, most_blocks):
    length = int(columns * part)
    blocks, share, at_work, threads = answers(probe.split, 4, columns, length, most_blocks)
    assert 1 <= at_work <= blocks <= most_blocks
    assert (at_work - 1) * share < max(length, 1) <= at_work * share
    assert threads % 32 == 0 and threads <= 1024
    assert share <= 32 * threads or (blocks, threads) == (1, 1024)


@given(int32s, int32s, st.integers(0, 70) | widths, st.booleans())
def test_a_range_stays_in_its_row_whatever_the_device_holds(probe, start, end, columns, compressed):
    first_key, first_column, length = answers(probe.range, 3, start, end, columns, compressed)
    assert first_key == max(start, 0)
    assert first_column == (0 if compressed else first_key)
    assert length == len(range(first_key, min(end, first_key - first_column + columns)))


@given(st.lists(int32s, max_size=4), st.sampled_from([1, 7, 64]), st.integers(-1, 1), st.integers(0, 300))
def test_a_token_gets_its_slot_or_minus_one(probe, table, page_size, sequence, token):
    entry, offset = divmod(token, page_size)
    slot = table[entry] * page_size + offset if sequence == 0 and entry < len(table) else -1
    found = probe.slot((ctypes.c_int32 * len(table))(*table), len(table), page_size, sequence, token)
    assert found == (slot if 0 <= slot <= LARGEST else -1)


@given(st.tuples(*[st.integers(0, 9)] * 3).filter(lambda splits: splits[0] + splits[2]))
def test_columns_skip_each_gap(probe, splits):
    left, gap, right = splits
    written = ([True] * left + [False] * gap + [True] * right) * 3
    places = [place for place, is_written in enumerate(written) if is_written]
    assert [probe.place(*splits, column) for column in range(len(places))] == places
    assert probe.place(*splits, len(places)) >= len(written)


@given(st.integers(1, 40_000), st.integers(1, 20_000), st.sampled_from([1, 16, 114, 132]))
def test_the_walks_visit_each_tile_once(probe, rows, columns, blocks):
    visits = (ctypes.c_int * (math.ceil(rows / 192) * math.ceil(columns / 128)))()
    probe.walk(rows, columns, blocks, visits)
    assert set(visits) == {1}


def test_the_walks_share_out_the_work(probe):
    assert probe.walk(4096, 32768, 132, (ctypes.c_int * (22 * 256))()) == math.ceil(22 * 256 / 132)


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "blocks", "is_paired"),
    [
        (4096, 8192, 4096, 132, True),
        (2100, 2496, 528, 132, True),
        (30_000, 256, 896, 132, True),
        (4096, 8192, 512, 132, False),
        (128, 8192, 4096, 132, False),
        (700, 700, 4096, 1, False),
    ],
)
def test_pairs_take_large_deep_products_and_each_square_once(probe, rows, columns, depth, blocks, is_paired):
    visits = (ctypes.c_int * (math.ceil(rows / 256) * math.ceil(columns / 256)))()
    assert probe.squares(rows, columns, depth, blocks, visits) == is_paired
    assert set(visits) == {1}
