import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("library_dir")


def test_the_prefill_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/prefill.py"))
    assert "Output [377, 8, 128]" in capsys.readouterr().out


def test_the_examples_of_the_manual_run(manifest):
    if 90 not in manifest["sms"]:
        pytest.skip("the manual asks about SM 90")
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/attention.md").read_text(), re.M | re.S)
    assert blocks
    exec("\n".join(blocks), {})
