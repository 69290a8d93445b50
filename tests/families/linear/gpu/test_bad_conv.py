"""Bad values in the convolution's offsets, lengths, slots, checkpoints and drafts."""

import math
import random

import pytest
import torch
from tests.support.bad_values import SEEDS, above, assert_reported, below, outside, same_bits
from tests.support.gpu import RUNS_KERNELS
from tests.support.outcomes import bad_outcome, clean_outcome, outcome

from attngen._core.verifying.twins import Arena
from attngen._families.linear.cases.causal_conv import DRAFT_FORMS, PLAIN_FORMS, ConvCase
from attngen.linear import causal_conv

pytestmark = pytest.mark.parametrize("seed", SEEDS)

LENGTHS = [45, 3, 16, 8]
WRITTEN_SLOTS = ("slots", "checkpoint_slots", "draft_slots")
INDICES = (
    "cu_seqlens",
    "seq_lens",
    "read_slots",
    "checkpoint_offsets",
    "accepted",
    "parents",
    *WRITTEN_SLOTS,
)


@pytest.fixture
def rng(seed):
    return random.Random(seed)


@pytest.fixture
def bits(seed):
    return (32, 64)[seed % 2]


@pytest.fixture
def valid_call(rng, bits):
    """Every slot that it names is in use, and none is padding."""

    def arguments(form, **fields):
        fields |= {"channels": rng.choice([7, 64]), "width": rng.choice([2, 4, 4]), "out_layout": "dense"}
        case = ConvCase(
            form, tuple(rng.sample(LENGTHS, 4)), index_dtype=getattr(torch, f"int{bits}"), **fields
        )
        given = case.arguments(Arena("cpu"))
        if torch.is_tensor(given.get("has_initial_state")):
            del given["has_initial_state"]
        unused = 0
        for table in (given[name] for name in ("read_slots", *WRITTEN_SLOTS) if name in given):
            is_own_pool = table is given.get("read_slots") and "initial_state" in given
            table.copy_(torch.arange(table.numel()).view(table.shape) + (0 if is_own_pool else unused))
            unused += 0 if is_own_pool else table.numel()
        return given

    return arguments


def conv(**given):
    causal_conv(**given)


def changed(given, name, place, value):
    tensor = given[name].clone()
    tensor[place] = value
    return given | {name: tensor}


def rows_of(given, first, last):
    return slice(int(given["cu_seqlens"][first]), int(given["cu_seqlens"][last + 1]))


def assert_contained(device, given, spoiled, report, lost=None, rows=None):
    """The `lost` requests' rows are NaN and their slots as before. All else is as without the bad value."""
    argument, request, _ = report
    if not RUNS_KERNELS:
        bad_outcome(device, conv, spoiled, argument)
        return
    wanted, (found, reports) = clean_outcome(device, conv, given), outcome(device, conv, spoiled)
    assert_reported(reports, *report)
    rows = rows or rows_of(given, request, request)
    assert found["out"][rows].isnan().all()
    found["out"][rows] = wanted["out"][rows]
    for name in given.keys() & WRITTEN_SLOTS:
        slots = given[name][lost or [request]].flatten()
        wanted["state"][slots] = given["state"][slots]
    assert same_bits(found["out"], wanted["out"]) and same_bits(found["state"], wanted["state"])


@pytest.mark.parametrize(
    ("form", "name"),
    [
        *(("prefix hits", name) for name in ("seq_lens", "slots", "read_slots")),
        *(("prefix hits", name) for name in ("checkpoint_slots", "checkpoint_offsets")),
        *(("tree", name) for name in ("draft_slots", "accepted", "parents")),
        *(("widened", name) for name in ("slots", "accepted")),
    ],
)
def test_a_bad_index(device, valid_call, rng, bits, form, name):
    given, request = valid_call(form, trims=name == "seq_lens"), rng.randrange(4)
    if name == "seq_lens":  # the trimmed lengths leave no room for three checkpoints
        del given["checkpoint_slots"], given["checkpoint_offsets"]
    length = int(given["cu_seqlens"].diff()[request])
    if name == "seq_lens":
        value = above(rng, length + 1, bits)
    elif name == "checkpoint_offsets":
        value = outside(rng, 2, length + 1, bits)
    elif name == "accepted":
        value = outside(rng, 0 if form == "widened" else 1, 18, bits)
    else:
        value = outside(rng, -1, 2 if name == "parents" else len(given["state"]), bits)
    place = (request, 2)[: given[name].ndim]
    assert_contained(device, given, changed(given, name, place, value), (name, request, value))


