"""The library of variants.yaml. A process holds one library, so its tests run in one of their own."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT

SPEC = Path(__file__).with_name("variants.yaml")


def library(sm):
    """ATTNGEN_VARIANTS_LIBRARY if it is set, and else a build."""
    if named := os.environ.get("ATTNGEN_VARIANTS_LIBRARY"):
        return Path(named)
    out = ROOT / "build/out/variants"
    backends = ["--backend", "hopper", "--backend", "portable"] if sm == 90 else []
    command = [sys.executable, "-m", "attngen_generator", "--spec", SPEC, "--sm", str(sm), *backends]
    subprocess.run([*command, "--out", out], check=True)
    return out


def run_tests(path, sm):
    environment = os.environ | {"ATTNGEN_LIBRARY": str(library(sm))}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
