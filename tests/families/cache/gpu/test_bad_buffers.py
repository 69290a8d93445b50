"""Bad slots and ranges in `attngen.buffers`."""

import random

import pytest
import torch
from tests.support.bad_values import above, assert_reported, below, outside
from tests.support.outcomes import (
    assert_others_same,
    bad_outcome,
    clean_outcome,
    each_seed,
    ints,
    one_of,
    randn,
    spoiled_outcome,
)

from attngen import buffers

each_index = pytest.mark.parametrize("bits", [32, 64])


def indices(values, bits):
    return torch.tensor(values, dtype=torch.int32 if bits == 32 else torch.int64)


def past_rows(bits):
    return ("slots", (), lambda rng: above(rng, 5, bits))


def gather_batch(**arguments):
    return {"out": buffers.gather_batch(**arguments)}


@each_seed
@each_index
def test_a_slot_past_a_buffer_is_not_filled(device, bits, seed):
    rng = random.Random(seed)
    given = {"buffer": torch.zeros(5, 37), "slots": indices([4, below(rng, bits=bits), 2, 0], bits)}
    given["values"] = torch.tensor([1.0, 2, 3, 4])
    assert clean_outcome(device, buffers.fill_batch, given)["buffer"].mean(1).tolist() == [4, 0, 3, 0, 1]
    if found := spoiled_outcome(device, buffers.fill_batch, given, past_rows(bits), 2, rng):
        assert found["buffer"].mean(1).tolist() == [4, 0, 0, 0, 1]


@each_seed
@each_index
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32], ids=str)
def test_a_slot_past_a_buffer_gathers_nan_or_minus_one(device, dtype, bits, seed):
    rng = random.Random(seed)
    given = {"buffer": (9 * randn(5, 37)).to(dtype), "slots": indices([4, below(rng, bits=bits), 2, 4], bits)}
    given["out"] = torch.full((4, 37), 7, dtype=dtype)
    clean = clean_outcome(device, gather_batch, given)
    assert (clean["out"][1] == 7).all()
    if found := spoiled_outcome(device, gather_batch, given, past_rows(bits), 2, rng):
        assert found["out"][2].isnan().all() if dtype.is_floating_point else (found["out"][2] == -1).all()
        assert_others_same(found, clean, ["out"], 2)


@pytest.mark.parametrize("call", [buffers.fill_batch, gather_batch], ids=["fill", "gather"])
def test_a_buffer_without_rows_has_no_slot(device, call):
    given = {"buffer": torch.zeros(0, 3), "slots": ints([-1, -1])} | (
        {} if call is gather_batch else {"values": 1}
    )
    clean_outcome(device, call, given)
    spoiled_outcome(device, call, given, ("slots", (), one_of(0)), 1, random.Random(0))


@pytest.mark.parametrize("count", [3, 256])
def test_a_slot_repeats_only_with_one_value_for_all(device, count):
    given = {
        "buffer": torch.zeros(count, 3),
        "slots": ints([1, *range(1, count - 1), -1]),
        "values": torch.tensor(2.0),
    }
    assert clean_outcome(device, buffers.fill_batch, given)["buffer"].sum() == 6 * (count - 2)
    found, reports = bad_outcome(
        device, buffers.fill_batch, given | {"values": randn(count)}, "slots must not repeat"
    )
    if found:
        assert [(each.argument, each.request, each.value) for each in reports] == [
            ("slots", 0, 1),
            ("slots", 1, 1),
        ]


def ranges(bits, count):
    """Of 3 elements each, but for an empty first one whose offsets are junk."""
    starts = [-9, *range(0, 4 * (count - 1), 4)]
    offsets = {"source_offsets": indices(starts, bits), "target_offsets": indices(starts, bits) + 1}
    sizes = indices([0] + [3] * (count - 1), bits)
    return offsets | {"source": randn(4 * count), "target": torch.zeros(4 * count), "sizes": sizes}


@each_seed
@each_index
@pytest.mark.parametrize("name", ["source_offsets", "target_offsets", "sizes"])
def test_a_range_outside_is_not_copied(device, name, bits, seed):
    count = 300 if seed % 2 else 5
    given, end = ranges(bits, count), 4 * count + (1 if name == "sizes" else -2)
    expected = clean_outcome(device, buffers.copy_batch, given)["target"].clone()
    expected[4 * (count - 2) :] = 0
    fault = (name, (), lambda rng: outside(rng, 0, end, bits))
    if found := spoiled_outcome(device, buffers.copy_batch, given, fault, count - 1, random.Random(seed)):
        assert torch.equal(found["target"], expected)


@pytest.mark.parametrize("count", [4, 256])
def test_written_ranges_that_meet(device, count):
    given = ranges(32, count)
    given["target_offsets"][-1] = 2
    found, reports = bad_outcome(device, buffers.copy_batch, given, "target_offsets")
    if found:
        blamed = [(each.argument, each.request, each.value) for each in reports]
        assert blamed == [("target_offsets", 1, 1), ("target_offsets", count - 1, 2)]


def test_a_range_that_is_written_where_one_is_read(device):
    def copy_within(buffer, **others):
        buffers.copy_batch(buffer, buffer, **others)

    given = {
        "buffer": randn(16),
        "source_offsets": ints([0, 4]),
        "target_offsets": ints([8, 12]),
        "sizes": ints([4, 4]),
    }
    clean_outcome(device, copy_within, given)
    found, reports = bad_outcome(
        device, copy_within, given | {"target_offsets": ints([8, 3])}, "also written"
    )
    if found:
        assert_reported(reports, "target_offsets", 1, 3)
