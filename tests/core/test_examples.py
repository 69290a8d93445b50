import re
import runpy

import pytest
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("library_dir")


def test_the_prefill_example_runs(capsys):
    runpy.run_path(str(ROOT / "examples/prefill.py"))
    assert "Output [377, 8, 128]" in capsys.readouterr().out


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


# The blocks of extending.md are source files, which tests/generator/test_manual.py builds. Those of
# variants.md need a library with variants, and run in tests/families/attention/variants/library_cases.py.
APART = ("extending", "variants")
PAGES = [page for page in sorted(ROOT.glob("docs/*.md")) if python_blocks(page) and page.stem not in APART]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_the_manual_run(page, manifest):
    if 90 not in manifest["sms"]:
        pytest.skip("the manual asks about SM 90")
    exec("\n".join(python_blocks(page)), {})
