"""Bad values in the mixers' offsets, lengths, slots, checkpoints, drafts and logs."""

import math
import random
from dataclasses import replace

import pytest
import torch
from tests.families.linear.mixer_calls import TOKENS, ints, mix
from tests.support.bad_values import SEEDS, above, assert_reported, below, outside, same_bits
from tests.support.gpu import RUNS_KERNELS, device_sm
from tests.support.outcomes import bad_outcome, clean_outcome, outcome

import attngen
from attngen import reference
from attngen._families.linear.cases.mixer_case import MixerCase
from attngen.linear import Replay

pytestmark = pytest.mark.parametrize("seed", SEEDS)

POOLS = ("state", "log", "counts")


@pytest.fixture
def rng(seed):
    return random.Random(seed)


@pytest.fixture
def case(rng, seed):
    """Each kernel has requests."""
    return MixerCase(
        ("gdn", "kda", "mamba2")[seed % 3],
        dims=rng.choice([(128, 72), (24, 40)]),
        lengths=tuple(rng.sample([70, 3, 20, 8], 4)),
        index_dtype=(torch.int32, torch.int64)[seed % 2],
        seed=seed,
    )


def mixer(log=None, counts=None, **given):
    mix(given, replay=None if log is None else Replay(log, counts))


def settle(log, counts, **given):
    Replay(log, counts).settle(**given)


def changed(given, name, place, value):
    tensor = given[name].clone()
    tensor[place] = value
    return given | {name: tensor}


def bits_of(case):
    return 8 * case.index_dtype.itemsize


def bad_slot(rng, case, given):
    return outside(rng, -1, len(given["state"]), bits_of(case))


def rows_of(given, first, last=None):
    offsets = given["cu_seqlens"]
    return slice(int(offsets[first]), int(offsets[(first if last is None else last) + 1]))


def slots_of(given, *requests):
    tables = [given[name] for name in ("slots", "checkpoint_slots", "draft_slots") if name in given]
    return [slot for table in tables for slot in table[list(requests)].flatten().tolist() if slot >= 0]


def assert_contained(device, given, spoiled, argument, request, value, *, lost=None, rows=None, call=mixer):
    """The `lost` requests' rows are NaN and their slots as before. All else is as without the bad value."""
    if not RUNS_KERNELS:
        bad_outcome(device, call, spoiled, argument)
        return
    wanted = clean_outcome(device, call, given)
    found, reports = outcome(device, call, spoiled)
    assert_reported(reports, argument, request, reports[0].value if reports and value is None else value)
    if "out" in given:
        rows = rows or rows_of(given, request)
        assert found["out"][rows].isnan().all()
        found["out"][rows] = wanted["out"][rows]
        assert same_bits(found["out"], wanted["out"])
    slots = slots_of(given, *(lost or [request]))
    for name in POOLS & given.keys():
        wanted[name][slots] = spoiled[name][slots]
        assert same_bits(found[name], wanted[name]), name


def arguments(case, backend=None):
    """A marker in `out` tells NaN from what was never written."""
    given = case.arguments()
    given["out"].fill_(7)
    return given | {"backend": backend}


@pytest.mark.parametrize(
    "name", ["seq_lens", "slots", "read_slots", "checkpoint_slots", "checkpoint_offsets"]
)
def test_a_bad_length_slot_or_checkpoint(device, backend, rng, case, name):
    case = replace(case, layout="padded", states=rng.choice(["read_slots", "second_slots"]), checkpoints=3)
    given, request = arguments(case, backend), rng.randrange(4)
    place, value = request, bad_slot(rng, case, given)
    if name == "seq_lens":
        value = above(rng, int(given["cu_seqlens"].diff()[request]) + 1, bits_of(case))
    elif name.startswith("checkpoint"):
        first, *_, last = (given["checkpoint_slots"][request] >= 0).nonzero().flatten().tolist()
        place = request, last
        if name == "checkpoint_offsets":
            passed = int(given[name][request, first])
            value = rng.choice([passed, outside(rng, 1, case.lengths[request] + 1, bits_of(case))])
    assert_contained(device, given, changed(given, name, place, value), name, request, value)


@pytest.mark.parametrize("name", ["seq_lens", "slots", "read_slots"])
@pytest.mark.parametrize("layout", ["batched", "ragged"])
def test_a_bad_value_among_decode_steps(device, rng, case, name, layout):
    case = replace(case, lengths=(1, 1, 1, 1), layout=layout, states="read_slots")
    given, request = arguments(case) | {"seq_lens": case.indices([1] * 4)}, rng.randrange(4)
    value = above(rng, 2, bits_of(case)) if name == "seq_lens" else bad_slot(rng, case, given)
    spoiled = changed(given, name, request, value)
    assert_contained(device, given, spoiled, name, request, value, rows=slice(request, request + 1))


@pytest.mark.parametrize("place", [0, 2, 4], ids=["first", "middle", "last"])
@pytest.mark.parametrize("decodes", [False, True], ids=["mixed", "decode"])
def test_a_bad_offset(device, backend, rng, case, place, decodes):
    """One in the middle also leaves the next request without rows."""
    given = arguments(replace(case, lengths=(1, 1, 1, 1)) if decodes else case, backend)
    total, request = len(given["out"]), max(place - 1, 0)
    value = below(rng) if place == 0 else above(rng, total + 1)
    lost = [1, 2] if place == 2 else [request]
    rows = rows_of(given, lost[0], lost[-1])
    rows = slice(0 if place == 0 else rows.start, total if place == 4 else rows.stop)
    spoiled = changed(given, "cu_seqlens", place, value)
    assert_contained(device, given, spoiled, "cu_seqlens", request, value, lost=lost, rows=rows)


