"""gen-kernels tune on the card, starting from tiles that are plainly too small."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

SPEC = "version: 1\ndecode: {matrix: {dtype: bf16, head_dim: 128, rows: 16}}\ntuning: tuning.yaml\n"
POOR = "{warps: 1, key_stages: 2, blocks_per_sm: 1}"


def gen_kernels(*arguments):
    command = [sys.executable, "-m", "attngen_generator", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def candidates(cuda, tmp_path):
    """Their folder and the table. Unlike the timing, this need not wait for a quiet machine."""
    sm = "".join(map(str, torch.cuda.get_device_capability(cuda)))
    spec, table, out = tmp_path / "spec.yaml", tmp_path / "tuning.yaml", tmp_path / "candidates"
    kernel = f"decode_sm{sm}_portable_d128_bf16_kv_same_rows16"
    spec.write_text(SPEC)
    table.write_text(
        f"# Written by gen-kernels tune.\nversion: 1\nkernels: [{{kernel: {kernel}, tiles: {POOR}}}]"
    )

    gen_kernels("tune", "--build-only", "--spec", spec, "--sm", sm, "--candidates", 2, "--out", out)
    shutil.rmtree(out / "work")
    return out, table


@pytest.mark.timed
@pytest.mark.timeout(1800)  # it builds, and then waits for all other tests
@pytest.mark.skipif(not find_spec("jsonschema"), reason="needs the generator's dependencies")
def test_tune_replaces_poor_tiles(candidates):
    out, table = candidates
    report = gen_kernels("tune", "--time-only", "--out", out, "--table", table)
    assert "dropped" not in report, report
    win = re.search(r"WINS .*} +([\d.]+)x", report)
    assert win and float(win[1]) > 1.3, report
    assert f"tiles: {POOR}" not in table.read_text()
