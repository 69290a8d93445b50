"""Specs and libraries of earlier releases, which are taken from git history, still open and work."""

import os
import subprocess
import sys

import pytest
from generator_helpers import ROOT, gen_kernels

RELEASES = ["1ac66e44cf7a7cdcf7505e02cb853df8db2775a0"]
SPEC = """
version: 1
prefill: {matrix: {dtype: bf16, head_dim: 64, layout: paged}, specialize: [{alibi: false}]}
decode: {matrix: {dtype: bf16, head_dim: 64, rows: 16}}
"""
CALLS = """
import json, attngen._library
from attngen._verification import calls_for
for kernel in json.loads((attngen._library.folder() / "manifest.json").read_text())["kernels"]:
    print(all(kernel["name"] in call.explain(sm=90) for call in calls_for(kernel, "cpu")))
"""


@pytest.fixture(scope="module", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, tmp_path_factory):
    """Its files, and a library that it has built in `library`."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", request.param], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    (folder / "spec.yaml").write_text(SPEC)
    build = [
        sys.executable,
        "-m",
        "attngen_generator",
        "--spec",
        "spec.yaml",
        "--sm",
        "90",
        "--out",
        "library",
    ]
    subprocess.run(build, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder / "generator")}, check=True)
    return folder


def test_its_default_spec_can_be_planned(release):
    result = gen_kernels("plan", "--spec", release / "specs/default.yaml", "--sm", "90")
    assert result.exit_code == 0 and result.stdout.startswith("197,124 variants"), result.output


def test_its_library_is_explained_and_says_what_it_predates(release):
    call = ("explain", "--out", release / "library", "dtype=bf16", "head_dim=64", "layout=paged")
    assert "Kernel: prefill_sm90_hopper_gather_d64_bf16_kv_same_no_alibi_lean" in gen_kernels(*call).stdout
    assert "built before prefill had skip_softmax" in gen_kernels(*call, "skip_softmax=true").stderr


def test_its_library_goes_into_a_wheel(release):
    assert gen_kernels("wheel", "--out", release / "library", "-w", release / "wheels").exit_code == 0


def test_its_library_takes_the_calls_that_verify_makes(release):
    environment = os.environ | {"ATTNGEN_LIBRARY": str(release / "library")}
    result = subprocess.run([sys.executable, "-c", CALLS], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["True"] * 2, result.stderr
