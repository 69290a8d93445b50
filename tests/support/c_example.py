"""Builds examples/c as a user would."""

import os
import shutil
import subprocess

import pytest
from tests.support.paths import ROOT

SOURCE = ROOT / "examples/c"


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def build(library, folder):
    if not (shutil.which("nvcc") or os.environ.get("CUDAToolkit_ROOT")):  # noqa: SIM112 - CMake's spelling
        pytest.skip("needs a CUDA toolkit: nvcc on the PATH, or CUDAToolkit_ROOT")
    options = f"-DCMAKE_PREFIX_PATH={library.absolute()}", "-DCMAKE_C_FLAGS=-O2 -Wall -Wextra -Werror"
    for arguments in (["-S", SOURCE, "-B", folder, *options], ["--build", folder]):
        result = run("cmake", *arguments)
        assert result.returncode == 0, result.stdout
    return folder / "attend"
