"""The parts of the manual that the generator writes, or that change it."""

import json
import re
import shlex

import jsonschema
import pytest
import yaml
from tests.support.generator_helpers import gen_kernels
from tests.support.paths import ROOT

from attngen_generator.cli.main import main

PAGES = {
    path.name: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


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
