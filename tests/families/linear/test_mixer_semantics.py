"""What the mixers compute, on the CPU path."""

import importlib
import math
from dataclasses import replace

import pytest
import torch
from tests.families.linear.mixer_calls import each_mixer, in_float64, ints, mix, run, tokens_at, values_of
from torch.nn.functional import softplus

from attngen import linear, reference
from attngen._families.linear.cases.mixer_case import MixerCase
from attngen.linear import Replay

ALL = slice(None)
SMALL = {"heads": (2, 4), "dims": (8, 16), "brings_out": False}


def call_of(mixer, *lengths, **options):
    case = MixerCase(mixer, lengths=lengths, **SMALL | {"layout": "batched", "states": "none"} | options)
    return in_float64(case.arguments())


def pool_of(slots):
    return torch.randn(slots, 4, 16, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-12)


def by_matrices(q, k, v, g, beta, state, subtracts):
    """One head, with the transition written out: S = S diag(exp g) (I - beta k k^T) + beta v k^T."""
    outs = []
    for t in range(len(v)):
        transition = torch.eye(len(k[t])) - subtracts * beta[t] * k[t].outer(k[t])
        state = state @ torch.diag(g[t].exp().expand(len(k[t]))) @ transition + beta[t] * v[t].outer(k[t])
        outs.append(state @ q[t])
    return torch.stack(outs), state


