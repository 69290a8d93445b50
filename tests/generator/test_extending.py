"""Carries out the steps of docs/extending.md on a copy of the project."""

import os
import re
import shutil
import subprocess
import sys

from tests.support.paths import ROOT

from attngen_families.registry import operations

ASK_FOR_RESCALE = """
import torch, attngen
from attngen._families.cache.rescale import rescale
x = torch.tensor([-1.0, 2.0])
print(*attngen.explain(rescale, x, 3.0, sm=90, **{0}), rescale(x, 3.0, **{0}).tolist())
for wrong in (lambda: rescale(x, -1.0), lambda: attngen.explain(rescale, x, -1.0, sm=90)):
    try:
        wrong()
    except ValueError as error:
        assert str(error).startswith("factor must be finite and at least 0, got -1")
    else:
        raise AssertionError("a negative factor was taken")
"""


def carry_out(steps, project):
    """A block under a path is that file, or a diff to it."""
    for name, language, text in re.findall(r"^`(\S+)`:\n\n```(\w+)\n(.*?)^```", steps, re.M | re.S):
        path = project / name
        if language == "diff":
            lines = text.splitlines()
            old, new = ("".join(f"{line[1:]}\n" for line in lines if line[:1] != sign) for sign in "+-")
            assert path.read_text().count(old) == 1, f"{name} must hold this once:\n{old}"
            text = path.read_text().replace(old, new)
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)


def leave_out_other_operations(project):
    """Their host code takes most of a build's time, so only their names remain for the binding."""
    for source in project.glob("templates/**/*.cpp"):
        if source.relative_to(project).parts[1] not in ("host", "binding"):
            source.unlink()
    names = [
        f"attngen_{operation.function}{suffix}" for operation in operations() for suffix in ("", "_plan")
    ]
    definitions = "".join(f'extern "C" ATTNGEN_API void {name}() {{}}\n' for name in names)
    (project / "templates/host/others.cpp").write_text(f'#include "attngen/core.h"\n{definitions}')


def test_the_walk_through_adds_an_operation_an_option_and_a_specialised_kernel(tmp_path):
    for folder in ("build", "families", "generator", "specs", "src", "templates"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("out", "__pycache__"))
    leave_out_other_operations(tmp_path)
    env = {"PYTHONPATH": "families:src:generator", "ATTNGEN_LIBRARY": "out"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
        return result.stdout.strip()

    _, *parts = (ROOT / "docs/extending.md").read_text(encoding="utf-8").split("\n## ")
    outcomes = [
        ({}, "rescale_sm90_portable [-3.0, 6.0]"),
        ({"relu": True}, "rescale_sm90_portable [0.0, 6.0]"),
        ({"relu": True}, "rescale_sm90_portable_relu [0.0, 6.0]"),
    ]
    for steps, (options, expected) in zip(parts, outcomes, strict=True):
        carry_out(steps, tmp_path)
        python("-m", "attngen_generator", "--sm", "90", "--only", "family=rescale", "--out", "out")
        assert python("-c", ASK_FOR_RESCALE.format(options)) == expected
