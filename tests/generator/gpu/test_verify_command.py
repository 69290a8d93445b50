"""gen-kernels verify on the card. test_matrix.py makes the same checks of every kernel, so a few will do."""

import json
import subprocess
import sys


def test_verify_passes_a_kernel_of_each_family(cuda, library_dir, built_kernels):
    names = list({kernel["family"]: kernel["name"] for kernel in built_kernels}.values())
    command = [sys.executable, "-m", "attngen_generator", "verify", "--json", "--out", library_dir]
    result = subprocess.run(
        [*command, *(f"--kernel={name}" for name in names)], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["counts"] == {"passed": len(names)}
