"""The header and the CMake package, used from a moved copy of a library folder."""

import json
import shutil
import sys

import pytest
from tests.support import c_example
from tests.support.c_example import run

PROJECT = """
cmake_minimum_required(VERSION 3.19)
project(user LANGUAGES {language})
find_package(attngen {version} CONFIG REQUIRED)
find_package(attngen CONFIG REQUIRED)
message(STATUS "SMs: ${{attngen_SMS}}.")
"""


@pytest.fixture
def moved(library_dir, tmp_path):
    return shutil.copytree(library_dir, tmp_path / "moved library", ignore=shutil.ignore_patterns("work"))


@pytest.fixture
def manifest(moved):
    return json.loads((moved / "manifest.json").read_text())


def configure(library, version="", language="NONE", more=""):
    source = library.parent
    (source / "CMakeLists.txt").write_text(PROJECT.format(version=version, language=language) + more)
    shutil.rmtree(source / "out", ignore_errors=True)
    return run("cmake", "-S", source, "-B", source / "out", f"-DCMAKE_PREFIX_PATH={library}")


def test_the_example_builds_and_plans(moved, manifest, tmp_path):
    program = c_example.build(moved, tmp_path / "out")
    result = run(program, "--plan", str(manifest["sms"][0]))
    assert result.returncode == 0, result.stdout
    families = {kernel["name"]: kernel["family"] for kernel in manifest["kernels"]}
    assert [families[line.split()[-1]] for line in result.stdout.splitlines()] == ["prefill", "decode"]
    refused = run(program, "--plan", "70")
    assert refused.returncode == 1 and "SM" in refused.stdout


def test_cpp_needs_neither_cuda_nor_python(moved, tmp_path):
    (tmp_path / "user.cpp").write_text(
        "#include <attngen.h>\n#include <cstdio>\n"
        "int main() { attngen_merge(nullptr, nullptr); std::puts(attngen_last_error()); }\n"
    )
    targets = "add_executable(user user.cpp)\ntarget_link_libraries(user attngen::attngen)\n"
    assert configure(moved, language="CXX", more=targets).returncode == 0
    assert run("cmake", "--build", tmp_path / "out").returncode == 0
    assert "must point to a struct" in run(tmp_path / "out/user").stdout
    needed = run("ldd", tmp_path / "out/user").stdout
    assert not any(name in needed for name in ("libcuda", "libpython", "libtorch", "libtvm"))


def test_the_package_has_a_version_and_lists_its_sms(moved, manifest):
    assert f"SMs: {';'.join(map(str, manifest['sms']))}." in configure(moved).stdout
    own = manifest["generator"]
    accepted = {
        f"{own} EXACT": True,
        "0.0.1": True,
        "999": False,
        "0.0.1...999": True,
        f"0.0.1...<{own}": False,
    }
    assert {version: configure(moved, version).returncode == 0 for version in accepted} == accepted


@pytest.mark.parametrize("part", ["manifest", "library"])
def test_a_damaged_library_is_not_found(moved, manifest, part):
    (moved / ("manifest.json" if part == "manifest" else manifest[part]["path"])).write_text("{")
    result = configure(moved)
    assert result.returncode and "Run gen-kernels again" in " ".join(result.stdout.split())


def test_gen_kernels_prints_the_folder(moved, monkeypatch):
    monkeypatch.setenv("ATTNGEN_LIBRARY", str(moved))
    assert run(sys.executable, "-m", "attngen_generator", "path").stdout == f"{moved}\n"
    (moved / "manifest.json").unlink()
    assert "There is no library in" in run(sys.executable, "-m", "attngen_generator", "path").stdout
