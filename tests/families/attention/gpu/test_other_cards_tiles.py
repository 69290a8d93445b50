"""The tiles of cards with less shared memory, built for an H100 and verified there.

ATTNGEN_OTHER_CARDS_LIBRARIES may name a folder that tests/support/other_cards_libraries.py has filled.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tests.support.other_cards_libraries import SPECS, build
from tests.support.paths import ROOT


@pytest.mark.timeout(900, method="thread")  # it may have to build
@pytest.mark.parametrize("sm", SPECS)
def test_the_tiles_of_another_card_are_right(cuda, sm):
    if torch.cuda.get_device_capability(cuda) != (9, 0):
        pytest.skip("they are built for SM90")
    built = os.environ.get("ATTNGEN_OTHER_CARDS_LIBRARIES")
    out = Path(built or ROOT / "build/out/other-cards")
    if not built:
        build(sm, out)
    library = out / f"sm{sm}"
    command = [sys.executable, "-m", "attngen_generator", "verify", "--json", "--out", library]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = json.loads((library / "manifest.json").read_text())["kernels"]
    assert json.loads(result.stdout)["counts"] == {"passed": len(kernels)}
