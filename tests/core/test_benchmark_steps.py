"""The engine's steps of the benchmarks, as far as they need no GPU."""

import argparse
import json
import sys
from collections import Counter

import pytest
import torch
from benchmarks import inputs, steps
from benchmarks.steps import SHAPES, Outcome, Step, parse_shape, summary
from benchmarks.workloads import engine

DEFAULT_SHAPES = [parse_shape(text) for text in SHAPES.split()]


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(inputs, "DEVICE", "cpu")


def result(**times):
    return {"us": times, "difference": {}, "errors": {}}


def test_steps_follow_the_manual_s_distribution():
    drawn = [Step.draw(seed, DEFAULT_SHAPES) for seed in range(1000)]
    assert drawn[7] == Step.draw(7, DEFAULT_SHAPES)
    assert all(step.decodes or step.prompts for step in drawn)
    assert {len(step.decodes) for step in drawn} == {0, 3, 24, 90, 300}
    assert {step.shape for step in drawn} == set(DEFAULT_SHAPES)
    assert all(380 <= keys - new <= 20_000 for step in drawn for _, new, keys in step.decodes)
    assert all(121 <= new <= 3000 and 0 <= keys - new <= 40_000 for s in drawn for _, new, keys in s.prompts)
    counts = Counter(value for step in drawn for value in (step.dtype, step.window_left, step.page_size))
    assert [counts[value] for value in ("fp8", 1023, 1, 16)] == pytest.approx([250, 250, 250, 500], abs=50)


def test_shapes_are_read_or_refused():
    assert [parse_shape(text) for text in ("28/4", "14/2/64")] == [(28, 4, 128), (14, 2, 64)]
    for text in ("28", "28/5", "28/0", "28/4/"):
        with pytest.raises(argparse.ArgumentTypeError, match="is not Q/KV"):
            parse_shape(text)


def test_the_summary_takes_the_faster_peer_and_names_what_it_leaves_out():
    results = (
        result(attngen=10, fa3=90, vllm_fa3=80),
        result(attngen=10, fa3=5),
        result(attngen=1),
        result(fa3=1),
    )
    outcomes = [Outcome(Step.draw(seed, DEFAULT_SHAPES), each) for seed, each in enumerate(results)]
    assert summary(outcomes).splitlines() == [
        "Geometric mean of 2 steps: 2.000. Behind on 1.",
        f"Worst: 0.500, seed 1: {outcomes[1].step.about}.",
        "Against: FlashAttention-3 on 2, vLLM's FlashAttention-3 on 1.",
        "Left out, as attngen or every peer did not run: seeds 2, 3.",
    ]


@pytest.mark.parametrize(("times", "status"), [({"attngen": 2, "fa3": 3}, 0), ({"fa3": 3}, 1)])
def test_the_command_prints_its_seed_and_fails_with_a_step(monkeypatch, capsys, tmp_path, times, status):
    monkeypatch.setattr(steps, "require_gpu", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(
        steps, "measure", lambda *_, **__: result(**times) | {"errors": {"vllm_fa3": "absent"}}
    )
    monkeypatch.setattr(sys, "argv", ["", "--count", "2", "--heads", "28/4", "--json", str(tmp_path / "run")])
    with pytest.raises(SystemExit) as ending:
        steps.main()
    first, second = (json.loads(line)["step"] for line in (tmp_path / "run").read_text().splitlines())
    printed = capsys.readouterr()
    assert (ending.value.code, second["seed"], second["shape"]) == (status, first["seed"] + 1, [28, 4, 128])
    assert printed.out.startswith(f"a card, --seed {first['seed']}\n")
    assert printed.err == f"{first['seed']}, vllm_fa3: absent\n"


@pytest.mark.parametrize(("dtype", "peers"), [("bf16", ["fa3", "vllm_fa3"]), ("fp8", ["vllm_fa3"])])
def test_a_step_runs_and_has_only_accurate_peers(on_cpu, dtype, peers):
    step = Step(0, [(2, 3, 40)], [(1, 20, 25)], (4, 2, 64), dtype, window_left=9, page_size=16)
    workload = step.row().build()
    out = workload.ours["attngen"]()
    assert out.shape == (26, 4, 64) and out.float().isfinite().all()
    assert list(workload.peers) == peers
    assert workload.flops == 4 * 4 * 64 * (6 * 10 + sum(min(key + 1, 10) for key in range(5, 25)))


def test_steps_share_a_reservoir_s_memory(on_cpu):
    reservoir = inputs.Reservoir()
    calls = [engine.step([(2, 1, keys)], reservoir=reservoir).ours["attngen"] for keys in (20, 70, 40)]
    small, large, later = (call.args[1].data_ptr() for call in calls)
    assert small != large == later
