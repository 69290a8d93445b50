"""Runs emulator_cases.py in a process of its own, since the emulated driver cannot be unloaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_the_emulator_runs_a_kernel_and_finds_faults(manifest):
    if torch.version.cuda is not None:
        pytest.skip("a CUDA build of torch may load the real driver")
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("the emulator needs x86-64 with AVX2")
    if 90 not in manifest["sms"]:
        pytest.skip("the emulated card is an H100")
    cases = Path(__file__).with_name("emulator_cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    result = subprocess.run(
        command, env=os.environ | {"ATTNGEN_EMULATOR": ""}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
