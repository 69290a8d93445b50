"""The store of cubins that output folders share, on toy families."""

import shutil

import pytest
from tests.support.generator_helpers import compiled_count, manifest_of


@pytest.fixture
def counting(toy):
    """An environment in which each run of nvcc is noted, and a function that counts them."""
    launcher, notes = toy.root / "note", toy.root / "notes"
    launcher.write_text(f'#!/bin/sh\necho >>"{notes}"\nsleep "${{PAUSE:-0}}"\nexec "$@"')
    launcher.chmod(0o755)
    notes.touch()
    return {"CMAKE_CUDA_COMPILER_LAUNCHER": str(launcher)}, lambda: len(notes.read_text())


def test_another_folder_compiles_only_what_is_new_and_holds_only_its_own(toy, counting):
    env, runs = counting
    toy.store = toy.root / 'a "store"; [of $mine'
    assert compiled_count(toy.build(env=env)) == runs() == 2
    first = manifest_of(toy.out)
    toy.out = toy.root / "second"
    assert compiled_count(toy.build(env=env)) == 0
    assert manifest_of(toy.out)["kernels"] == first["kernels"] and runs() == 2

    toy.set_spec("toy: {matrix: {dtype: [fp16, bf16]}}")
    assert compiled_count(toy.build(env=env)) == 1 and runs() == 3
    assert len(list(toy.out.glob("work/cubins/*/*.cubin"))) == 2 and len(toy.cubins()) == 3


def test_builds_that_race_in_different_folders_compile_once(toy, counting):
    env, runs = counting
    folders = [toy.root / name for name in "abc"]
    processes = [toy.start("--out", folder, env=env | {"PAUSE": "2"}) for folder in folders]
    logs = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0] * 3, logs
    assert runs() == 2


def test_a_damaged_entry_is_compiled_again_and_mended(toy, counting):
    env, runs = counting
    toy.build(env=env)
    good = manifest_of(toy.out)
    for count, (suffix, damage) in enumerate(
        [(".cubin", b"\x7fELF"), (".log", b""), (".sha256", b"\0;\xff"), (".sha256", None)], start=3
    ):
        (path,) = toy.store.glob(f"*/toy*{suffix}")
        whole = path.read_bytes()
        path.unlink() if damage is None else path.write_bytes(damage)
        shutil.rmtree(toy.out / "work/cubins")
        (toy.out / "manifest.json").unlink()
        assert compiled_count(toy.build(env=env)) == 1 and runs() == count
        assert manifest_of(toy.out) == good
        assert path.read_bytes() != damage and len(path.read_bytes()) >= len(whole) / 2


def test_line_information_leads_to_each_folder_s_own_sources(toy):
    for name in ("first", "second"):
        toy.out = toy.root / name
        assert compiled_count(toy.build("--only", "family=toy", env={"CUDAFLAGS": "-lineinfo"})) == 1


def test_the_cubins_used_longest_ago_go_first_and_no_other_file(toy):
    def build(dtype, width, megabytes=""):
        toy.set_spec(f"toy: {{matrix: {{dtype: {dtype}, width: {width}}}}}")
        return compiled_count(toy.build(env={"ATTNGEN_CUBIN_STORE_MB": str(megabytes)}))

    assert (build("bf16", 2), build("fp16", 2), build("bf16", 2)) == (1, 1, 0)
    (shelf,) = toy.store.iterdir()
    two_entries = sum(max(path.stat().st_size, 4096) for path in shelf.iterdir()) / 1e6
    like_ours = min(toy.cubins()).name
    mine = [toy.store / like_ours, toy.store / "mine" / like_ours, shelf / "mine" / like_ours]
    mine += [shelf / "mine-0123456789abcdef.cubin", shelf / f"{like_ours}.bak"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(100_000))

    assert build("bf16", 4, round(1.2 * two_entries, 6)) == 1
    assert {path.name.split("-")[0][-11:] for path in shelf.glob("toy*.cubin")} == {
        "bf16_width2",
        "bf16_width4",
    }
    assert build("fp16", 4, 0) == 1
    assert {path for path in toy.store.rglob("*") if path.is_file()} == set(mine)
    assert toy.dispatch(bf16=False, width=4)


def test_a_store_that_cannot_be_written_costs_only_a_warning(toy):
    toy.store.write_text("mine")
    result = toy.build()
    assert compiled_count(result) == 2 and f"cannot keep cubins in {toy.store}" in result.stderr
    assert toy.store.read_text() == "mine"


def test_the_default_store_lies_in_the_user_s_cache(toy):
    toy.store = toy.root / "cache/attngen/cubins"
    toy.build(env={"ATTNGEN_CUBIN_STORE": "", "XDG_CACHE_HOME": str(toy.root / "cache")})
    assert len(toy.cubins()) == 2


@pytest.mark.parametrize("size", ["1GB", "-1", "nan"])
def test_a_size_that_is_no_number_is_refused(toy, size):
    result = toy.build(env={"ATTNGEN_CUBIN_STORE_MB": size})
    assert result.returncode == 1 and "Give a number of megabytes" in result.stderr
