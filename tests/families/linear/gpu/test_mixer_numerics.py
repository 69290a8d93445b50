"""The mixers against float64, on their hardest inputs. Off a GPU the long ones are shorter."""

import math

import pytest
import torch
from tests.families.linear.mixer_calls import (
    KEYS,
    MODEL_DIMS,
    TOKENS,
    each_mixer,
    mix,
    roundings,
    run,
    run_exactly,
    tokens_at,
    values_of,
)

from attngen._families.linear.cases.mixer_accuracy import Outcome, expect_accurate, expect_one_rounding
from attngen._families.linear.cases.mixer_case import MixerCase, on_device

each_delta_rule = pytest.mark.parametrize("mixer", ["gdn", "kda"])
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
split_or_not = pytest.mark.parametrize("batch_invariant", [False, True], ids=["split", "whole"])

ALONE = {"layout": "batched", "states": "own", "brings_out": False}
TWICE_PLAIN = 3  # roundings: on usual inputs plain PyTorch is off by up to one and a half


@each_mixer
def test_lengths_around_the_edges_of_chunks(device, backend, mixer):
    lengths = (1, 7, 8, 9, 15, 16, 17, 33, 63, 64, 65, 127, 128, 129, 193)
    MixerCase(mixer, heads=(1, 1), dims=MODEL_DIMS[mixer], lengths=lengths).check(device, backend)


