"""What can be checked of the blackwell kernels with no GPU at all."""

import importlib.metadata
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.paths import ROOT

HERE = Path(__file__).parent


def installed(package, pattern):
    return next(file.locate() for file in importlib.metadata.files(package) if file.match(pattern))


def test_the_real_kernels_use_tensor_memory_and_tma_and_do_not_spill(library_dir):
    manifest = json.loads((library_dir / "manifest.json").read_text())
    if 100 not in manifest["sms"] or not (library_dir / "work").is_dir():
        pytest.skip("needs the cubins of a library for SM100")
    kernels = [kernel for kernel in manifest["kernels"] if kernel["backend"] == "blackwell"]
    assert {(k["serves"]["dtype"][0], k["tiles"]["dim_qk"], k["tiles"]["uses_tma"]) for k in kernels} == {
        (dtype, dim, tma)
        for dtype in ("fp16", "bf16", "fp8")
        for dim in (64, 128, 192)
        for tma in (False, True)
    }
    assert [kernel["name"] for kernel in kernels if kernel["spill_bytes"] or kernel["stack_bytes"]] == []
    nvdisasm = installed("nvidia-cuda-nvdisasm", "bin/nvdisasm")
    for kernel in kernels:
        (cubin,) = library_dir.glob(f"work/cubins/*/{kernel['name']}-*.cubin")
        code = subprocess.run([nvdisasm, "-c", cubin], capture_output=True, text=True, check=True).stdout
        found = set(re.findall(r"\b[A-Z]{4,}\b", code))
        product = "UTCQMMA" if kernel["serves"]["dtype"] == ["fp8"] else "UTCHMMA"
        assert "sm_100a" in code and {product, "UTCBAR", "LDTM", "STTM", "UTMALDG"} <= found
        assert "HMMA" not in found


def test_no_library_holds_the_model(library_dir):
    path = library_dir / json.loads((library_dir / "manifest.json").read_text())["library"]["path"]
    assert b"tensor memory model" not in path.read_bytes()


def test_descriptors_and_layouts_agree_with_cutlass(tmp_path):
    from attngen_generator.build.tools import find_nvcc

    cutlass = installed("nvidia-cutlass", "include/cute/tensor.hpp").parents[1]
    compiler = [find_nvcc(None, [90]).path, "-std=c++17", "-w", f"-I{ROOT / 'templates'}", f"-I{cutlass}"]
    compiler += ["-Xcompiler=-U__NVCC__"]  # nvcc only finds the CUDA headers here: this is plain C++
    subprocess.run([*compiler, "-c", HERE / "cutlass_probe.cpp"], cwd=tmp_path, check=True)
    subprocess.run(["c++", "cutlass_probe.o", "-o", "probe"], cwd=tmp_path, check=True)
    said = subprocess.run([tmp_path / "probe"], capture_output=True, text=True, check=True).stdout
    assert re.findall("DIFFERENT.*", said) == []
    assert int(re.search(r"(\d+) compared", said)[1]) > 30_000


def test_the_kernels_compile_against_the_model(tmp_path):
    subprocess.run([sys.executable, HERE / "modelled_library.py", tmp_path, "leak"], check=True)
    kernels = json.loads((tmp_path / "manifest.json").read_text())["kernels"]
    assert [(kernel["backend"], kernel["sm"]) for kernel in kernels] == [("blackwell", 90), ("portable", 90)]
