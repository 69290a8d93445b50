"""scripts/compare_builds.py sees each kind of change, and no other, on toy families."""

import shutil
import subprocess
import sys

import pytest
from tests.support.generator_helpers import ToyProject
from tests.support.paths import ROOT

SPEC = "toy: {matrix: {dtype: bf16, negate: [no, yes]}, specialize: [{negate: yes}]}"
GENERAL = "toy_sm90_portable_bf16_width2"
API = """
from attngen._mask import Mask
__all__ = ["Mask", "attend"]
def attend(q, k, *, mask: Mask | None = None, scale=1.0): ...
"""


def compare(*arguments):
    command = [sys.executable, ROOT / "scripts/compare_builds.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def differing(result):
    parts = dict(line.split(": ", 1) for line in result.stdout.splitlines() if not line.startswith(" "))
    assert len(parts) == 5, result.stderr
    found = {part for part, verdict in parts.items() if not verdict.startswith(("same", "not compared"))}
    assert result.returncode == bool(found)
    return found


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def project(folder):
    toy = ToyProject(folder)
    toy.set_spec(SPEC)
    (folder / "src/attngen").mkdir(parents=True)
    (folder / "src/attngen/__init__.py").write_text(API)
    (folder / "src/attngen/_mask.py").write_text("class Mask:\n    def rows(self, count=1): ...\n")
    return toy


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    toy = project(tmp_path_factory.mktemp("old"))
    assert toy.build().returncode == 0
    shutil.rmtree(toy.out / "work")
    return toy


@pytest.fixture
def new(tmp_path):
    return project(tmp_path)


def built_and_compared(old, new):
    result = new.build()
    assert result.returncode == 0, result.stderr
    return compare(old.out, new.out, "--trees", old.root, new.root)


def test_moving_and_renaming_change_nothing(old, new):
    for name in ("kernel.cuh", "kernel.cu.j2"):
        edit(new.root / "templates/toy" / name, "Params", "Problem")
    (new.root / "src/attngen/_mask.py").rename(new.root / "src/attngen/_moved.py")
    edit(new.root / "src/attngen/__init__.py", "_mask", "_moved")
    assert differing(built_and_compared(old, new)) == set()


def test_another_constant_shows_in_the_sass(old, new):
    edit(new.root / "templates/toy/factor.h", "2", "3")
    result = built_and_compared(old, new)
    assert differing(result) == {"SASS"} and f"changed {GENERAL}: digest" in result.stdout
    result = compare(old.out, new.out, "--diff", GENERAL)
    assert result.returncode == 1 and "\n-" in result.stdout.partition("@@")[2]
    assert compare(old.out, old.out, "--diff", GENERAL).returncode == 0


def test_another_spec_shows_in_the_plan(old, new):
    new.set_spec("toy: {matrix: {dtype: bf16, negate: [no, yes]}}")
    result = built_and_compared(old, new)
    assert differing(result) == {"Plan", "Dispatch", "SASS"} and f"removed {GENERAL}_negate" in result.stdout


def test_a_table_that_strays_from_the_same_plan_shows(old, new):
    edit(
        new.root / "templates/host/table/data.cpp.j2",
        "for kernel in cubins %}\n    {% set",
        "for kernel in cubins | reverse %}\n    {% set",
    )
    result = built_and_compared(old, new)
    assert differing(result) == {"Dispatch"} and f"{GENERAL}_negate → {GENERAL}\n" in result.stdout


def test_a_moved_field_and_another_value_show_in_the_c_interface(old, tmp_path):
    header = shutil.copytree(old.out, tmp_path / "copy") / "include/attngen/core.h"
    edit(header, "  void* data;\n", "  void* data;\n  int64_t extra;\n")
    edit(header, "ATTNGEN_FP32 = 3", "ATTNGEN_FP32 = 33")
    edit(header, "attngen_check(void)", "attngen_check(int)")
    result = compare(old.out, tmp_path / "copy", "--all")
    assert differing(result) == {"C interface"}
    for line in [
        "changed attngen_tensor.shape: int64_t[6] at 16 → int64_t[6] at 24",
        "changed sizeof(attngen_tensor): 112 → 120",
        "changed ATTNGEN_FP32: 3 → 33",
        "changed attngen_check(): (void)",
        "added attngen_tensor.extra",
    ]:
        assert line in result.stdout


def test_defaults_and_order_show_in_the_signatures(old, new):
    edit(
        new.root / "src/attngen/__init__.py",
        "q, k, *, mask: Mask | None = None, scale=1.0",
        "k, q, *, scale=1.0, mask: Mask | None = None",
    )
    edit(new.root / "src/attngen/_mask.py", "count=1", "count=2")
    result = compare(old.out, old.out, "--trees", old.root, new.root)
    assert differing(result) == {"Python"}
    changed = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("  changed")]
    assert changed == ["attngen.Mask.rows(count):", "attngen.attend(q):", "attngen.attend(k):"]


def test_what_cannot_be_compared_is_an_error_and_no_difference(old, tmp_path):
    for arguments in [[tmp_path], [old.out, "--diff", "none"], [old.out, "--trees", tmp_path, tmp_path]]:
        result = compare(old.out, *arguments)
        assert result.returncode == 2 and "Traceback" not in result.stderr
