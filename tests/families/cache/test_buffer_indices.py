"""The kernel's own index arithmetic, compiled for the host."""

from ctypes import c_int64

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

addresses = st.integers(0, 2**48)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = load_probe("families/cache/window_probe.cpp", tmp_path_factory)
    library.quotient.restype = library.window_count.restype = c_int64
    return library


@given(st.integers(0, 2**63 - 1), st.integers(1, 2**40))
def test_division(probe, n, divisor):
    for near in {n, n - n % divisor, max(n - n % divisor - 1, 0)}:
        assert probe.quotient(c_int64(near), c_int64(divisor)) == near // divisor


@given(addresses, addresses, st.integers(0, 100))
def test_windows_cover_a_run_once_and_read_nothing_else(probe, target, source, size):
    covered, answer = [], (c_int64 * 3)()
    for index in range(probe.window_count(c_int64(target), c_int64(size)) + 2):
        probe.window(*map(c_int64, (target, source, size, index)), answer)
        offset, count, as_words = answer
        covered += range(offset, offset + count)
        if as_words:
            first = source + offset
            assert (count, (target + offset) % 16) == (16, 0)
            assert source <= first // 4 * 4
            assert -(-(first + 16) // 4) * 4 <= source + size
    assert covered == list(range(size))
