"""A library is used only by an attngen of its interface version."""

import re
import shlex
import subprocess
import sys

import pytest
from tests.support.generator_helpers import ToyProject, compiled_count, gen_kernels, write_library

import attngen
from attngen_families import release
from attngen_families.registry import families
from attngen_generator.deploy import dispatch
from attngen_generator.plan.manifest import load_manifest

TEMPLATES = {
    "binding/merge.cpp": b'p.out = in.tensor("out");  // the result\np.stacked = in.flag("stacked");\n',
    "include/attngen.h": b"enum { A, B };",
    "attention/merge/kernel.cuh": b"float sum;",
}


def interface_after(path, old, new):
    assert old in TEMPLATES[path]
    return release.interface_of(TEMPLATES | {path: TEMPLATES[path].replace(old, new)})


def test_the_command_and_the_package_have_one_version():
    assert gen_kernels("--version").stdout.split()[-1] == attngen.__version__
    assert re.fullmatch(r"\d+\.\d+\.\d+", attngen.__version__)


@pytest.mark.parametrize(
    ("path", "old", "new", "changes"),
    [
        ("binding/merge.cpp", b"in.flag", b"in.integer", True),
        ("binding/merge.cpp", b"// the result", b'p.lse = in.tensor("lse");', True),
        ("binding/merge.cpp", b'"out"', b'"out//"', True),
        ("include/attngen.h", b"A, B", b"B, A", True),
        ("binding/merge.cpp", b"// the result", b'/* a "new"\n comment */', False),
        ("binding/merge.cpp", b" = ", b" =\r\n    ", False),
        ("attention/merge/kernel.cuh", b"float", b"double", False),
    ],
)
def test_the_interface_follows_the_binding_and_no_kernel(path, old, new, changes):
    assert (interface_after(path, old, new) != release.interface_of(TEMPLATES)) == changes


@pytest.mark.parametrize("command", ["explain", "verify", "wheel", "path"])
@pytest.mark.parametrize("other", [{"version": 1}, {"version": 3}, {"interface": "2.0"}])
def test_every_command_refuses_another_interface(tmp_path, monkeypatch, command, other):
    library = write_library(tmp_path / "my library", sms=[90, 100], **other)
    monkeypatch.setenv("ATTNGEN_LIBRARY", str(library))
    result = gen_kernels(command)
    assert result.exit_code == 1 and "another interface version" in result.stderr
    assert f"`gen-kernels --sm 90,100 --out '{library}'`" in result.stderr


def test_explain_refuses_a_library_with_other_axes(library_dir, monkeypatch):
    manifest = load_manifest(library_dir)
    del manifest["families"]["prefill"]["axes"][families()["prefill"].listed_axes[-1].name]
    monkeypatch.setattr(dispatch, "load_manifest", lambda _: manifest)
    result = gen_kernels("explain", "--out", library_dir, "--sm", 90, "dtype=bf16", "head_dim=64")
    assert result.exit_code == 1 and "another interface version" in result.stderr


def test_an_edited_binding_needs_the_rebuild_that_is_shown_and_an_edited_kernel_none(tmp_path):
    toy = ToyProject(tmp_path)

    def run(*arguments):
        command = [sys.executable, "-m", "attngen_generator", *arguments]
        return subprocess.run(command, env=toy.environment(), cwd=tmp_path, capture_output=True, text=True)

    def append(name, text):
        with (tmp_path / "templates" / name).open("a") as file:
            file.write(text)

    assert compiled_count(toy.build()) == 2
    append("toy/kernel.cuh", "constexpr int kNew = 1;\n")
    assert run("wheel", "--out", toy.out).returncode == 0
    append("binding/toy.cpp", "int another_argument;\n")
    refusal = run("wheel", "--out", toy.out).stderr
    assert compiled_count(run(*shlex.split(re.search("`gen-kernels (.*?)`", refusal)[1]))) == 1
    assert run("wheel", "--out", toy.out).returncode == 0
