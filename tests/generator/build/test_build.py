"""Building, rebuilding and surviving accidents, on toy families."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess

import psutil
import pytest
import tvm_ffi
from tests.support.generator_helpers import compiled_count, manifest_of

from attngen_generator.build import cubins, tools
from attngen_generator.plan.manifest import load_manifest

GENERAL = "toy_sm90_portable_bf16_width2"


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def test_a_build_reports_its_counts_first_and_records_resources(toy):
    lines = toy.build().stderr.splitlines()
    assert lines[0] == "2 variants for SM 90 in 2 kernels (blank 1, toy 1)."
    assert lines[1].startswith("Compiling 2 kernels")
    assert lines[2].startswith("[1/")

    kernel = load_manifest(toy.out)["kernels"][1]
    assert (kernel["name"], kernel["shared_bytes"], kernel["spill_bytes"]) == (GENERAL, 128, 0)
    assert 0 < kernel["registers"] <= 64

    library = toy.library()
    (cubin,) = toy.out.glob(f"work/cubins/*/{GENERAL}-*.cubin")
    embedded = library.attngen_toy_cubin(library.attngen_toy_kernel(True, 2, False, 90))
    assert ctypes.string_at(embedded, cubin.stat().st_size) == cubin.read_bytes()
    assert GENERAL.encode() in cubin.read_bytes()


def test_only_what_is_new_compiles(built):
    first = built.cubins()
    assert compiled_count(built.build()) == 0

    built.set_spec("toy: [{matrix: {dtype: bf16}}, {matrix: {dtype: fp16}}]", "blank: {matrix: {}}")
    assert compiled_count(built.build()) == 1
    second = built.cubins()
    assert first.items() < second.items() and len(second) == 3
    assert built.dispatch(bf16=False) == "toy_sm90_portable_fp16_width2"

    built.set_spec("toy: {matrix: {dtype: fp16}}")
    assert compiled_count(built.build()) == 0
    assert built.dispatch(bf16=True) is None
    assert GENERAL.encode() not in (built.out / manifest_of(built.out)["library"]["path"]).read_bytes()
    assert len([path for path in (built.out / "lib").iterdir() if path.is_file()]) == 2

    built.set_spec("toy: {matrix: {dtype: bf16}}", "blank: {matrix: {}}")
    assert compiled_count(built.build()) == 0
    assert built.cubins() == second


def test_rebuilds_go_by_content_and_not_by_time(built):
    header = built.root / "templates/toy/factor.h"
    header.touch()
    assert compiled_count(built.build()) == 0

    header.write_text(header.read_text().replace("2", "3"))
    os.utime(header, (0, 0))
    assert compiled_count(built.build()) == 1  # blank does not include it
    assert built.library().attngen_toy_factor() == 3
    assert len({path.read_bytes() for path in built.cubins() if GENERAL in path.name}) == 2

    assert compiled_count(built.build(env={"NVCC_APPEND_FLAGS": "-lineinfo"})) == 2
    assert any(b".debug_line" in path.read_bytes() for path in built.cubins())


def test_a_host_flag_takes_effect(built):
    result = built.build(env={"CXXFLAGS": "-include no_such_header.h"})
    assert result.returncode == 1 and "no_such_header.h" in result.stderr


def test_the_typed_lookup_follows_the_plan(toy):
    toy.set_spec("toy: {matrix: {dtype: bf16, negate: [no, yes]}, specialize: [{negate: yes}]}")
    assert compiled_count(toy.build("--sm", "80,86")) == 6
    assert toy.dispatch(negate=False) == GENERAL
    assert toy.dispatch(negate=True) == f"{GENERAL}_negate"
    assert toy.dispatch(width=4) is None
    assert toy.dispatch(width=3) is None  # not a value of the axis at all
    cubin_sms = {sm: (toy.dispatch(sm=sm) or "_").split("_")[1] for sm in (75, 80, 86, 89, 100)}
    assert cubin_sms == {75: "", 80: "sm80", 86: "sm86", 89: "sm86", 100: ""}


def test_a_failed_build_shows_the_template_and_keeps_the_library(built):
    before = manifest_of(built.out)
    (built.root / "templates/toy/factor.h").write_text("not C++")
    result = built.build()
    assert result.returncode == 1
    assert "toy/factor.h" in result.stderr and "Traceback" not in result.stderr
    assert load_manifest(built.out) == before


def test_spills_warn_and_limits_refuse(built):
    before = manifest_of(built.out)
    built.set_spec("toy: {matrix: {dtype: bf16, width: 200}}")
    for limit, message in [("--strict", "--strict refuses"), ("--max-size=0.01", "--max-size is 0.01")]:
        result = built.build(limit)
        assert result.returncode == 1 and message in result.stderr
        assert load_manifest(built.out) == before

    result = built.build()
    assert result.returncode == 0 and "Warning: toy_sm90_portable_bf16_width200 spills" in result.stderr
    assert manifest_of(built.out)["kernels"][0]["spill_bytes"] > 0
    assert built.build("--strict").returncode == 1  # also with nothing to compile


def test_the_report_gives_the_worst_entry_point():
    report = """
        ptxas info : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to x
            16 bytes stack frame, 8 bytes spill stores, 12 bytes spill loads
        ptxas info : Used 40 registers, used 1 barriers, 256 bytes smem
            0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
        ptxas info : Used 168 registers, used 16 barriers"""
    assert cubins.parse_report(report) == cubins.Resources(168, 256, 12, 16, serialized_wgmma=True)


def test_racing_builds_compile_once(toy):
    processes = [toy.start() for _ in range(8)]
    logs = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 8
    assert sum("Compiling" in log for log in logs) == 1
    assert toy.dispatch() == GENERAL


@pytest.mark.parametrize("whole_tree", [False, True])
def test_a_killed_build_leaves_the_old_library_and_no_lock(built, whole_tree):
    before = manifest_of(built.out)
    built.set_spec("toy: {matrix: {dtype: [fp16, bf16], width: [2, 4]}}")
    with built.start("-j1") as process:
        next(line for line in process.stderr if line.startswith("[1/"))
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for child in children if whole_tree else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    assert load_manifest(built.out) == before

    assert compiled_count(built.build()) <= 3
    assert built.dispatch(bf16=False, width=4) == "toy_sm90_portable_fp16_width4"


def test_an_interrupted_build_ends_quietly(toy):
    # A shell has its background jobs ignore SIGINT, and the build would inherit that.
    with toy.start("-j1", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        next(line for line in process.stderr if line.startswith("[1/"))
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == "Aborted!"
    assert not (toy.out / "manifest.json").exists()
    assert toy.build().returncode == 0


def test_damage_anywhere_is_mended(built):
    good = manifest_of(built.out)
    library = built.out / good["library"]["path"]
    for pattern in [
        "manifest.json",
        "work/cubins/*/toy*.cubin",
        "work/cubins/*/toy*.log",
        "work/sources/host/table/table.h",
        "work/cmake/**/api.cpp.o",
    ]:
        (path,) = built.out.glob(pattern)
        truncate(path)
        truncate(library)
        assert compiled_count(built.build()) == 0
        assert load_manifest(built.out) == good


def test_libraries_load_from_copies_and_side_by_side(built, tmp_path):
    def load_a_copy(name):
        copy = shutil.copytree(built.out, tmp_path / name, ignore=shutil.ignore_patterns("work"))
        return tvm_ffi.load_module(str(copy / load_manifest(copy)["binding"]["path"]))

    two = load_a_copy("two")
    built.build("--only", "family=toy")
    one = load_a_copy("one")
    assert (two.kernel_count(), one.kernel_count()) == (2, 1)


def test_odd_folder_names_work(toy):
    toy.out = toy.root / "my builds, (été) [1] R&D"
    assert compiled_count(toy.build()) == 2


def test_generated_sources_build_inside_another_cmake_project(toy):
    sources = toy.build("--generate-only", "--nvcc", "none is needed").stdout.strip()
    assert not toy.cubins()
    app = toy.root / "app"
    app.mkdir()
    (app / "main.cpp").write_text(
        '#include <attngen.h>\nextern "C" int attngen_toy_kernel_count();\n'
        "int main() { return attngen_toy_kernel_count(); }"
    )
    (app / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.25)\nproject(app CXX)\nadd_subdirectory({sources} attngen)\n"
        "add_executable(app main.cpp)\ntarget_link_libraries(app attngen)"
    )
    found = tools.find(None, [90])
    options = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={found.ninja}", f"-DATTNGEN_NVCC={found.nvcc.path}"]
    subprocess.run([found.cmake, "-S", app, "-B", app / "out", *options], check=True)
    subprocess.run([found.cmake, "--build", app / "out"], check=True)
    assert subprocess.run([app / "out/app"]).returncode == 2
    assert not toy.store.exists()


@pytest.mark.skipif(not shutil.which("ccache"), reason="ccache is not installed")
def test_ccache_serves_another_folder_host_code_kernels_and_their_reports(toy, monkeypatch):
    monkeypatch.delenv("CCACHE_BASEDIR", raising=False)
    launchers = dict.fromkeys(["CMAKE_CUDA_COMPILER_LAUNCHER", "CMAKE_CXX_COMPILER_LAUNCHER"], "ccache")
    env = {**launchers, "CCACHE_DIR": str(toy.root / "ccache"), "CCACHE_STATSLOG": str(toy.root / "stats")}
    toy.build(env=env)
    first = manifest_of(toy.out)
    toy.out = toy.root / "a/deeper/folder"
    shutil.rmtree(toy.store)
    (toy.root / "stats").unlink()
    assert compiled_count(toy.build(env=env)) == 2
    assert manifest_of(toy.out) == first
    stats = (toy.root / "stats").read_text()
    assert f"{GENERAL}.cu\ndirect_cache_hit" in stats and "api.cpp\ndirect_cache_hit" in stats
