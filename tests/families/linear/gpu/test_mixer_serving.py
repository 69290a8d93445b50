"""The mixers as an engine calls them: pools, padding, drafts, prefix caching, graphs and invariance."""

import math
import random
from itertools import pairwise

import pytest
import torch
from tests.families.linear.mixer_calls import (
    MODEL_DIMS,
    TOKENS,
    each_mixer,
    ints,
    mix,
    run,
    run_exactly,
    tokens_at,
)
from tests.support.bad_values import same_bits
from tests.support.gpu import RUNS_KERNELS

import attngen
from attngen._core.verifying.memory import Guarded
from attngen._families.linear.cases.mixer_accuracy import expect_one_rounding
from attngen._families.linear.cases.mixer_case import MixerCase, on_device
from attngen.linear import Replay

ALL = slice(None)


def batched(mixer, *lengths, **options):
    """A call without states."""
    shapes = {"dims": MODEL_DIMS[mixer], "lengths": lengths, "layout": "batched"}
    return MixerCase(mixer, states="none", brings_out=False, **shapes | options).arguments()


def pool_for(mixer, slots):
    return torch.randn(slots, 2, *reversed(MODEL_DIMS[mixer])) / 2


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("padding", [-1, 0])
def test_padding_touches_no_state(device, backend, tokens, padding):
    given = batched("gdn", *[tokens] * 4) | {
        "state": pool_for("gdn", 4),
        "pad_slot": 0 if padding == 0 else None,
    }
    for name in TOKENS & given.keys():
        given[name][1:] = math.nan
    out, state = run(given | {"slots": ints([2, padding, padding, padding])}, device, backend)
    alone = run(tokens_at(given, slice(1)) | {"slots": ints([2])}, device, backend)
    assert same_bits(out[:1], alone[0]) and same_bits(state, alone[1])
    assert same_bits(state[[0, 1, 3]], given["state"][[0, 1, 3]])


@each_mixer
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_prompt_in_a_recycled_slot_starts_from_zeros(device, backend, mixer, tokens):
    given, pool = batched(mixer, tokens) | {"slots": ints([0])}, pool_for(mixer, 1)
    recycled = {"state": pool * math.nan, "has_initial_state": torch.tensor([False])}
    found, wanted = (run(given | states, device, backend) for states in (recycled, {"state": pool * 0}))
    assert all(map(torch.equal, found, wanted))


def test_offsets_past_two_to_the_31(device, backend):
    stride, rows = 1 << 25, 73
    memory = torch.empty(rows * stride, dtype=torch.bfloat16, device=device)

    def spread(tensor, column):
        return (
            memory.view(rows, stride)[:, column : column + tensor[0].numel()].view(tensor.shape).copy_(tensor)
        )

    for mixer in MODEL_DIMS:
        given = MixerCase(mixer, dims=MODEL_DIMS[mixer], lengths=(66, 1), states="none").arguments()
        given |= {"state": pool_for(mixer, rows).bfloat16(), "slots": ints([70, 72])}
        wanted = run(given, device, backend)
        for names in (TOKENS & given.keys(), ["out"], ["state"]):
            placed = on_device(given, device)
            placed |= {name: spread(placed[name], 4096 * index) for index, name in enumerate(sorted(names))}
            assert same_bits(mix(placed, backend=backend).cpu(), wanted[0]), names
            assert same_bits(placed["state"].cpu(), wanted[1]), names
    memory = placed = None
    torch.cuda.empty_cache()


@pytest.mark.parametrize("tokens", [1, 9])
def test_more_requests_than_an_axis_of_a_grid_holds(cuda, backend, tokens):
    distinct = MixerCase(dims=(8, 8), lengths=(tokens,) * 7, layout="batched", states="own", brings_out=False)
    few = on_device(distinct.arguments(), cuda)
    many = few | {name: torch.cat([x] * 10_000) for name, x in few.items() if name in (*TOKENS, "state")}
    out, wanted = mix(many, backend=backend), mix(few, backend=backend)
    assert (out.unflatten(0, (-1, 7)) == wanted).all()
    assert (many["state"].unflatten(0, (-1, 7)) == few["state"]).all()


