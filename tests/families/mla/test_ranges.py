"""Ranges in place of lists, and the inverse rotation, on the CPU path."""

import pytest
import torch
from hypothesis import given
from tests.support.latent_batches import ints
from tests.support.parity import assert_same_verdict, spoiled_calls

import attngen
from attngen import mla

OPTIONS = {"scale": 0.05, "rope_dim": 0}
TABLE = ints([[2, -1, 0], [-1, 1, 3]])  # of pages of 4
BOUNDS = ints([[[-3, 2], [9, 12]], [[6, 10], [5, 5]]])
SLOTS = ints([[[8, 9, -1, -1], [1, 2, 3, -1]], [[6, 7, 12, 13], [-1] * 4]])


def inputs():
    return torch.randn(2, 2, 3, 512).bfloat16(), torch.randn(4, 4, 1, 512).bfloat16()


def test_a_range_is_the_list_of_its_slots_in_either_pool():
    (q, cache), ranges = inputs(), mla.Ranges(TABLE, BOUNDS, 4)
    expected = mla.sparse(q, cache, SLOTS, extra_cache=-cache, extra_indices=SLOTS, **OPTIONS)
    for first, extra in ((ranges, SLOTS), (SLOTS, ranges), (ranges, ranges)):
        assert torch.equal(
            mla.sparse(q, cache, first, extra_cache=-cache, extra_indices=extra, **OPTIONS), expected
        )


def test_flat_tokens_name_their_sequences():
    q, cache = inputs()
    ranges, sequences = mla.Ranges(TABLE, BOUNDS.flatten(0, 1), 4), ints([0, 0, 1, -1])
    found = mla.sparse(q.flatten(0, 1), cache, ranges, sequences=sequences, **OPTIONS)
    assert torch.equal(found, mla.sparse(q, cache, SLOTS, **OPTIONS).flatten(0, 1))
    with pytest.raises(ValueError, match="unless `sequences` is given"):
        mla.sparse(q.flatten(0, 1), cache, ranges, **OPTIONS)


def test_the_inverse_rotation_undoes_rope_on_the_last_channels():
    (q, cache), rope, positions = (
        (x.float() for x in inputs()),
        attngen.rope.plain(24, 9),
        ints([[8, 1], [3, 0]]),
    )
    found = mla.sparse(q, cache, SLOTS, inverse_rope=rope, positions=positions, **OPTIONS)
    found[..., -24:] = attngen.rope.rotate(found[..., -24:], rope, positions, rope_interleaved=True)
    torch.testing.assert_close(found, mla.sparse(q, cache, SLOTS, **OPTIONS))


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        (mla.Ranges(TABLE, BOUNDS, 3), "longest"),
        (mla.Ranges(TABLE[:, :2], BOUNDS, 4), "bounds"),
        (mla.Ranges(TABLE.flip(0), BOUNDS, 4), "page_table"),
    ],
)
def test_the_cpu_path_refuses_a_bad_value(ranges, message):
    with pytest.raises(ValueError, match=message):
        mla.sparse(*inputs(), ranges, **OPTIONS)


def sparse_by_parts(table, bounds, longest, cos, sin, **options):
    return mla.sparse(
        indices=mla.Ranges(table, bounds, longest), inverse_rope=(cos, sin), **OPTIONS, **options
    )


CALL = dict(zip(("q", "cache", "cos", "sin"), (*inputs(), *attngen.rope.plain(64, 2)), strict=True))
CALL |= {"table": TABLE, "bounds": BOUNDS, "longest": 4, "positions": ints([[0, 0], [0, 0]])}
PACKED = {
    "cache": torch.zeros(4, 4, 1, 288, dtype=torch.uint8),
    "scales_after": "row",
    "sequences": ints([[0, 0], [1, 1]]),
}


@given(spoiled_calls([(sparse_by_parts, CALL), (sparse_by_parts, CALL | PACKED)]))
def test_the_cpu_path_and_the_library_refuse_the_same_calls(library_dir, call):
    assert_same_verdict(
        *call, value_errors=["longest bounds", "pages in use", "ends of bounds", "sequences must"]
    )
