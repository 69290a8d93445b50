"""The kernels' own integer arithmetic, compiled for the host."""

import ctypes
from ctypes import c_float, c_int32, c_uint64, c_void_p

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

from attngen._families.generation.reference.philox import philox
from attngen._families.generation.reference.words import check_words, ends_with_word, pack_words, unpack_words

int64s = st.integers(-(2**63), 2**63 - 1)
logits = st.one_of(
    st.sampled_from([-1.0, 0.0, 1.0]), st.floats(width=32, allow_nan=False, allow_infinity=False)
)
entries = st.tuples(logits.map(lambda x: x + 0.0), st.one_of(st.integers(0, 2), st.integers(0, 2**30)))
runs = st.lists(st.integers(0, 2), max_size=4)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = load_probe("families/generation/sampling_probe.cpp", tmp_path_factory)
    library.random_word.restype, library.rank.restype = ctypes.c_uint32, c_uint64
    return library


@pytest.mark.parametrize(
    ("bits", "words"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_known_answers(bits, words):
    assert philox(*torch.tensor([bits] * 3)).tolist() == words


@given(st.tuples(int64s, int64s, int64s))
def test_the_reference_draws_the_kernels_words(probe, numbers):
    words = [probe.random_word(*map(c_uint64, numbers), index) for index in range(4)]
    assert philox(*torch.tensor(numbers)).tolist() == words


@given(entries, entries)
def test_ranks_follow_the_logit_and_then_the_lower_id(probe, entry, other):
    rank, floor = (probe.rank(c_float(logit), token) for logit, token in (entry, other))
    assert (rank > floor) == ((entry[0], -entry[1]) > (other[0], -other[1]))
    for nearby in (floor, floor + 1, floor >> 44 << 44):
        assert probe.reaches(c_float(entry[0]), entry[1], c_uint64(nearby)) == (rank >= nearby)


@given(st.lists(runs.filter(bool), max_size=4), st.integers(0, 2), runs)
def test_packed_words_match_the_end_of_a_history(probe, words, spare, history):
    packed = pack_words(words, width := sum(map(len, words)) + spare)
    expected = any(history[-len(word) :] == word for word in words)
    assert unpack_words(packed) == words
    assert ends_with_word(packed, history) == expected
    tokens = (c_int32 * len(history))(*history)
    assert probe.ends_with_word(c_void_p(packed.data_ptr()), width, tokens, len(history)) == expected


@given(
    st.lists(
        st.tuples(st.integers(-1, 5), st.one_of(st.integers(-2, 5), st.just(2**31 - 1))),
        min_size=1,
        max_size=4,
    )
)
def test_the_kernel_and_the_reference_call_the_same_word_lists_bad(probe, columns):
    packed = torch.tensor(columns, dtype=torch.int32).T.contiguous()
    if probe.has_bad_word(c_void_p(packed.data_ptr()), len(columns), 5):
        with pytest.raises(ValueError, match="bad_words"):
            check_words("bad_words", packed, 5)
    else:
        check_words("bad_words", packed, 5)