@pytest.mark.parametrize("mixer", ["gdn", "kda"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gate": "bounded", "beta": "doubled", "scale": 0.3},
        {"gate": "activated", "beta": "activated", "skips_norm": True},
    ],
    ids=["softplus", "bounded", "activated"],
)
def test_the_delta_rule(mixer, options):
    given = call_of(mixer, 11, states="own", **options)
    out, state = run(given, "cpu")
    for head in range(4):
        q, k = (given[name][0, :, head // 2] for name in "qk")
        v, g, beta = (given[name][0, :, head] for name in ("v", "gate", "beta"))
        if options.get("gate") != "activated":
            q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            x, rate = g + given["dt_bias"][head], given["a_log"][head].exp()
            g = -5 / (1 + (-rate * x).exp()) if options else -rate * x.exp().log1p()
            beta = (2 if options else 1) / (1 + (-beta).exp())
        expected = by_matrices(
            q * options.get("scale", 8**-0.5), k, v, g, beta, given["state"][0, head], True
        )
        assert_close((out[0, :, head], state[0, head]), expected)


@pytest.mark.parametrize(
    "options", [{}, {"skip": "channel", "skips_softplus": True, "dt_limit": (0.3, 0.6)}], ids=str
)
def test_mamba2(options):
    given = call_of("mamba2", 11, states="own", **options)
    out, state = run(given, "cpu")
    for head in range(4):
        x, step = given["x"][0, :, head], given["dt"][0, :, head] + given["dt_bias"][head]
        step = step.clamp(0.3, 0.6) if options else step.exp().log1p()
        c, b = (given[name][0, :, head // 2] for name in "cb")
        mixed, last = by_matrices(c, b, x, given["a"][head] * step, step, given["state"][0, head], False)
        assert_close((out[0, :, head], state[0, head]), (mixed + given["d"][head] * x, last))


def model_code(name):
    pytest.importorskip(f"transformers.models.{name}")
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


@pytest.mark.parametrize(
    ("mixer", "model", "function"),
    [
        ("gdn", "qwen3_5", "torch_chunk_gated_delta_rule"),
        ("gdn", "qwen3_5", "torch_recurrent_gated_delta_rule"),
        ("kda", "kimi_linear", "chunk_kimi_delta_attention"),
        ("kda", "kimi_linear", "recurrent_kimi_delta_attention"),
    ],
)
def test_the_delta_rule_of_transformers(mixer, model, function):
    """Its states have their two last axes the other way round."""
    given = call_of(mixer, 70, 70, states="own")
    out, state = run(given, "cpu")
    q, k = (given[name].repeat_interleave(2, 2).float() for name in "qk")
    rate = given["a_log"].exp().view(4, *[1] * (mixer == "kda"))
    g, beta = -rate * softplus(given["gate"] + given["dt_bias"]), given["beta"].sigmoid()
    options = {"initial_state": given["state"].mT.float(), "output_final_state": True}
    expected = getattr(model_code(model), function)(
        q, k, given["v"].float(), g.float(), beta.float(), use_qk_l2norm_in_kernel=True, **options
    )
    torch.testing.assert_close((out.float(), state.mT.float()), expected, rtol=1e-4, atol=1e-4)


def test_the_mamba2_of_transformers():
    given = call_of("mamba2", 70, 70, states="own", dt_limit=(0.1, 0.9))
    out, state = run(given, "cpu")
    x, dt, a, b, c, d, bias, first = (
        given[name].float() for name in ("x", "dt", *"abcd", "dt_bias", "state")
    )
    expected = model_code("nemotron_h").mamba2_chunk_scan(
        x, dt, a, b, c, 32, d, bias, first, dt_softplus=True, dt_limit=(0.1, 0.9), return_final_states=True
    )
    torch.testing.assert_close((out.float(), state.float()), tuple(expected), rtol=1e-4, atol=1e-4)


@each_mixer
def test_ragged_requests_are_each_as_if_alone(mixer):
    given, pool = tokens_at(call_of(mixer, 14), 0), pool_of(5)
    batch = {"cu_seqlens": ints([1, 6, 6, 10, 13]), "seq_lens": ints([5, 99, 2, 3]), "pad_slot": 0}
    batch |= {"slots": ints([4, 99, 1, 0]), "read_slots": ints([2, 99, 99, 2])}
    out, state = run(given | batch | {"state": pool, "has_initial_state": ints([1, 1, 0, 1]).bool()}, "cpu")

    expected_out, expected_state = torch.zeros_like(out), pool.clone()
    for rows, first, slot in (
        (slice(1, 6), pool[2], 4),
        (slice(6, 8), 0 * pool[0], 1),
        (slice(10, 13), pool[2], None),
    ):
        expected_out[rows], last = run(tokens_at(given, None, rows) | {"state": first[None]}, "cpu")
        if slot is not None:
            expected_state[slot] = last
    assert_close((out, state), (expected_out, expected_state))


def test_the_caller_s_out_keeps_the_rows_of_no_request():
    given = tokens_at(call_of("gdn", 6), 0) | {"cu_seqlens": ints([1, 5]), "seq_lens": ints([2])}
    out = torch.full_like(values_of(given), 7)
    assert mix(given, out=out) is out
    assert (out[[0, 5]] == 7).all() and not out[3:5].any() and torch.equal(out[1:3], mix(given)[1:3])


def test_a_second_pool_is_only_read_and_an_empty_request_passes_its_state_on():
    given, first, last = call_of("gdn", 3, 0), pool_of(2), pool_of(2) * math.nan
    mix(given, initial_state=first, state=last)
    assert torch.equal(first, pool_of(2))
    assert_close(last, torch.stack([run(given | {"state": first}, "cpu")[1][0], first[1]]))


@each_mixer
def test_a_checkpoint_is_the_state_of_a_prefix(mixer):
    given, pool = call_of(mixer, 9) | {"slots": ints([0])}, pool_of(4)
    checkpoints = {"checkpoint_slots": ints([[3, -1, 1]]), "checkpoint_offsets": ints([[2, 99, 9]])}
    _, state = run(given | checkpoints | {"state": pool}, "cpu")
    short, whole = (run(tokens_at(given, ALL, slice(n)) | {"state": pool}, "cpu")[1][0] for n in (2, 9))
    assert_close(state, torch.stack([whole, whole, pool[2], short]))


@each_mixer
def test_each_draft_of_a_tree_follows_its_own_path(mixer):
    given, pool, slots = call_of(mixer, 6), pool_of(6), [3, 0, 5, 1, 2, 4]
    drafts = {"draft_slots": ints([slots]), "parents": ints([[99, 0, 0, 2, 1, 4]]), "accepted": ints([2])}
    out, state = run(given | drafts | {"state": pool}, "cpu")
    for path in ([0], [0, 1], [0, 2], [0, 2, 3], [0, 1, 4], [0, 1, 4, 5]):
        alone, last = run(tokens_at(given, ALL, path) | {"state": pool[:1]}, "cpu")
        assert_close((out[0, path[-1]], state[slots[path[-1]]]), (alone[0, -1], last[0]))


@each_mixer
def test_replay_keeps_only_the_accepted_tokens(mixer):
    given, state = call_of(mixer, 20), pool_of(1)
    replay, kept, accepted, writes = Replay.of(state, capacity=7), [], 0, []
    for step, count in enumerate([2, 1, 4, 3, 1]):
        tokens, before = list(range(4 * step, 4 * step + 4)), state.clone()
        out = mix(tokens_at(given, ALL, tokens), state=state, replay=replay, accepted=ints([accepted]))
        assert_close(out, mix(tokens_at(given, ALL, kept + tokens), state=pool_of(1))[:, -4:])
        kept, accepted = kept + tokens[:count], count
        writes.append(not torch.equal(state, before))
    assert writes == [False, False, False, True, False]
    replay.settle(state, ints([accepted]))
    assert_close(state, run(tokens_at(given, ALL, kept) | {"state": pool_of(1)}, "cpu")[1])
    assert not replay.counts.any()


@each_mixer
def test_cpu_tensors_run_the_reference(mixer):
    given = replace(MixerCase(mixer, **SMALL), states="none", lengths=(5, 2), packed=True).arguments()
    out = mix(given, linear)
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    assert torch.equal(out, mix(given, reference.linear))


@each_mixer
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=["no requests", "no tokens"])
def test_an_empty_call_changes_nothing(mixer, shape):
    given, state = tokens_at(call_of(mixer, 3, 3), slice(shape[0]), slice(shape[1])), pool_of(shape[0])
    assert mix(given, state=state).shape == (*shape, 4, 16)
    assert torch.equal(state, pool_of(shape[0]))