@pytest.mark.parametrize("place", [0, 2, 4], ids=["first", "middle", "last"])
def test_a_bad_offset(device, valid_call, rng, place):
    """One in the middle also leaves the next request without rows."""
    given = valid_call("slots")
    total, request = len(given["out"]), max(place - 1, 0)
    value = below(rng) if place == 0 else above(rng, total + 1)
    lost = [1, 2] if place == 2 else [request]
    rows = rows_of(given, lost[0], lost[-1])
    rows = slice(0 if place == 0 else rows.start, total if place == 4 else rows.stop)
    spoiled = changed(given, "cu_seqlens", place, value)
    assert_contained(device, given, spoiled, ("cu_seqlens", request, value), lost, rows)


def test_drafts_that_outnumber_the_columns(device, valid_call):
    given = valid_call("widened")
    lengths = given["cu_seqlens"].diff()
    request, most = int(lengths.argmax()), int(lengths.max())
    given["state"] = given["state"][:, :-1]
    given["accepted"].clamp_(max=most - 1)
    given["seq_lens"] = lengths.clamp(max=most - 1)
    assert_contained(device, given, changed(given, "seq_lens", request, most), ("state", request, most))


def test_accepted_may_name_the_last_columns_but_none_past_them(device, valid_call, rng):
    given, request = valid_call("widened"), rng.randrange(4)
    most = given["state"].shape[1] - given["weight"].shape[1] + 2
    given["accepted"][request] = most
    spoiled = changed(given, "accepted", request, most + 1)
    assert_contained(device, given, spoiled, ("accepted", request, most + 1))


def test_a_state_that_is_only_a_result_gets_nan(device, valid_call, rng):
    if not RUNS_KERNELS:
        pytest.skip("the CPU path refuses")
    given, request = valid_call(rng.choice(["from zeros", "second pool"]), trims=True), rng.randrange(4)
    wanted = clean_outcome(device, conv, given)["state"]
    found, reports = outcome(device, conv, changed(given, "seq_lens", request, 1000))
    assert_reported(reports, "seq_lens", request, 1000)
    wanted[request] = math.nan
    torch.testing.assert_close(found["state"], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", ["prefix hits", "tree", "widened"])
def test_a_request_without_tokens_may_hold_junk(device, valid_call, rng, bits, form):
    given, request = valid_call(form), rng.randrange(4)
    given["seq_lens"] = given["cu_seqlens"].diff()
    given["seq_lens"][request] = 0
    wanted = clean_outcome(device, conv, given)
    for name in sorted((given.keys() & INDICES) - {"cu_seqlens", "seq_lens"}):
        given = changed(given, name, request, outside(rng, -1, 100, bits))
    found = clean_outcome(device, conv, given)
    assert same_bits(found["out"], wanted["out"]) and same_bits(found["state"], wanted["state"])


def test_junk_everywhere_stays_within_the_tensors(device, valid_call, rng, bits):
    if not RUNS_KERNELS:
        pytest.skip("the CPU path refuses")
    for form in (*PLAIN_FORMS, *DRAFT_FORMS):
        given = valid_call(form, trims=True)
        for name in (name for name in INDICES if name in given):
            values = given[name].flatten().tolist()
            junk = [rng.choice([x, x, x, rng.randrange(-2, 90), outside(rng, 0, 90, bits)]) for x in values]
            given[name] = given[name].new_tensor(junk).view(given[name].shape)
        found, _ = outcome(device, conv, given)  # which checks the guard bands
        assert all(same_bits(found[name], given[name]) for name in found.keys() - {"out", "state"})
