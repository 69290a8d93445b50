"""Installed away from the checkout, attngen builds a library and loads it."""

import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile

import pytest
from tests.core.oldest_ffi import with_oldest_ffi
from tests.support.paths import ROOT

ONE_KERNEL = "--sm 90 --only family=prefill dtype=bf16 head_dim=64 kv_dtype=same layout=packed_qkv alibi=yes"
ASK_THE_LIBRARY = """
import importlib.metadata, sys, torch, attngen
assert attngen.__version__ == importlib.metadata.version("attngen")
q = torch.zeros(1, 512, 8, 64, dtype=torch.bfloat16)
print(attngen.__file__, *attngen.explain(attngen.attention, q, q, q, causal=True, sm=90))
assert "attngen_generator" not in sys.modules
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed to a repository of its own, with something left in build/out."""
    copy = tmp_path_factory.mktemp("source") / "attngen"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "out", "__pycache__"))
    shutil.copy(ROOT / ".gitignore", copy)
    (copy / "build/out").mkdir()
    (copy / "build/out/leftover.so").touch()
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *arguments, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)  # by way of an sdist
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_holds_the_data_and_nothing_with_a_generic_name(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {
        "attngen",
        "attngen_families",
        "attngen_generator",
        "attngen_sglang.py",
        "attngen_vllm.py",
    }
    assert "attngen_generator/_data/build/CMakeLists.txt" in names
    assert not [name for name in names if name.endswith((".so", ".pyc"))]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_builds_and_loads(source, wheel, repository, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    # Lends it our dependencies. An editable attngen stays behind, as .pth files there are not read.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    env = {name: value for name, value in os.environ.items() if name not in ("ATTNGEN_LIBRARY", "PYTHONPATH")}
    elsewhere = {"cwd": tmp_path, "env": {**env, "XDG_CACHE_HOME": str(tmp_path / "cache")}}

    requirement = wheel if source == "wheel" else f"git+{repository.as_uri()}"
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, requirement, **elsewhere)
    # One copy builds against the oldest tvm-ffi, and both load under the newest.
    building = with_oldest_ffi(elsewhere["env"]) if source == "git" else elsewhere["env"]
    run(tmp_path / "venv/bin/gen-kernels", *ONE_KERNEL.split(), cwd=tmp_path, env=building)

    module, kernel = run(python, "-c", ASK_THE_LIBRARY, **elsewhere).split()
    assert module.startswith(str(packages))
    assert kernel == "prefill_sm90_hopper_tma_d64_bf16_kv_same"


def test_the_generator_runs_without_torch_or_the_runtime():
    script = (
        "import sys, attngen_generator.cli.main; print({'torch', 'attngen', 'tvm_ffi'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", script) == "set()\n"
