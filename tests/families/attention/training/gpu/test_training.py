"""Runs training_cases.py on a library of the spec `training`."""

from pathlib import Path

import pytest
from tests.families.attention.own_library import run_tests
from tests.families.attention.training import training_library
from tests.support.gpu import device_sm

CASES = Path(__file__).with_name("training_cases.py")

pytestmark = pytest.mark.timeout(1800)  # they may have to build


@pytest.mark.parametrize("part", ["every_kernel", "not every_kernel"])
def test_training(cuda, part):
    run_tests(training_library.whole(device_sm()), CASES, "-k", part)


def test_a_sample_under_compute_sanitizer(memcheck, monkeypatch):
    monkeypatch.setenv("ATTNGEN_LIBRARY", str(training_library.whole(device_sm())))
    memcheck("-m", "pytest", "-q", "-p", "no:cacheprovider", CASES, "-k", "awkward or whatever")
