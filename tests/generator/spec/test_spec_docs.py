"""The README and the pages on specs and building keep up with the code."""

import re

import pytest
from tests.support.generator_helpers import gen_kernels
from tests.support.paths import ROOT

from attngen_families.registry import families
from attngen_generator.cli.main import main

SPECS = (ROOT / "docs/specs.md").read_text(encoding="utf-8")
BUILDING = (ROOT / "docs/building.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("spec", re.findall(r"```yaml\n(.*?)```", SPECS, re.DOTALL), ids=lambda _: "")
def test_each_spec_shown_can_be_planned(spec, tmp_path):
    (tmp_path / "spec.yaml").write_text(spec, encoding="utf-8")
    result = gen_kernels("plan", "--sm", "90", "--spec", tmp_path / "spec.yaml")
    assert result.exit_code == 0, result.stderr


def test_every_family_axis_and_option_is_described():
    names = {name for family in families().values() for name in (family.name, *family.axis)}
    assert [name for name in names if f"`{name}`" not in SPECS] == []
    options = [option.opts[0] for option in main.commands["build"].params]
    assert [option for option in options if f"`{option}" not in BUILDING] == []


@pytest.mark.usefixtures("library_dir")
def test_the_readme_s_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["out"].shape == names["q"].shape and names["out"].isfinite().all()
