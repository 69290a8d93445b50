"""The harness of gen-kernels verify, with stand-ins for the processes that run kernels."""

import gc
import json
import sys

import psutil
import pytest
from tests.support.generator_helpers import gen_kernels, write_library
from tests.support.paths import SUPPORT

STAND_IN = SUPPORT / "stand_in_worker.py"


@pytest.fixture
def verify(tmp_path, monkeypatch):
    """Takes kernel names, which are for SM90 unless they end in @SM."""

    def run(kernels, *options, card=90):
        entries = [{"name": n, "sm": int(n.partition("@")[2] or 90), "gated": False} for n in kernels.split()]
        write_library(tmp_path, sms=sorted({entry["sm"] for entry in entries}), kernels=entries)
        command = [sys.executable, "-S", str(STAND_IN), str(card), str(tmp_path)]
        monkeypatch.setattr("attngen_generator.deploy.verify.worker_command", lambda _: command)
        return gen_kernels("verify", "--out", tmp_path, *options)

    yield run
    assert not [path for path in tmp_path.glob("*.pid") if psutil.pid_exists(int(path.stem))]


def statuses(result):
    return {kernel["name"]: kernel["status"] for kernel in json.loads(result.stdout)["kernels"]}


def test_good_kernels_pass_in_one_process(verify, tmp_path):
    result = verify("a b c", "-j", 1)
    *lines, summary = result.stdout.splitlines()
    assert result.exit_code == 0
    assert [line.split()[:2] for line in lines] == [["passed", name] for name in "abc"]
    assert summary.startswith("Verified on Stand-in (SM90)") and summary.endswith(": 3 passed.")
    assert len(list(tmp_path.glob("*.pid"))) == 1


@pytest.mark.parametrize("jobs", [1, 3])
def test_no_fault_stops_the_others_or_is_blamed_on_them(verify, jobs):
    result = verify("a hangs b crashes c wrong d poisons e", "--json", "--timeout", 2, "-j", jobs)
    faults = {"hangs": "hung", "crashes": "crashed", "wrong": "failed", "poisons": "failed"}
    assert statuses(result) == dict.fromkeys("abcde", "passed") | faults
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["counts"]["failed"]) == (1, False, 2)
    _, hung, _, crashed, _, wrong, *_ = (kernel["detail"] for kernel in report["kernels"])
    assert "2 seconds" in hung and "last words" in crashed and "3 of 8 wrong" in wrong


@pytest.mark.parametrize("name", ["hangs", "crashes", "wrong"])
def test_each_kind_of_fault_alone_fails_the_run(verify, name):
    result = verify(name, "--timeout", 1)
    assert result.exit_code == 1 and "NOT verified" in result.stdout


def test_kernels_run_at_once(verify):
    assert verify("meets1 meets2 meets3", "-j", 3, "--timeout", 20).exit_code == 0


def test_a_card_that_admits_one_process_is_enough(verify, tmp_path):
    (tmp_path / "exclusive").touch()
    assert set(statuses(verify("a b c d", "--json", "-j", 3)).values()) == {"passed"}


def test_kernels_that_a_lost_card_leaves_unchecked_fail(verify):
    result = verify("a loses_the_card b", "--json", "-j", 1)
    assert statuses(result) == {"a": "passed", "loses_the_card": "crashed", "b": "crashed"}


def test_a_worker_that_cannot_start_is_quoted(verify, tmp_path):
    (tmp_path / "card_is_gone").touch()
    result = verify("a b")
    assert result.exit_code == 1 and "could not start" in result.stderr and "no device" in result.stderr


@pytest.mark.parametrize(("card", "run"), [(80, "a@80"), (89, "b@86"), (103, "c@100")])
def test_only_the_kernels_that_the_card_gets_are_run(verify, card, run):
    result = verify("a@80 b@86 c@100", "--json", card=card)
    assert result.exit_code == 0
    assert statuses(result) == dict.fromkeys(["a@80", "b@86", "c@100"], "not run") | {run: "passed"}


def test_checking_nothing_is_never_success(verify):
    for result, message in [
        (verify("a@86 b@100", card=80), "is for SM 86,100, and this card is SM80. Use one built with"),
        (verify("a b", "-k", "a", "-k", "typo*"), "'typo*' matches no kernel"),
        (verify("a b@100", "-k", "b*"), "none of this card's kernels"),
    ]:
        assert result.exit_code == 1 and message in result.stderr


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_library_for_another_card_gets_its_error_and_nothing_else(verify):
    for _ in range(10):  # the workers race each other
        result = verify("a@86 b@86 c@86 d@86", card=80)
        assert result.stdout == "" and "this card is SM80" in result.stderr
    del result
    gc.collect()  # a process that was not waited for prints a traceback here


def test_patterns_choose_kernels(verify):
    assert list(statuses(verify("ab hangs ac", "--json", "-k", "a*"))) == ["ab", "ac"]