@each_mixer
def test_a_step_without_drafts_resumes_from_the_accepted_one(device, mixer):
    """Its placeholders for drafts hold NaN, and advance nothing."""
    given, pool, slots = batched(mixer, 8), pool_for(mixer, 5), ints([[3, 1, 4, 0]])
    exact_out, exact_state = run_exactly(tokens_at(given, ALL, [0, 1, 4]) | {"state": pool[3:4]})
    for name in TOKENS & given.keys():
        given[name][:, 5:] = math.nan
    _, drafted = run(tokens_at(given, ALL, slice(4)) | {"state": pool, "draft_slots": slots}, device)
    step = {"state": drafted, "draft_slots": slots, "accepted": ints([2]), "seq_lens": ints([1])}
    out, state = run(tokens_at(given, ALL, slice(4, 8)) | step, device)
    expect_one_rounding(mixer, "out", out[:, 0], exact_out[:, 2], torch.tensor([True]))
    expect_one_rounding(mixer, "state", state[3:4], exact_state, torch.tensor([True]))
    assert not out[:, 1:].any() and same_bits(state[[0, 1, 2, 4]], drafted[[0, 1, 2, 4]])


@each_mixer
def test_replay_follows_snapshots(device, mixer):
    rng, batch, width, steps = random.Random(0), 3, 4, 100 if device.type == "cuda" else 12
    given = on_device(batched(mixer, *[width * steps] * batch), device)
    state, rows = pool_for(mixer, batch).to(device), torch.arange(batch, device=device)
    snapshots, table = (
        state.repeat_interleave(width, 0),
        torch.arange(batch * width).view(batch, -1).to(device),
    )
    initial, replay, accepted = state.clone(), Replay.of(state), ints([0] * batch).to(device)
    found, wanted = [], []
    for step in range(steps):
        lengths = [rng.randint(1, width) for _ in range(batch)]
        tokens = tokens_at(given, ALL, slice(step * width, (step + 1) * width))
        tokens["seq_lens"] = ints(lengths).to(device)
        found.append(mix(tokens, state=state, replay=replay, accepted=accepted))
        wanted.append(mix(tokens, state=snapshots, draft_slots=table, accepted=accepted.clamp(min=1)))
        accepted = ints([rng.randint(1, length) for length in lengths]).to(device)
        assert step > 2 or same_bits(state, initial), "a state is written only when its log is full"
    replay.settle(state, accepted)
    last = snapshots[table[rows, accepted.long() - 1]]
    torch.testing.assert_close(state, last, rtol=0, atol=2**-14 * float(last.abs().max()))
    found, wanted = torch.cat(found), torch.cat(wanted)
    torch.testing.assert_close(found, wanted, rtol=2**-7, atol=2**-14 * float(wanted.abs().max()))


@each_mixer
def test_a_prompt_has_the_same_bits_whole_in_pieces_and_from_a_checkpoint(device, backend, mixer):
    """On the CPU a state is rounded to float32 only when it is stored, so there the bits may differ."""
    given, pool = batched(mixer, 259, batch_invariant=True), pool_for(mixer, 4)
    checkpoint = {"checkpoint_slots": ints([[3]]), "checkpoint_offsets": ints([[128]])}
    whole, pool = run(
        given | {"state": pool, "read_slots": ints([0]), "slots": ints([1])} | checkpoint, device, backend
    )

    for source, cuts in ((0, [0, 64, 256, 259]), (3, [128, 259])):
        state, outs = pool, []
        for begin, end in pairwise(cuts):
            slots = {"state": state, "read_slots": ints([2 if outs else source]), "slots": ints([2])}
            out, state = run(tokens_at(given, ALL, slice(begin, end)) | slots, device, backend)
            outs.append(out)
        exactly = {"rtol": 0, "atol": 0} if RUNS_KERNELS else {}
        torch.testing.assert_close((torch.cat(outs, 1), state[2]), (whole[:, cuts[0] :], pool[1]), **exactly)


