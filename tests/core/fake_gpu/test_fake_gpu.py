"""Runs *_cases.py in a process of its own, since a fake driver cannot be unloaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import tvm_ffi.libinfo
from tests.support.paths import SUPPORT

HERE = Path(__file__).parent


@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of torch may load the real driver")
def test_the_eager_path_on_a_fake_gpu(manifest, tmp_path):
    if 90 not in manifest["sms"]:
        pytest.skip("the fake GPUs are H100s")
    from attngen_generator.build.tools import find_nvcc

    driver = tmp_path / "libcuda.so.1"
    compiler = [find_nvcc(None, [90]).path, "-std=c++17", f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]
    subprocess.run(
        [*compiler, "-c", "-Xcompiler=-fPIC", SUPPORT / "fake_driver.cpp"], cwd=tmp_path, check=True
    )
    linker = ["c++", "-shared", f"-Wl,-soname,{driver.name}"]
    subprocess.run([*linker, tmp_path / "fake_driver.o", "-o", driver], check=True)
    cases = sorted(HERE.glob("*_cases.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *cases]
    result = subprocess.run(
        command, env=os.environ | {"FAKE_DRIVER": str(driver)}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
