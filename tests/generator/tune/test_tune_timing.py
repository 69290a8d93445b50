"""The timing step of gen-kernels tune, with stand-ins for the processes that run kernels."""

import re
import sys

import psutil
import pytest
from tests.support.generator_helpers import gen_kernels, write_library
from tests.support.paths import SUPPORT

from attngen_generator.spec import tuning_table
from attngen_generator.tune import study
from attngen_generator.tune.study import Candidate, Study, Subject

STAND_IN = SUPPORT / "stand_in_tuner.py"
SHIPPED = {"keys": 100}


def subject(*libraries, name="a", incumbent="incumbent", own=SHIPPED):
    """Candidate n has n keys."""
    candidates = [Candidate({"keys": keys}, library) for keys, library in enumerate(libraries, 1)]
    return Subject(name, [], SHIPPED, Candidate(own, incumbent), candidates)


class Bench:
    def __init__(self, folder, monkeypatch):
        self.folder, self.table, self._monkeypatch = folder, folder / "tuning.yaml", monkeypatch

    def build(self, *subjects):
        built = Study(90, list(subjects))
        for name in built.libraries:
            write_library(self.folder / study.LIBRARIES / name)
        study.write(built, self.folder)
        return self

    def time(self, *options, card=90):
        command = [sys.executable, "-S", str(STAND_IN), str(card), str(self.folder)]
        self._monkeypatch.setattr("attngen_generator.cli.tune.worker_command", lambda _: command)
        return gen_kernels("tune", "--time-only", "--out", self.folder, "--table", self.table, *options)

    def keys(self):
        return {name: row.fields["keys"] for name, row in tuning_table.read(self.table).items()}

    def requests(self):
        return (self.folder / "requests").read_text().splitlines()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    yield Bench(tmp_path, monkeypatch)
    assert not [path for path in tmp_path.glob("*.pid") if psutil.pid_exists(int(path.stem))]


def test_each_kernel_gets_its_own_fastest_candidate(bench):
    result = bench.build(
        subject("1.1", "1.3", "0.8"), subject("1.2", name="b"), subject("0.9", name="c")
    ).time()
    assert result.exit_code == 0 and "2 of 3 kernels" in result.stderr
    assert bench.keys() == {"a": 2, "b": 1}
    assert tuning_table.read(bench.table)["a"].note == "1.30x {keys: 100} on Stand-in"


@pytest.mark.parametrize(
    "library",
    ["1.01", "1.1 noisy", "1.5,0.9", "1.2;1.0"],
    ids=["too little", "within noise", "a workload suffers", "lucky once"],
)
def test_a_doubtful_gain_is_no_win(bench, library):
    assert bench.build(subject(library)).time().exit_code == 0
    assert bench.keys() == {}


def test_the_runner_up_wins_if_the_best_was_lucky(bench):
    bench.build(subject("1.1", "1.5;1.0")).time()
    assert bench.keys() == {"a": 1}


@pytest.mark.parametrize("job", ["check", "time"])
def test_no_fault_stops_the_others_or_is_blamed_on_them(bench, job):
    faulty = [f"1.5: {job} {fault}" for fault in ("hangs", "crashes", "fails", "poisons")]
    result = bench.build(subject(*faulty, "1.2")).time("--timeout", 1)
    assert result.exit_code == 0 and bench.keys() == {"a": 5}
    dropped = [line for line in result.stdout.splitlines() if "dropped" in line]
    reasons = ["hangs: No answer", "crashes: The process ended", "3 of 8 wrong", "illegal access"]
    assert all(reason in line for reason, line in zip(reasons, dropped, strict=True))


def test_a_winner_is_checked_before_the_next_kernel_starts_and_a_loser_never(bench):
    bench.build(subject("1.0", "1.2"), subject("0.9", name="b"), subject(name="c")).time()
    first = ["prepare a incumbent", "time a 1.0", "time a 1.2", "time a 1.2", "check a 1.2"]
    assert bench.requests() == [*first, "prepare b incumbent", "time b 0.9"]


@pytest.mark.parametrize(
    ("incumbent", "candidate"),
    [("prepare crashes", "1.2"), ("check fails", "1.2: check fails"), ("check fails", "time fails")],
)
def test_a_wrong_incumbent_fails_the_run_and_spares_the_others(bench, incumbent, candidate):
    result = bench.build(subject(candidate, incumbent=incumbent), subject("1.2", name="b")).time()
    assert result.exit_code == 1 and "NOT TUNED" in result.stdout
    assert bench.keys() == {"b": 1}


def test_a_table_keeps_what_this_run_does_not_overturn(bench):
    tuned = {"keys": 7}
    tuning_table.write(
        {name: tuning_table.Row(tuned, 'a "note"') for name in ("other", "held", "beaten", "undone")},
        bench.table,
    )
    undone = Subject("undone", [], SHIPPED, Candidate(tuned, "incumbent"), [Candidate(SHIPPED, "1.2")])
    held, beaten, new = (
        subject(x, name=name, own=tuned) for name, x in [("held", "1"), ("beaten", "2"), ("new", "1")]
    )
    bench.build(held, beaten, new, undone).time()
    assert bench.keys() == {"other": 7, "held": 7, "beaten": 1, "new": 7}
    assert tuning_table.read(bench.table)["held"].note == 'a "note"'


def test_another_file_is_never_overwritten(bench):
    bench.table.write_text("version: 1\nextend: default\n")
    result = bench.build(subject("1.2")).time()
    assert result.exit_code == 1 and "no tuning table" in result.stderr
    assert "extend" in bench.table.read_text()


def test_a_table_that_someone_wrote_is_replaced_only_once_it_says_so(bench):
    bench.table.write_text(mine := "version: 1  # mine\nkernels: {kernel: b, tiles: {keys: 7}}\n")
    result = bench.build(subject("1.2")).time()
    assert result.exit_code == 1 and tuning_table.HEADER in result.stderr and bench.table.read_text() == mine
    bench.table.write_text(f"{tuning_table.HEADER}\n{mine}")
    assert bench.time().exit_code == 0 and bench.keys() == {"a": 1, "b": 7}


def test_a_link_to_a_table_stays_a_link(bench):
    tuning_table.write({}, bench.folder / "linked.yaml")
    bench.table.symlink_to("linked.yaml")
    bench.build(subject("1.2")).time()
    assert bench.table.is_symlink() and bench.keys() == {"a": 1}


def test_what_prevents_timing_is_said(bench):
    def refusal(*options, **card):
        result = bench.time(*options, **card)
        assert result.exit_code == 1 and not bench.table.exists()
        return result.stderr

    assert "no candidates in" in refusal()
    bench.build(subject("1.2"))
    assert "this card is SM100" in refusal(card=100)
    assert "Choose kernels when building" in refusal("--only", "dtype=bf16")
    assert "Choose kernels when building" in refusal("-k", "a")
    assert "--build-only or --time-only" in refusal("--build-only")
    assert "no folder" in refusal("--table", bench.folder / "absent/t.yaml")
    (bench.folder / "no_card").touch()
    assert "sees no GPU" in refusal()
    (bench.folder / "libraries/1.2/lib/empty.so").write_text("cut short")
    assert "is damaged" in refusal()
    write_library(bench.folder / "libraries/1.2", interface="2.0")
    assert re.search("another interface .* `gen-kernels tune --build-only --sm 90 --out ", refusal())
    (bench.folder / "study.json").write_text('{"version": 2}')
    assert "another release" in refusal()
    (bench.folder / "study.json").write_text('{"version": 1, "sm": 90, "subjects": [{}]}')
    assert "study.json is damaged" in refusal()