@pytest.mark.parametrize(
    ("mixer", "heads", "dims"),
    [
        ("gdn", (2, 8), (128, 128)),
        ("gdn", (16, 48), (128, 128)),
        ("gdn", (30, 30), (96, 192)),
        ("kda", (96, 96), (128, 128)),
        ("mamba2", (8, 256), (128, 64)),
        ("mamba2", (8, 32), (256, 80)),
        ("mamba2", (1, 48), (128, 64)),
    ],
    ids=str,
)
def test_the_heads_of_the_models(device, backend, mixer, heads, dims):
    """Some heads stand for all, to spare the reference."""
    case = MixerCase(mixer, heads=heads, dims=dims, lengths=(70, 1), states="own", brings_out=False)
    given = case.arguments()
    out, state = run(given, device, backend)
    assert out.isfinite().all() and state.isfinite().all()
    chosen = torch.tensor([0, heads[1] // 2 + 1, heads[1] - 2, heads[1] - 1])
    for name, value in given.items():
        if name in (*TOKENS, "state"):
            given[name] = value[:, chosen // (heads[1] // heads[0]) if name in KEYS else chosen]
        elif name != "cu_seqlens":
            given[name] = value[chosen]
    expect_accurate(case, given, Outcome(out[:, chosen], state[:, chosen]))


@each_mixer
@split_or_not
def test_128k_tokens(device, backend, mixer, batch_invariant):
    """The tokens repeat, and a period is an affine map of the state, which the recurrence gives."""
    period, periods = 250, 525 if device.type == "cuda" else 10
    given = MixerCase(
        mixer, dims=(128, 128), lengths=(period,), skip=None, wide_gates=True, **ALONE
    ).arguments()
    if mixer == "mamba2":  # the second head forgets next to nothing
        given["a"][1] = -1e-5
    else:
        given["gate"][:, :, 1] -= 15
        given["beta"][:, :, 1] -= 6
    state, zeros = given["state"][0].double().to(device), torch.zeros_like(values_of(given))
    added_out, added = (x[0].to(device) for x in run_exactly(given | {"state": 0 * given["state"]}))
    unit = {"state": torch.eye(128).repeat(1, 2, 1, 1), "x" if mixer == "mamba2" else "v": zeros}
    read, kept = (x[0].to(device) for x in run_exactly(given | unit))
    exact = []
    for _ in range(periods):
        exact.append(torch.einsum("hvk,thk->thv", state, read) + added_out)
        state = state @ kept + added

    placed = on_device(given, device)
    placed |= {name: torch.cat([value] * periods, 1) for name, value in placed.items() if name in TOKENS}
    out = mix(placed, backend=backend, batch_invariant=batch_invariant)[0]
    for head in range(2):
        for found, wanted in zip(out.chunk(5), torch.cat(exact).chunk(5), strict=True):
            assert roundings(found[:, head], wanted[:, head]) < TWICE_PLAIN
        assert roundings(placed["state"][0, head], state[head]) < TWICE_PLAIN


GATES = torch.tensor([0, -1e-7, -1e-3, -1, -5.5, -30, -200, -1e30, -math.inf])


@each_delta_rule
@each_dtype
def test_gates_from_none_to_underflow(device, backend, mixer, dtype):
    """A head for each. Then one that is wiped now and then, and in KDA one with all of them side by side."""
    shapes = {"heads": (1, len(GATES) + 2), "dims": (64, 16), "lengths": (140, 6)}
    case = MixerCase(mixer, dtype, gate="activated", wide_gates=True, **shapes)
    given = case.arguments()
    gate = given["gate"] if mixer == "kda" else given["gate"][..., None]
    gate[:, :-2] = GATES[:, None]
    gate[:, -2] = torch.where(torch.rand(gate[:, -2].shape) < 0.04, -math.inf, -1e-3)
    gate[:, -1] = GATES[torch.arange(gate.shape[-1]) % len(GATES)]
    case.check_call(given, device, backend)


@each_delta_rule
@pytest.mark.parametrize("gate", ["softplus", "bounded"])
def test_raw_gates_far_out(device, backend, mixer, gate):
    levels = torch.tensor([-math.inf, -6e4, -100, -18, 19.5, 20.5, 100, 6e4, math.inf])
    case = MixerCase(mixer, torch.float16, (1, len(levels)), (64, 16), gate=gate, lengths=(140, 6))
    given = case.arguments()
    given["gate"].movedim(1, -1).copy_(levels)
    given["beta"][::3], given["beta"][3::7] = 6e4, -math.inf
    case.check_call(given, device, backend)


@pytest.mark.parametrize("lower_bound", [-5.5, -5.6, -20])
def test_bounded_gates_at_their_bound(device, backend, lower_bound):
    """Down to -5.5, bf16 takes factors of up to 2 ** 64 within a band. Any key must survive them."""
    levels = torch.tensor([-math.inf, -9, 0, math.inf])
    case = MixerCase("kda", heads=(1, len(levels) + 1), dims=(64, 16), gate="bounded", lengths=(140, 6))
    given = case.arguments() | {"lower_bound": lower_bound}
    given["gate"][:, :-1] = levels[:, None]
    given["gate"][:, -1] = levels[torch.randint(len(levels), given["gate"][:, -1].shape)]
    given["k"][::3] *= 1e15
    given["k"][1::3] *= 1e-4
    case.check_call(given, device, backend)


@each_dtype
def test_mamba_s_decays_from_none_to_underflow(device, backend, dtype):
    case = MixerCase("mamba2", dtype, (1, len(GATES) - 1), (64, 16), lengths=(140, 6))
    given = case.arguments()
    given["a"].copy_(GATES[:-1])
    given["dt"][::5], given["dt"][1::9] = -100, 25
    case.check_call(given, device, backend)


@each_delta_rule
def test_16k_equal_keys_recall_each_value(device, backend, mixer):
    """An inverse by a series overflows here."""
    tokens = 16384 if device.type == "cuda" else 1100
    k = torch.randn(128).bfloat16().to(device).repeat(1, tokens, 1, 1)
    v, ones = torch.randn_like(k), k.new_ones(1, tokens, 1)
    given = {"q": k, "k": k, "v": v, "gate": 0 * (k if mixer == "kda" else ones), "beta": ones}
    out = mix(given, activated_gate=True, activated_beta=True, scale=0.5, backend=backend)
    # A result is a sum of up to 64 rounded differences of two values.
    assert roundings(out, v.double() / 2) < math.sqrt(2 * 64)


@each_delta_rule
@each_dtype
@pytest.mark.parametrize(("beta", "raw"), [("sigmoid", 20), ("doubled", 4)], ids=["1", "near 2"])
def test_equal_keys(device, backend, mixer, dtype, beta, raw):
    """Each request has a key of its own, so that no one rounding decides."""
    shapes = {"heads": (1, 1), "dims": (128, 16), "lengths": (80,) * 8}
    case = MixerCase(mixer, dtype, beta=beta, layout="batched", **shapes)
    given = case.arguments()
    given["k"].copy_(given["k"][:, :1].clone())
    given["beta"].fill_(raw)
    given["gate"].fill_(-12)
    case.check_call(given, device, backend)


@each_delta_rule
def test_keys_of_any_length_are_normalised(device, backend, mixer):
    """In fp16 the squares of the largest overflow, and the smallest are less than the norm's epsilon."""
    case = MixerCase(mixer, torch.float16, lengths=(100, 8))
    given = case.arguments()
    for name, sizes in (("k", [0, 1e4, 1, 1e-4, 300]), ("q", [1e4, 1, 0, 1e-4, 1e-2, 1, 50])):
        factors = torch.tensor(sizes)[torch.arange(len(given[name])) % len(sizes)]
        given[name].copy_((given[name] * factors[:, None, None]).clamp(-65504, 65504))
    case.check_call(given, device, backend)


@each_mixer
def test_a_long_request_among_empty_ones(device, mixer):
    """Its shapes are those of a decode step."""
    MixerCase(mixer, dims=(24, 40), lengths=(0, 70, *(0,) * 78)).check(device)


@each_mixer
def test_thousands_of_decode_steps_do_not_drift(device, mixer):
    """They would if beta or the decay were rounded to bf16, like the gates that they come from."""
    steps = 3000 if device.type == "cuda" else 200
    case = MixerCase(mixer, dims=(128, 16), lengths=(steps,), **ALONE)
    given = case.arguments()
    placed = on_device(given, device)
    out = torch.cat([mix(tokens_at(placed, slice(None), slice(t, t + 1))) for t in range(steps)], 1)
    exact_out, exact_state = run_exactly(given)
    noise = 2.0**-13  # a rounding of float32 for each step that the slow head remembers
    expect_one_rounding(case, "out", out[0].cpu(), exact_out[0], torch.ones(steps, dtype=torch.bool), noise)
    expect_one_rounding(case, "state", placed["state"].cpu(), exact_state, torch.tensor([True]), noise)


@each_mixer
@split_or_not
def test_a_slow_head_decays_in_float32(device, backend, mixer, batch_invariant):
    """Rounded to bf16 at each token, its state would never change."""
    options = {"gate": "activated", "beta": "activated", "skips_softplus": True, "has_bias": False}
    case = MixerCase(
        mixer, heads=(1, 1), dims=(128, 64), lengths=(2000,), wide_gates=True, **options, **ALONE
    )
    given = case.arguments()
    filled = {"a": -1, "dt": 0.0005, "x": 0} if mixer == "mamba2" else {"gate": -0.0005, "beta": 0}
    for name, value in filled.items():
        given[name].fill_(value)
    _, state = run(given | {"batch_invariant": batch_invariant}, device, backend)
    torch.testing.assert_close(state, given["state"] / math.e, rtol=5e-5, atol=0)


@each_mixer
def test_a_split_request_agrees_with_a_whole_one(device, backend, mixer):
    case = MixerCase(mixer, dims=MODEL_DIMS[mixer], lengths=(3, 2100, 40), checkpoints=3, brings_out=False)
    given = case.arguments()
    split, whole = (run(given | {"batch_invariant": flag}, device, backend) for flag in (False, True))
    for found, wanted in zip(split, whole, strict=True):
        assert torch.equal(found.isnan(), wanted.isnan())
        for head in range(2):
            assert roundings(found[:, head].nan_to_num(), wanted[:, head].nan_to_num().double()) < TWICE_PLAIN
