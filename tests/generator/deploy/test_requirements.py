"""pip can put attngen into the environment of a serving engine."""

import re

import pytest
from packaging.requirements import Requirement
from tests.core import oldest_ffi
from tests.support.paths import ROOT

# What the engines pin among the packages that attngen uses.
PINS = {
    "vllm 0.36.0": {"apache-tvm-ffi": "0.1.11", "torch": "2.14.0"},
    "sglang 1.0.1": {"apache-tvm-ffi": "0.1.11", "torch": "2.15.0"},
}


def requirements():
    """Those of `attngen[torch]`. Python 3.10 has no reader for TOML."""
    lists = re.findall(
        r"^(?:dependencies|torch) = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S
    )
    return {found.name: found.specifier for found in map(Requirement, re.findall(r'"(.*?)"', "".join(lists)))}


@pytest.mark.parametrize("engine", PINS)
def test_an_engine_s_pins_are_accepted(engine):
    wanted = requirements()
    assert {name: version for name, version in PINS[engine].items() if version not in wanted[name]} == {}


def test_nothing_else_has_an_upper_bound_that_an_engine_could_pass():
    bounded = {name for name, clauses in requirements().items() if any(c.operator != ">=" for c in clauses)}
    assert bounded == {"apache-tvm-ffi"}


def test_the_oldest_ffi_that_is_tested_is_the_oldest_that_is_accepted():
    assert f">={oldest_ffi.VERSION}" in map(str, requirements()["apache-tvm-ffi"])
