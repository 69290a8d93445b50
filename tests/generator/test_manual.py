"""The parts of the manual that the generator writes, or that change it."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import jsonschema
import pytest
import yaml
from tests.support.generator_helpers import gen_kernels
from tests.support.paths import ROOT

from attngen_generator.cli.main import main

PAGES = {
    path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
ASK_FOR_RESCALE = """
import torch, attngen
from attngen._rescale import rescale
x = torch.tensor([-1.0, 2.0])
print(*attngen.explain(rescale, x, 3.0, sm=90, **{0}), rescale(x, 3.0, **{0}).tolist())
"""


def test_the_support_page_shows_the_command_that_makes_its_tables():
    shown = re.search(r"```sh\ngen-kernels (support .*)\n```", PAGES["support.md"])[1]
    assert f"<!-- generated: scripts.manual_hooks:gen_kernels {shown} -->" in PAGES["support.md"]


def test_every_command_shown_exists_with_its_options():
    blocks = [block for page in PAGES.values() for block in re.findall(r"```sh\n(.*?)```", page, re.S)]
    lines = re.findall(r"^gen-kernels\b(.*)", "".join(blocks), re.M)
    assert lines
    for line in lines:
        words = shlex.split(line, comments=True)
        command = main.commands[words[0] if words and not words[0].startswith("-") else "build"]
        known = {name for option in command.params for name in option.opts}
        assert {word for word in words if word.startswith("-")} <= known, line


@pytest.mark.parametrize("command", ["wheel", "verify"])
def test_every_option_is_described(command):
    for option in main.commands[command].params:
        assert any(f"| `{name}" in PAGES["deploying.md"] for name in option.opts)


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(gen_kernels("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_an_editor_accepts_the_shipped_the_documented_and_derived_specs(editor, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "head_dim": 192, "v_head_dim": 128}')
    gen_kernels("plan", "--sm", 90, "--model", tmp_path, "--write-spec", tmp_path / "derived.yaml")
    files = [tmp_path / "derived.yaml", *ROOT.glob("specs/*.yaml")]
    shown = re.findall(r"```yaml\n(.*?)```", PAGES["specs.md"], re.S)
    for spec in [*shown, *(path.read_text(encoding="utf-8") for path in files)]:
        editor.validate(yaml.safe_load(spec))


@pytest.mark.parametrize(
    "section",
    [
        "prefil: {matrix: {dtype: bf16, head_dim: 64}}",
        "prefill: {matrix: {dtype: bf61, head_dim: 64}}",
        "prefill: {matrix: {dtype: bf16, head_dim: [64, 100]}}",
        "prefill: {matrix: {dtype: bf16}}",
        "prefill: {matrix: {dtype: bf16, head_dim: 64}, specialize: [rows]}",
        "prefill: {matrix: {dtype: bf16, head_dim: 64}, exclude: {when: {mask: full}}}",
    ],
)
def test_an_editor_refuses_what_the_generator_does(editor, section, tmp_path):
    (tmp_path / "spec.yaml").write_text(spec := f"version: 1\n{section}")
    assert not editor.is_valid(yaml.safe_load(spec))
    assert gen_kernels("plan", "--sm", 90, "--spec", tmp_path / "spec.yaml").exit_code == 1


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


def test_the_walk_through_adds_a_family_and_an_axis(tmp_path):
    for folder in ("build", "families", "generator", "specs", "src", "templates"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("out", "__pycache__"))
    for source in tmp_path.glob("templates/**/*.cpp"):  # the other operations take most of a build's time
        if "host" not in source.parts and source.name != "binding.cpp":
            source.unlink()
    env = {"PYTHONPATH": "families:src:generator", "ATTNGEN_LIBRARY": "out", "PYTHONDONTWRITEBYTECODE": "1"}

    def python(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
        return result.stdout.strip()

    family, axis = PAGES["extending.md"].split("\n## Adding an axis")
    for steps, options, expected in [
        (family, {}, "rescale_sm90_portable [-3.0, 6.0]"),
        (axis, {"relu": True}, "rescale_sm90_portable_relu [0.0, 6.0]"),
    ]:
        carry_out(steps, tmp_path)
        python("-m", "attngen_generator", "--sm", "90", "--only", "family=rescale", "--out", "out")
        assert python("-c", ASK_FOR_RESCALE.format(options)) == expected