@each_mixer
def test_a_request_s_bits_do_not_depend_on_its_batch(device, backend, mixer):
    lengths = (1, 1100, 5, 70, 0, 9)
    case = MixerCase(mixer, dims=MODEL_DIMS[mixer], lengths=lengths, states="own", brings_out=False)
    given = case.arguments() | {"batch_invariant": True}
    out, state = run(given, device, backend)
    firsts = given.pop("cu_seqlens").tolist()
    for request in range(4):
        rows, own = slice(firsts[request], firsts[request + 1]), slice(request, request + 1)
        alone = run(tokens_at(given, None, rows) | {"state": given["state"][own]}, device, backend)
        assert same_bits(alone[0][0], out[rows]) and same_bits(alone[1], state[own])


@each_mixer
def test_a_neighbour_s_nan_stays_its_own(device, backend, mixer):
    given = MixerCase(mixer, dims=MODEL_DIMS[mixer], lengths=(9, 20, 3, 70, 65), states="own").arguments()
    clean, firsts = run(given, device, backend), given["cu_seqlens"].tolist()
    for request, filler in ((1, math.nan), (3, math.inf)):
        given["state"][request] = filler
        for name in TOKENS & given.keys():
            given[name][firsts[request] : firsts[request + 1]] = filler
    out, state = run(given, device, backend)
    for request in (0, 2, 4):
        rows = slice(firsts[request], firsts[request + 1])
        assert same_bits(out[rows], clean[0][rows]) and same_bits(state[request], clean[1][request])


@each_mixer
def test_a_call_repeats_its_bits_within_the_workspace_that_it_states(device, backend, mixer):
    case = MixerCase(mixer, dims=MODEL_DIMS[mixer], lengths=(1500, 1, 70), checkpoints=2)
    given = case.arguments()
    first = run(given, device, backend)
    for filler in (0xFF, 0, 0x7F) if device.type == "cuda" else (0xFF,):
        placed = on_device(given, device) | {"backend": backend}
        size = attngen.workspace_size(case.operation, **placed) if RUNS_KERNELS else 0
        workspace = Guarded([max(size, 1)], torch.uint8, device)
        out = mix(placed, workspace=workspace.tensor.fill_(filler))
        assert same_bits(out.cpu(), first[0]) and same_bits(placed["state"].cpu(), first[1])
        assert workspace.guards_hold()


@each_mixer
def test_a_graph_follows_new_lengths_and_slots(cuda, backend, mixer):
    given = on_device(tokens_at(batched(mixer, 1400), 0) | {"backend": backend}, cuda)
    pool = pool_for(mixer, 6).to(cuda)
    steps = [
        ([0, 1, 2, 3, 4], [0, 1, 2, 3], [1, 1, 1, 1]),
        ([0, 1300, 1301, 1301, 1400], [5, 2, 99, 0], [0, 1, 1, 1]),
        ([0, 70, 200, 209, 209], [1, -1, 4, 99], [1, 1, 0, 0]),
        ([0, 0, 0, 0, 0], [99, 99, 99, 99], [1, 1, 1, 1]),
    ]
    steps = [
        on_device(
            {"cu_seqlens": ints(offsets), "slots": ints(slots), "has_initial_state": ints(flags).bool()}, cuda
        )
        for offsets, slots, flags in steps
    ]
    captured, state = {name: x.clone() for name, x in steps[0].items()}, pool.clone()
    mix(given | captured, state=pool.clone())  # kernels load at first use
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = mix(given | captured, state=state)
    for step in steps * 2:
        for name, value in step.items():
            captured[name].copy_(value)
        graph.replay()
        assert same_bits(out, mix(given | step, state=pool)) and same_bits(state, pool)


def test_a_compiled_step_updates_its_pool_in_place(cuda):
    torch.compiler.reset()
    given = MixerCase(lengths=(70, 1, 3), checkpoints=1, brings_out=False).arguments()
    placed = {name: value.to(cuda, copy=True) for name, value in given.items()}
    out = torch.compile(attngen.linear.delta_rule, fullgraph=True, backend="aot_eager")(**placed)
    assert all(map(same_bits, (out.cpu(), placed["state"].cpu()), run(given, cuda)))
