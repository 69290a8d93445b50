"""A kernel of every family and back end, and the host code, compile with the oldest CUDA that is allowed.

ATTNGEN_OLDEST_CUDA may name that toolkit's folder, if it is not where .ci/run installs it.
"""

import os
from pathlib import Path

import pytest
from tests.support.generator_helpers import gen_kernels, manifest_of
from tests.support.paths import ROOT

from attngen_families.cards import CARDS
from attngen_families.registry import families
from attngen_generator.plan import selection

OLDEST = "{}.{}".format(*min(card.first_cuda for card in CARDS.values()))
TOOLKIT = Path(os.environ.get("ATTNGEN_OLDEST_CUDA") or ROOT / f"build/out/cuda-{OLDEST}")
SAMPLE = Path(__file__).with_name("oldest_cuda.yaml")


def test_the_sample_has_every_back_end_that_this_release_can_build():
    sms = {sm for sm, card in CARDS.items() if "{}.{}".format(*card.first_cuda) == OLDEST}
    kernels = selection.plan_for(str(SAMPLE), [], [], []).kernels
    assert {kernel.backend for kernel in kernels} == {
        backend for family in families().values() for backend in family.backends if sms & set(backend.sms)
    }


@pytest.mark.skipif(not TOOLKIT.exists(), reason=f"needs CUDA {OLDEST} in {TOOLKIT}, as .ci/run installs it")
def test_the_sample_builds():
    out = ROOT / "build/out/sample-oldest-cuda"
    result = gen_kernels("--spec", SAMPLE, "--nvcc", TOOLKIT, "--out", out)
    assert result.exit_code == 0, result.stderr
    assert manifest_of(out)["nvcc"] == OLDEST
