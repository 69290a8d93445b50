"""From a model's config to a wheel, which works where there is nothing to build with."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from tests.support.generator_helpers import gen_kernels, manifest_of
from tests.support.paths import ROOT

import attngen
from attngen_generator.deploy import platform_tag, verify

CONFIG = {"model_type": "gpt_oss", "dtype": "bfloat16"}
BUILD_TOOLS = re.compile(r"(?i)_*(editable.*)?(attngen|cmake|ninja|cuda_toolkit|nvidia_cuda_nvcc)")
SERVE_THE_MODEL = """
import shutil, sys, importlib.util, torch, attngen
assert not any(shutil.which(tool) or importlib.util.find_spec(tool) for tool in ("nvcc", "cmake", "ninja"))

def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")

sm = int(sys.argv[1])
options = {"causal": True, "window": (127, 0), "sinks": empty(64, dtype=torch.float32), "sm": sm}
kv, cache = empty(2, 512, 8, 64), empty(99, 16, 8, 64)
pages = cache, cache, empty(2, 32, dtype=torch.int32), empty(2, dtype=torch.int32)
for q in (empty(2, 512, 64, 64), empty(2, 1, 64, 64)):
    print(*attngen.explain(attngen.attention, q, kv, kv, **options))
    print(*attngen.explain(attngen.paged_attention, q, *pages, **options))
    mask = attngen.Mask(empty(2, 1, 32, 32, dtype=torch.uint8), (16, 16))
    print(*attngen.explain(attngen.attention, q, kv, kv, mask=mask, **options))
print(*attngen.explain(attngen.append_kv, kv, kv, *pages, sm=sm))
ragged = {"cu_seqlens_q": empty(3, dtype=torch.int32), **options}
long_pages = cache, cache, empty(2, 4096, dtype=torch.int32), pages[3]  # a brief step has no agenda
print(attngen.explain(attngen.paged_attention, empty(8000, 64, 64), *long_pages, **ragged)[0])
print(*attngen.explain(attngen.find_shared_prefixes, *pages[2:], page_size=16, sm=sm))
assert "attngen_generator" not in sys.modules
"""


def run(*command, check=True, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    """A folder in which the manual's commands for the build machine have run."""
    folder = tmp_path_factory.mktemp("workshop")
    (folder / "path/to/model").mkdir(parents=True)
    (folder / "path/to/model/config.json").write_text(json.dumps(CONFIG))
    env = {name: value for name, value in os.environ.items() if name != "ATTNGEN_LIBRARY"}
    manual = (ROOT / "docs/deploying.md").read_text(encoding="utf-8")
    commands = re.findall(r"^gen-kernels (?!verify)(.*)", manual, re.MULTILINE)
    assert len(commands) >= 2
    for command in commands:
        words = sys.executable, "-m", "attngen_generator", *shlex.split(command, comments=True)
        run(*words, cwd=folder, env=env | {"XDG_CACHE_HOME": str(folder)})
    return folder


@pytest.fixture
def library(workshop):
    return workshop / "attngen/library"


@pytest.fixture(scope="module")
def wheel(workshop):
    (wheel,) = workshop.glob("*.whl")
    return wheel


class Server:
    """A new environment with attngen and the wheel. It is lent our packages, except those that build."""

    def __init__(self, root, wheel):
        self._root = root
        venv.create(root, symlinks=True)
        (packages,) = root.glob("lib/*/site-packages")
        ours = {path.name: path for folder in site.getsitepackages() for path in Path(folder).glob("*")}
        for name, path in ours.items():
            if not BUILD_TOOLS.match(name) and path.suffix != ".pth":
                (packages / name).symlink_to(path)
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
        self.run("python", "-m", "pip", "install", *offline, ROOT, wheel)
        self.library = packages / "attngen_kernels"

    def run(self, program, *arguments, check=True):
        env = {"PATH": str(self._root / "bin"), "HOME": str(self._root)}
        return run(self._root / "bin" / program, *arguments, check=check, cwd=self._root, env=env)

    def serve(self, sm=90, check=True):
        return self.run("python", "-c", SERVE_THE_MODEL, str(sm), check=check)


@pytest.fixture(scope="module")
def server(wheel, tmp_path_factory):
    return Server(tmp_path_factory.mktemp("server"), wheel)


def test_the_installed_wheel_serves_the_model_with_every_kernel_and_no_compiler(server, library):
    used = server.serve().stdout.split()
    assert [name.split("_sm")[0] for name in used] == ["prefill"] * 3 + ["decode"] * 3 + [
        "append_kv",
        "agenda",
        "shared_prefixes",
    ]
    assert set(used) == {kernel["name"] for kernel in manifest_of(library)["kernels"]}


def test_another_card_is_told_to_replace_the_wheel(server):
    message = server.serve(sm=80, check=False).stderr.partition("NoKernelError: ")[2]
    assert all(part in message for part in ("built for SM 90", "gen-kernels --sm 80", "gen-kernels wheel"))


