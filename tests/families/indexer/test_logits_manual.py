"""The examples of docs/indexer.md run."""

import re

from tests.support.paths import ROOT

PAGE = ROOT / "docs/indexer.md"


def test_the_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
        exec(example, names)
    assert names["scores"].shape == (1, 128)
