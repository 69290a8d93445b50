"""Runs tests on another library than the default spec's, in a process of their own."""

import os
import subprocess
import sys

from tests.support.paths import ROOT


def build(spec, sm, name, *options):
    """With each back end of the SM."""
    out = ROOT / "build/out" / name
    backends = ["--backend", "hopper", "--backend", "portable"] if sm == 90 else []
    command = [sys.executable, "-m", "attngen_generator", "--spec", spec, "--sm", str(sm), *backends]
    subprocess.run([*command, "--out", out, *options], check=True)
    return out


def run_tests(library, *arguments, **variables):
    environment = os.environ | {"ATTNGEN_LIBRARY": str(library)} | variables
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
