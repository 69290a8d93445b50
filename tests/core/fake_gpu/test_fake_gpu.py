"""Runs *_cases.py in a process of its own, since a fake driver cannot be unloaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tvm_ffi.libinfo
from tests.core.oldest_ffi import with_oldest_ffi
from tests.support.paths import SUPPORT

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def driver(manifest, tmp_path_factory):
    if torch.version.cuda is not None:
        pytest.skip("a CUDA build of torch may load the real driver")
    if 90 not in manifest["sms"]:
        pytest.skip("the fake GPUs are H100s")
    from attngen_generator.build.tools import find_nvcc

    tmp_path = tmp_path_factory.mktemp("driver")
    driver = tmp_path / "libcuda.so.1"
    compiler = [find_nvcc(None, [90]).path, "-std=c++17", f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]
    subprocess.run(
        [*compiler, "-c", "-Xcompiler=-fPIC", SUPPORT / "fake_driver.cpp"], cwd=tmp_path, check=True
    )
    linker = ["c++", "-shared", f"-Wl,-soname,{driver.name}"]
    subprocess.run([*linker, tmp_path / "fake_driver.o", "-o", driver], check=True)
    return driver


def run(cases, driver, environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *cases]
    result = subprocess.run(
        command, env=environment | {"FAKE_DRIVER": str(driver)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_eager_path_on_a_fake_gpu(driver):
    run(sorted(HERE.glob("*_cases.py")), driver, dict(os.environ))


def test_the_library_runs_under_the_oldest_ffi(driver):
    """Planning is left out for its time. The other cases use all that the binding asks of tvm-ffi."""
    cases = [path for path in sorted(HERE.glob("*_cases.py")) if path.name != "planning_cases.py"]
    run(cases, driver, with_oldest_ffi(os.environ))
