"""The benchmarks' rows, verdicts and command, as far as they need no GPU."""

import importlib
import inspect
import json
import re
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from benchmarks import manual
from benchmarks.measure import profile
from benchmarks.report import FORMAT_VERSION, Score
from benchmarks.rows import RECORDED_ON, ROWS
from benchmarks.workloads import Workload
from tests.support.paths import ROOT


def result(row="P1", **times):
    return {"row": row, "us": times, "difference": {}, "errors": {}, "flops": 10**9, "bytes": None}


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_row_gives_its_workload_arguments_that_it_takes():
    for row in ROWS.values():
        workload = getattr(importlib.import_module(f"benchmarks.workloads.{row.module}"), row.workload)
        inspect.signature(workload).bind(**row.arguments)


def test_the_manual_has_one_table_for_every_row():
    tables = re.findall(r"manual:table (\S+)", (ROOT / "docs/performance.md").read_text())
    assert sorted(name for only in tables for name in ROWS if re.match(only, name)) == sorted(ROWS)


def test_the_readme_s_figures_are_those_of_the_stored_run():
    readme = (ROOT / "README.md").read_text()
    assert manual.headlines() in readme, f"the README must have:\n{manual.headlines()}"
    assert max(score.ours for score in manual.scores("H")) < int(re.search(r"under (\d+) µs", readme)[1])


def test_rows_are_named_in_words():
    assert [row.about for row in ROWS.values() if ROWS.keys() & set(re.findall(r"[\w-]+", row.about))] == []


def test_the_manual_shows_only_what_ran(monkeypatch, tmp_path):
    results = [result(attngen=100, fa3=110), result("P2", attngen=50), result("P3", fa3=5)]
    monkeypatch.setattr(manual, "MEASUREMENTS", tmp_path / "run.json")
    manual.MEASUREMENTS.write_text(json.dumps({"card": RECORDED_ON, "results": results}))
    assert manual.table("P").splitlines()[2:5] == [
        "| 4 prompts of 4K | 100.0 | 10&nbsp;TFLOP/s | FlashAttention-3: 110.0 | 1.10 |",
        "| 1 prompt of 16K | 50.0 | 20&nbsp;TFLOP/s |  |  |",
        "",
    ]
    assert manual.table("D").startswith("The stored run does not have these workloads")


def test_the_ratio_is_to_the_fastest_other_candidate():
    score = Score(result(attngen=100, fa3=104, cudnn=150), "another card")
    assert (score.ratio, score.verdict, score.progress) == (1.04, "0.95 ok", "1.05 short")
    assert Score(result(attngen=100, fa3=94), "another card").verdict == "0.95 MISSED"


def test_a_recorded_time_stands_in_only_on_its_card_and_for_an_absent_peer():
    assert Score(result(attngen=100), RECORDED_ON).ratio == ROWS["P1"].recorded["fa3"] / 100
    assert Score(result(attngen=100), "another card").ratio is None
    assert Score(result(attngen=100, fa3=900), RECORDED_ON).ratio == 9


def test_stored_measurements_are_reported_and_drawn(tmp_path):
    results = [result(attngen=100, fa3=110), result("P2", fa3=5), result("D1", attngen=1)]
    stored, chart = tmp_path / "run.json", tmp_path / "run.svg"
    stored.write_text(json.dumps({"version": FORMAT_VERSION, "card": "another card", "results": results}))
    lines = benchmarks("--load", stored, "--only", "P", "--plot", chart).stdout.splitlines()
    assert [line.split(" | ")[2:7] for line in lines[4:]] == [
        ["100.0", "10 TFLOP/s", "1.100", "0.95 ok", "1.05 reached"],
        ["failed", "", "", "", ""],
    ]
    assert "1.10 of FlashAttention-3" in chart.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--only", "("], "is not a regular expression"),
        (["--only", "nothing"], "matches none of P1"),
        (["--load", "README.md"], "Cannot read README.md"),
        (["--profile", "--json", "run.json"], "--profile takes no measurements"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    finished = benchmarks(*arguments)
    assert finished.returncode and message in finished.stderr


def test_only_the_second_call_of_each_wanted_candidate_is_profiled(monkeypatch, capsys):
    log = []

    @contextmanager
    def logged(name="profiler"):
        log.append(name)
        yield
        log.append("end")

    monkeypatch.setattr(torch.cuda.profiler, "profile", logged)
    monkeypatch.setattr(torch.cuda.nvtx, "range", logged)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    peers = {
        "absent": lambda: importlib.import_module("no_such_peer"),
        "unwanted": lambda: log.append("made"),
    }
    workload = Workload({"attngen": lambda: log.append("call")}, peers)
    profile(SimpleNamespace(name="P1", build=lambda: workload), "absent")
    assert log == ["call", "profiler", "P1 attngen", "call", "end", "end"]
    assert "P1, absent: ModuleNotFoundError" in capsys.readouterr().err