@pytest.mark.parametrize("shape", [{"layout": "padded"}, {"layout": "batched", "lengths": (1, 1, 0, 1)}])
def test_a_state_that_is_only_a_result_gets_nan(device, backend, rng, case, shape):
    if not RUNS_KERNELS:
        pytest.skip("the CPU path refuses")
    case = replace(case, states=rng.choice(["result", "second_pool"]), **shape)
    given, request = arguments(case, backend), rng.randrange(4)
    given["state"].fill_(7)
    wanted = clean_outcome(device, mixer, given)["state"]
    found, reports = outcome(device, mixer, changed(given, "seq_lens", request, 1000))
    assert_reported(reports, "seq_lens", request, 1000)
    wanted[request] = math.nan
    torch.testing.assert_close(found["state"], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fault", ["written", "read", "accepted", "parents", "unstored parent", "too many"])
def test_bad_drafts(device, rng, case, fault):
    case = replace(case, lengths=(4, 3, 5, 3), states="tree")
    given, request = arguments(case), rng.randrange(4)
    name, place, value = "draft_slots", (request, rng.randrange(3)), bad_slot(rng, case, given)
    if fault == "read":
        given["accepted"][request], place = 6, (request, 5)
        given["state"].nan_to_num_()
    elif fault == "accepted":
        name, place, value = fault, request, outside(rng, 1, 7, bits_of(case))
    elif fault == "parents":
        name, place, value = fault, (request, 2), outside(rng, 0, 2, bits_of(case))
    spoiled = changed(given, name, place, value)
    if fault == "unstored parent":
        given["parents"][request, :3] = ints([-1, 0, 0])
        name, value, spoiled = "parents", 0, changed(given, name, (request, 0), -1)
    elif fault == "too many":
        given["accepted"].clamp_(max=4)
        given["state"].nan_to_num_()
        request, value, spoiled = 2, 5, given | {x: given[x][:, :4] for x in ("draft_slots", "parents")}
    assert_contained(device, given, spoiled, name, request, value)


def after_a_step(case):
    """Arguments for a second step with logs of 6 tokens, in which each request goes on from 2."""
    given = arguments(replace(case, lengths=(4, 3, 5, 3)))
    replay = Replay.of(given["state"], 6)
    first = {name: value for name, value in given.items() if name not in ("out", "backend")}
    mix(first, reference.linear, replay=replay, accepted=ints([0] * 4))
    return given | replay._asdict() | {"accepted": case.indices([2] * 4)}


@pytest.mark.parametrize("call", [mixer, settle], ids=["step", "settle"])
@pytest.mark.parametrize("name", ["slots", "accepted", "earlier", "latest"])
def test_a_bad_replay(device, rng, case, call, name):
    given, request = after_a_step(case), rng.randrange(4)
    if call is settle:
        given = {name: given[name] for name in (*POOLS, "slots", "accepted")}
    if name in given:
        value = bad_slot(rng, case, given) if name == "slots" else outside(rng, 0, 6, bits_of(case))
        spoiled = changed(given, name, request, value)
    else:
        place = int(given["slots"][request]), slice(None), int(name == "latest")
        name, value, spoiled = "replay", None, changed(given, "counts", place, outside(rng, 0, 7))
    assert_contained(device, given, spoiled, name, request, value, call=call)


def test_more_tokens_than_a_log_holds(device, case):
    given = after_a_step(case)
    given |= {"log": given["log"][:, :, :4], "accepted": ints([0] * 4), "seq_lens": ints([4, 3, 4, 3])}
    assert_contained(device, given, changed(given, "seq_lens", 2, 5), "replay", 2, 5)


@pytest.mark.parametrize("form", ["prompts", "tree", "replay"])
def test_junk_everywhere_stays_within_the_tensors(device, backend, rng, case, form):
    """Requests may overlap and share slots, so no result is defined. The prompts are split."""
    if not RUNS_KERNELS:
        pytest.skip("the CPU path refuses")
    if form == "prompts":
        long = {"heads": (1, 1), "dims": (24, 40), "lengths": (1100, 9, 0, 70, 1, 30, 5, 2)}
        given = arguments(replace(case, states="read_slots", checkpoints=2, **long), backend)
        size = attngen.workspace_size(case.operation, **given, sm=device_sm())
        given["workspace"] = torch.zeros(max(size, 1), dtype=torch.uint8)
    else:
        given = after_a_step(case) if form == "replay" else arguments(replace(case, states="tree"))
    total = len(given["out"])
    for name, value in given.items():
        if torch.is_tensor(value) and value.dtype in (torch.int32, torch.int64):
            for entry in value.view(-1).split(1):
                if rng.random() < (0.6 if name == "cu_seqlens" else 0.1):
                    entry.fill_(rng.choice([0, 1, total, rng.randrange(total), outside(rng, 0, total)]))
    found, _ = outcome(device, mixer, given)
    assert all(same_bits(found[name], given[name]) for name in TOKENS & given.keys())
