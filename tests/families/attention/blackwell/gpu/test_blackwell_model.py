"""The blackwell kernels on an H100, against the model of tensor memory in the folder above.

ATTNGEN_MODELLED_LIBRARIES may name a folder in which they are built already, each under its name here.
"""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from tests.support.paths import ROOT

BUILDER = Path(__file__).parents[1] / "modelled_library.py"
BREAKAGES = runpy.run_path(str(BUILDER))["BREAKAGES"]
CHECK = """
import json, sys
from attngen._core import library
from attngen._harness.kernels import verify_kernel
kernels = json.loads((library.folder() / "manifest.json").read_text())["kernels"]
for kernel in kernels:
    if kernel.get("gated") and kernel["serves"]["dtype"] == [sys.argv[1]]:
        verify_kernel(kernel, "cuda")
        print("passed", kernel["name"])
"""
CALL = """
import attngen, torch
q = torch.randn(1, 300, 2, 64, device="cuda").bfloat16()
kernels = attngen.explain(attngen.attention, q, q, q)
expected = attngen.reference.attention(*[q.double()] * 3)
torch.testing.assert_close(attngen.attention(q, q, q).double(), expected, atol=0.02, rtol=0.02)
print(*kernels, *kernels.notes)
"""
pytestmark = pytest.mark.timeout(900, method="thread")  # it may have to build


@pytest.fixture
def modelled(cuda):
    if torch.cuda.get_device_capability(cuda) != (9, 0):
        pytest.skip("the model runs on SM90")

    def library(breakage=None):
        if built := os.environ.get("ATTNGEN_MODELLED_LIBRARIES"):
            return Path(built, breakage or "whole")
        out = (
            ROOT / "build/out/modelled" / ("broken" if breakage else "whole")
        )  # so that one kernel is rebuilt
        subprocess.run([sys.executable, BUILDER, out, *filter(None, [breakage])], check=True)
        return out

    return library


def run(library, *arguments):
    environment = os.environ | {"ATTNGEN_LIBRARY": str(library)}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp8"])
def test_matrix_coverage(modelled, dtype):
    result = run(modelled(), "-c", CHECK, dtype)
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("passed") >= 6


def copy_of(library, folder):
    return shutil.copytree(library, folder, ignore=shutil.ignore_patterns("work"))


def test_the_model_stops_broken_kernels(modelled, tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = {
            name: pool.submit(run, copy_of(modelled(name), tmp_path / name), "-c", CHECK, "bf16")
            for name in BREAKAGES
        }
    for name, (*_, complaint) in BREAKAGES.items():
        result = runs[name].result()
        assert result.returncode != 0, name
        assert re.search(f"tensor memory model.*({complaint})", result.stdout + result.stderr), (
            f"{name}: {result.stderr[-2000:]}"
        )


def test_verify_opens_the_gate_for_its_type_of_card_alone(modelled, tmp_path):
    library = copy_of(modelled(), tmp_path / "library")
    kernel, card = "prefill_sm90_blackwell_tma_d64_bf16_kv_same", torch.cuda.get_device_name()
    verified = run(library, "-m", "attngen_generator", "verify", "--out", library, "-k", kernel, "--json")
    (result,) = json.loads(verified.stdout)["kernels"]
    assert result["status"] == "passed", result["detail"]
    assert result["microseconds"]["blackwell"] > result["microseconds"]["portable"] > 0  # the model is slow
    assert not result["admitted"] and run(library, "-c", CALL).stdout.startswith("prefill_sm90_portable_")

    (record,) = library.glob("lib/*.verified")
    record.write_text(record.read_text().replace(f"slower {kernel}", kernel))  # as if it had been faster
    assert run(library, "-c", CALL).stdout.split() == [kernel]

    record.write_text(record.read_text().replace(card, "Another card"))
    said = run(library, "-c", CALL).stdout
    assert said.startswith("prefill_sm90_portable_") and f"on a card of the type {card}." in said
