import hashlib
import json
import os
import subprocess
import sys

import pytest

import attngen
from attngen._core import library as _library
from attngen_families import release


def write_library(folder, **changes):
    folder.mkdir(parents=True)
    manifest = {
        "version": release.FORMAT,
        "interface": release.interface(),
        "generator": "0.0.1",
        "sms": [90],
    }
    for part in ("library", "binding"):
        (folder / f"{part}.so").write_text(part)
        manifest[part] = {"path": f"{part}.so", "sha256": hashlib.sha256(part.encode()).hexdigest()}
    (folder / "manifest.json").write_text(json.dumps(release.sealed(manifest | changes)))
    return folder


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.delenv("ATTNGEN_LIBRARY", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_the_variable_comes_before_a_wheel_and_a_wheel_before_the_cache(tmp_path, monkeypatch):
    cached = write_library(tmp_path / "cache/attngen/library")
    assert _library.folder() == cached
    prebuilt = write_library(tmp_path / "site/attngen_kernels")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert _library.folder() == prebuilt
    named = write_library(tmp_path / "named")
    monkeypatch.setenv("ATTNGEN_LIBRARY", str(named))
    assert _library.folder() == named


def test_no_library_names_the_remedy():
    with pytest.raises(attngen.NoKernelError, match="Build one with `gen-kernels`"):
        _library.folder()


def test_a_wrong_variable_never_falls_back(tmp_path, monkeypatch):
    write_library(tmp_path / "cache/attngen/library")
    monkeypatch.setenv("ATTNGEN_LIBRARY", str(tmp_path / "typo"))
    with pytest.raises(attngen.NoKernelError, match=r"ATTNGEN_LIBRARY names .*typo"):
        _library.folder()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("library.so", "lib"),
        ("binding.so", ""),
        ("binding.so", None),
        *(("manifest.json", text) for text in ("{", "[]", "{}", '{"version": 2}', '{"version": "2"}')),
    ],
)
def test_damage_is_found_before_loading(tmp_path, name, content):
    folder = write_library(tmp_path / "library")
    assert release.read_manifest(folder)["binding"]["path"] == "binding.so"
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(RuntimeError, match=r"is damaged: .*`gen-kernels .*--out"):
        release.read_manifest(folder)


@pytest.mark.parametrize("other", [{"version": 1}, {"version": 3}, {"interface": "2.0"}])
def test_another_interface_is_refused_with_the_command_that_rebuilds_it(tmp_path, monkeypatch, other):
    library = write_library(tmp_path / "library", **other)
    monkeypatch.setenv("ATTNGEN_LIBRARY", str(library))
    with pytest.raises(RuntimeError, match=f"another interface .*`gen-kernels --sm 90 --out {library}`"):
        _library.load.__wrapped__()


def test_cpu_tensors_need_neither_a_library_nor_the_generator():
    script = """
import sys, torch, attngen
q = torch.ones(1, 4, 2, 16)
assert attngen.attention(q, q, q).equal(q)
assert not {"tvm_ffi", "attngen_generator"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"ATTNGEN_LIBRARY": "absent"})
