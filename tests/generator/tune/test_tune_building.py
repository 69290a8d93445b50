"""The build step of gen-kernels tune, on a toy family whose tiles decide how it compiles."""

import shutil
import subprocess
import sys

import pytest
from tests.support.generator_helpers import ToyProject, compiled_count, manifest_of

from attngen_generator.spec import tuning_table
from attngen_generator.tune import study

FAMILY = """
from attngen_families.common import DTYPE
from attngen_families.family import Backend, Family

BACKEND = Backend(
    "portable",
    sms=(90,),
    tile_table="dial.yaml",
    tile_fields=("depth",),
    tile_choices=lambda *_: {"depth": (1, 2, 3, 4, 100, 300)},
    derive=lambda tiles, _: {"threads": 1024, "blocks_per_sm": 1, "shared_bytes": 1024 * tiles["depth"]},
)
FAMILY = Family(name="dial", template="dial/kernel.cu.j2", axes=(DTYPE,), backends=(BACKEND,))
"""
KERNEL = """
constexpr int kDepth = {{ tiles.depth }};
static_assert(kDepth != {{ 2 if fixed.dtype == "bf16" else 3 }}, "an unlucky depth");
extern "C" __global__ void __launch_bounds__(1024) {{ name }}(volatile float* x) {
  float held[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) held[i] = x[i + threadIdx.x];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) x[i + threadIdx.x] = held[kDepth - 1 - i];
}
"""
BF16 = "dial_sm90_portable_bf16"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = ToyProject(tmp_path_factory.mktemp("tune"))
    for name, text in {
        "families/attngen_families/toys/dial.py": FAMILY,
        "templates/dial/kernel.cu.j2": KERNEL,
        "specs/tiles/dial.yaml": "version: 1\ntiles: {when: {sm: 90}, depth: 1}",
    }.items():
        (project.root / name).parent.mkdir(exist_ok=True)
        (project.root / name).write_text(text)
    project.set_spec("dial: {matrix: {dtype: [fp16, bf16]}}", "blank: {matrix: {}}")
    return project


def tune(project, out, *options):
    command = [sys.executable, "-m", "attngen_generator", "tune", "--build-only", "--sm", "90", "--out", out]
    return subprocess.run([*command, *options], env=project.environment(), capture_output=True, text=True)


def test_sound_candidates_share_libraries_in_a_folder_that_can_move(project, tmp_path, monkeypatch):
    project.lend_interface(monkeypatch)
    result = tune(project, tmp_path / "built")
    assert result.returncode == 0, result.stderr
    shutil.rmtree(tmp_path / "built/work")
    moved = (tmp_path / "built").rename(tmp_path / "moved")

    built = study.read(moved)
    assert len(built.libraries) == 3  # the incumbents, and two candidates of each kernel
    subject = next(subject for subject in built.subjects if subject.name == BF16)
    faults = {candidate.fields["depth"]: candidate.fault for candidate in subject.candidates}
    assert list(faults) == [2, 3, 4, 100]  # 300 does not fit
    assert "an unlucky depth" in faults[2] and "spills" in faults[100]
    assert [candidate.fields["depth"] for candidate in subject.built] == [3, 4]
    for subject in built.subjects:
        for candidate in (subject.incumbent, *subject.built):
            kernels = manifest_of(moved / study.LIBRARIES / candidate.library)["kernels"]
            depths = {kernel["name"]: kernel["tiles"]["depth"] for kernel in kernels}
            assert depths[subject.name] == candidate.fields["depth"]


def test_a_folder_with_other_files_is_left_alone(project, tmp_path):
    (tmp_path / "libraries").mkdir()
    assert "was not made by gen-kernels tune" in tune(project, tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["libraries"]


def test_a_second_study_removes_the_first_one_s_libraries_and_nothing_else(project, tmp_path):
    assert tune(project, tmp_path, "--only", "dtype=bf16", "--candidates", "1").returncode == 0
    (first,) = (tmp_path / study.LIBRARIES).iterdir()
    mine = [first / "notes.txt", first.with_name("mine") / "manifest.json", first.with_name("notes.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert tune(project, tmp_path, "--only", "dtype=fp16", "--candidates", "1").returncode == 0
    assert all(path.read_text() == "mine" for path in mine) and list(first.iterdir()) == mine[:1]

    (tmp_path / study.FILE_NAME).write_text('{"mine": 1}')
    assert "study.json was not made by gen-kernels" in tune(project, tmp_path).stderr


def test_a_library_follows_its_table(project, tmp_path, monkeypatch):
    monkeypatch.setattr(project, "store", tmp_path / "store")  # the other tests' has every candidate

    def build(rows):
        tuning_table.write(rows, tmp_path / "tuning.yaml")
        count = compiled_count(project.build("--tuning", tmp_path / "tuning.yaml"))
        return count, manifest_of(project.out)["id"]

    _, untuned = build({})
    count, tuned = build({BF16: tuning_table.Row({"depth": 4})})
    assert count == 1 and tuned != untuned
    assert build({BF16: tuning_table.Row({"depth": 4}, "a note changes nothing")}) == (0, tuned)
    assert build({}) == (0, untuned)
