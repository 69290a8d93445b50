"""A build's last step, with stand-ins for the compiler and the card. What befalls a kernel is in its name."""

import re
import shlex
import sys

import pytest
from tests.support.generator_helpers import gen_kernels, write_library
from tests.support.paths import SUPPORT

from attngen_generator.build import builder, tools
from attngen_generator.deploy import admission, verify
from attngen_generator.machine import Card

STAND_IN = SUPPORT / "stand_in_worker.py"
B200 = Card(0, "Stand-in", 100)


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.out, self.cards, self.devices = folder, folder / "my library", [B200], []
        monkeypatch.setattr(tools, "find", lambda *_: None)
        monkeypatch.setattr(builder, "build", lambda *_: None)
        monkeypatch.setattr("attngen_generator.machine.visible_cards", lambda: self.cards)
        monkeypatch.setattr(verify, "worker_command", self._worker_command)

    def _worker_command(self, device):
        self.devices.append(device)
        (self.folder / device).mkdir(exist_ok=True)
        return [sys.executable, "-S", str(STAND_IN), "100", str(self.folder / device)]

    def mark(self, ordinal, state):
        (self.folder / f"cuda:{ordinal}").mkdir(exist_ok=True)
        (self.folder / f"cuda:{ordinal}" / state).touch()

    def build(self, *gated):
        """Returns what the last step said. A portable kernel would fail, were it run."""
        kernels = [{"name": f"a_blackwell_{name}", "backend": "blackwell", "gated": True} for name in gated]
        kernels += [{"name": "a_portable_wrong", "backend": "portable", "gated": False}]
        write_library(self.out, sms=[100], kernels=[kernel | {"sm": 100} for kernel in kernels])
        result = gen_kernels("--sm", 100, "--only", "family=merge", "--out", self.out)
        assert result.exit_code == 0, result.stderr
        return result.stderr.partition("\n")[2]

    def admitted(self):
        text = "".join(path.read_text() for path in self.out.glob("lib/*.verified"))
        return re.findall(r"^a_blackwell_(\w+)\tStand-in\t", text, re.MULTILINE)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


def test_kernels_that_are_right_and_faster_are_admitted(machine):
    said = machine.build("fast", "slow", "wrong", "crashes")
    assert machine.admitted() == ["fast"]
    assert "slower   a_blackwell_slow (blackwell 300 µs, portable 250 µs)" in said
    assert "Warning: some gated kernels failed" in said and "Admitted 1 of 4." in said


def test_a_rebuild_checks_only_what_has_no_timing_on_this_type_of_card(machine):
    machine.build("fast", "slow")
    assert machine.build("fast", "slow") == ""
    assert "Verifying 1 gated kernel on" in machine.build("fast", "slow", "new")
    assert machine.admitted() == ["fast", "new"]
    machine.cards = [B200._replace(name="Another")]
    assert "Verifying 2 gated kernels on Another" in machine.build("fast", "slow")


def test_of_several_cards_one_with_room_is_enough(machine):
    machine.cards = [Card(0, "H100", 90), *(B200._replace(ordinal=ordinal) for ordinal in (1, 2, 3))]
    machine.mark(1, "nearly_full")
    machine.build("fast")
    assert (machine.devices, machine.admitted()) == (["cuda:1", "cuda:2"], ["fast"])


@pytest.mark.parametrize("obstacle", ["No SM100 card", "torch is not", "1.0 GiB free", "no device"])
def test_otherwise_it_prints_the_command_that_does(machine, monkeypatch, obstacle):
    if "SM100" in obstacle:
        machine.cards = [Card(0, "H100", 90)]
    elif "torch" in obstacle:
        monkeypatch.setattr(admission, "find_spec", lambda _: None)
    else:
        machine.mark(0, "nearly_full" if "free" in obstacle else "card_is_gone")
    said = machine.build("fast", "slow")
    assert obstacle in said and machine.admitted() == []

    (machine.folder / "cuda:0/card_is_gone").unlink(missing_ok=True)
    assert gen_kernels(*shlex.split(said.rpartition(": gen-kernels ")[2])).exit_code == 0
    assert machine.admitted() == ["fast"]


def test_a_library_without_gated_kernels_starts_no_worker(machine):
    assert (machine.build(), machine.devices) == ("", [])