@pytest.mark.parametrize(
    ("pattern", "change", "remedy"),
    [
        ("lib/libattngen-*.so", lambda data: data[:-1], "--force-reinstall"),
        ("manifest.json", None, "--force-reinstall"),
        ("manifest.json", lambda data: data.replace(b'"version": 2', b'"version": 1'), "gen-kernels wheel"),
    ],
    ids=["damaged", "missing", "another interface"],
)
def test_an_unusable_wheel_names_the_remedy(server, pattern, change, remedy):
    (path,) = server.library.glob(pattern)
    original = path.read_bytes()
    try:
        path.write_bytes(change(original)) if change else path.unlink()
        for result in (server.serve(check=False), server.run("gen-kernels", "verify", check=False)):
            assert result.returncode == 1 and remedy in result.stderr.splitlines()[-1]
    finally:
        path.write_bytes(original)


def test_verify_works_from_the_installed_package(server):
    import torch

    result = server.run("gen-kernels", "verify", check=False)
    if not torch.cuda.is_available():
        assert result.returncode == 1 and "sees no GPU" in result.stderr
    elif torch.cuda.get_device_capability() == (9, 0):
        assert result.returncode == 0 and "3 passed" in result.stdout
    else:
        assert result.returncode == 1 and "is for SM 90" in result.stderr


def test_the_real_worker_speaks_to_the_harness(library):
    verification = verify.Verification(library, ["append_kv_*"], 300, print)
    report = verification.run(verify.worker_command("cpu"), jobs=1)
    assert (report.card, report.counts) == ({"name": "CPU", "sm": 90}, {"passed": 1})


def test_the_wheel_is_the_published_part_of_the_library(wheel, library):
    assert re.fullmatch(r"attngen_kernels-[\d.]+\+sm90\.id\w+-py3-none-manylinux_2_\d+_\w+\.whl", wheel.name)
    files = {path.relative_to(library).as_posix() for path in library.rglob("*") if path.is_file()}
    published = {name for name in files if not name.startswith("work/")} | {"__init__.py"}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {f"attngen_kernels/{name}" for name in published}


def test_the_wheel_needs_the_attngen_that_it_fits_and_the_shim_s_dependency(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (archive.read(name) for name in archive.namelist() if name.endswith("/METADATA"))
    own, requirement = re.findall(r"Requires-Dist: (.*)", metadata.decode())
    assert own == f"attngen=={attngen.__version__}"
    assert f'"{requirement}"' in (ROOT / "pyproject.toml").read_text()


def test_packing_again_gives_the_same_bytes(wheel, library, tmp_path):
    result = gen_kernels("wheel", "--out", library, "-w", tmp_path / "new")
    assert Path(result.stdout.strip()).read_bytes() == wheel.read_bytes()


def test_no_wheel_is_left_of_a_library_that_is_too_large_damaged_or_absent(library, tmp_path):
    damaged = shutil.copytree(library, tmp_path / "damaged", ignore=shutil.ignore_patterns("work", "*_ffi-*"))
    for options, message in [
        ([library, "--max-size", 0.01], "--max-size is 0.01"),
        ([damaged], "is damaged"),
        ([tmp_path / "absent"], "Build one with gen-kernels"),
    ]:
        result = gen_kernels("wheel", "-w", tmp_path, "--out", *options)
        assert result.exit_code == 1 and message in result.stderr
    assert list(tmp_path.iterdir()) == [damaged]


def test_the_default_library_fits_the_budget(library_dir, tmp_path):
    result = gen_kernels("wheel", "--out", library_dir, "-w", tmp_path)
    assert Path(result.stdout.strip()).stat().st_size < 30e6


def test_the_tag_names_the_newest_glibc_that_the_binaries_ask_for(wheel, library):
    versions = run("readelf", "--version-info", *library.glob("lib/*.so")).stdout
    newest = max(17, *map(int, re.findall(r"Name: GLIBC_2\.(\d+)", versions)))
    assert f"-manylinux_2_{newest}_" in wheel.name


@pytest.mark.parametrize(
    ("needs", "platform"),
    [
        ("libc.so.6 GLIBC_2.2.5", "manylinux_2_17"),
        ("GLIBC_2.9 GLIBC_2.34 libgcc_s.so.1 GCC_4.2.0", "manylinux_2_34"),
        ("GLIBC_2.28 libstdc++.so.6 GLIBCXX_3.4.30", "linux"),
        ("GLIBC_2.28 GCC_12.0.0", "linux"),
        ("GLIBC_2.28 GLIBC_ABI_DT_RELR", "linux"),
    ],
)
def test_a_manylinux_tag_is_given_only_where_it_is_true(needs, platform):
    assert platform_tag.tag_for("x86_64", set(needs.split()))[0] == f"{platform}_x86_64"
