"""The command removes and overwrites only what it made, and says why when it cannot write."""

import json
import resource
import shutil
from pathlib import Path

import pytest
from tests.support.generator_helpers import compiled_count, gen_kernels, manifest_of

from attngen_families.errors import UserError
from attngen_generator.build import record
from attngen_generator.plan.manifest import load_manifest

ANOTHER_SPEC = "toy: {matrix: {dtype: fp16}}"


def put(folder, *names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {folder / name: text for name in names}


def contents(paths):
    return {path: path.read_text() for path in paths if path.is_file()}


def is_refused(result, name):
    return result.returncode == 1 and f"{name} was not made by gen-kernels" in result.stderr


@pytest.mark.parametrize("options", [[], ["--generate-only"]])
@pytest.mark.parametrize("text", ['{"name": "my app", "version": 1, "id": "7"}', "[1]", "// not JSON", ""])
def test_another_program_s_manifest_is_left_alone(toy, text, options):
    mine = put(toy.out, "manifest.json", text=text) | put(toy.out, "lib/libattngen-backup.so")
    assert is_refused(toy.build(*options), "manifest.json")
    assert contents(toy.out.rglob("*")) == mine


@pytest.mark.parametrize(
    "name", ["manifest.json", "include/attngen.h", "lib/cmake/attngen/attngen-config.cmake"]
)
def test_generating_sources_gives_no_right_to_the_rest_of_the_folder(toy, name):
    assert toy.build("--generate-only").returncode == 0
    mine = put(toy.out, name)
    assert is_refused(toy.build(), name)
    assert contents(mine) == mine


def test_a_folder_with_other_work_in_it_is_left_alone(toy):
    mine = put(toy.out, "work/sources/notes.txt")
    assert is_refused(toy.build(), "work")
    assert contents(toy.out.rglob("*")) == mine


def test_new_sources_replace_the_last_ones_and_nothing_else(toy):
    sources = Path(toy.build("--generate-only").stdout.strip())
    mine = put(sources, "notes.txt", "build/CMakeCache.txt", "generated/kernels/mine.cu")
    mine |= put(toy.root, "my_table.h")
    (sources / "host/table/table.h").unlink()
    (sources / "host/table/table.h").symlink_to(toy.root / "my_table.h")
    toy.set_spec(ANOTHER_SPEC)
    assert toy.build("--generate-only").returncode == 0
    assert contents(mine) == mine
    assert {path.stem for path in sources.glob("generated/kernels/*")} == {
        "mine",
        "toy_sm90_portable_fp16_width2",
    }

    mine = put(sources, "generated/kernels/blank_sm90_portable.cu")
    toy.set_spec("blank: {matrix: {}}")
    assert is_refused(toy.build("--generate-only"), "blank_sm90_portable.cu")
    assert contents(mine) == mine


def test_a_rebuild_removes_its_own_library_and_nothing_else(built):
    before = manifest_of(built.out)
    record.update(built.out / record.name_in(before), "B200", {"a": (1.0, 2.0)})
    mine = put(
        built.out,
        "lib/libattngen-backup.so",
        "lib/libattngen-backup.so.verified",
        "lib/libattngen-0123456789abcdef.so",
        "lib/.libattngen-notes.partial",
        ".manifest.json.partial",
        "include/attngen/mine.h",
        "work/notes.txt",
        "work/cubins/mine/notes.partial",
        "work/cmake/notes.txt",
        "work/cmake/lib/mine.so",
    )
    built.set_spec(ANOTHER_SPEC)
    assert compiled_count(built.build()) == 1
    assert contents(mine) == mine
    assert not list(built.out.rglob(f"*{before['id']}*"))

    mine = put(built.out, "manifest.json", text=json.dumps({"uses": manifest_of(built.out)["library"]}))
    assert is_refused(built.build(), "manifest.json")
    assert contents(mine) == mine


def as_a_copy(out):
    shutil.rmtree(out / "work")


def as_release_0_1_left_it(out):
    (out / "work/made-by-gen-kernels").write_text("")
    (out / "work/sources/.made-by-gen-kernels").unlink()
    (out / "work/sources/host/table/table.h").write_text("// of that release")
    kept = {key: value for key, value in manifest_of(out).items() if key not in ("interface", "checksum")}
    (out / "manifest.json").write_text(json.dumps(kept | {"version": 1, "generator": "0.1.0"}, indent=1))


@pytest.mark.parametrize("change", [as_a_copy, as_release_0_1_left_it])
def test_a_library_without_a_ledger_is_rebuilt(built, change):
    change(built.out)
    (built.out / "include/attngen.h").write_text("// of that release")
    built.set_spec(ANOTHER_SPEC)
    assert compiled_count(built.build()) == 1
    assert built.dispatch(bf16=False) and len(list(built.out.glob("lib/*.so"))) == 2
    assert (built.out / "include/attngen.h").read_text() == (
        built.root / "templates/include/attngen.h"
    ).read_text()


def test_a_manifest_that_lacks_keys_is_damaged_and_a_rebuild_mends_it(built):
    good = manifest_of(built.out)
    texts = [json.dumps({k: v for k, v in good.items() if k != lost}) for lost in good]
    texts += [json.dumps(good | {"kernels": [{}]}), json.dumps(good | {"sms": "90"}), "", "{}", "\0" * 99]
    for text in texts:
        (built.out / "manifest.json").write_text(text)
        for command in ("explain", "verify", "wheel"):
            result = gen_kernels(command, "--out", built.out)
            assert result.exit_code == 1 and "is damaged" in result.stderr

    lost = ("id", "sms", "families", "kernels")
    for text in (json.dumps({k: v for k, v in good.items() if k not in lost}), ""):
        (built.out / "manifest.json").write_text(text)
        assert compiled_count(built.build()) == 0
        assert load_manifest(built.out) == good


def test_a_wheel_replaces_only_a_wheel_of_ours(built):
    def pack():
        return gen_kernels("wheel", "--out", built.out, "-w", built.root)

    wheel = Path(pack().stdout.strip())
    assert pack().exit_code == 0
    wheel.write_text("mine")
    assert "was not made by gen-kernels" in pack().stderr and wheel.read_text() == "mine"


@pytest.mark.parametrize("text", ["mine", "attngen verified 2\tlibattngen-1.so\n"])
def test_only_a_record_is_replaced_or_removed(tmp_path, text):
    (path,) = put(tmp_path, "libattngen-1.so.verified", text=text)
    with pytest.raises(UserError, match="is not a record that this attngen wrote"):
        record.update(path, "B200", {"a": (1.0, 2.0)})
    record.remove(path)
    assert path.read_text() == text


@pytest.mark.parametrize("command", [["build"], ["build", "--generate-only"], ["tune", "--build-only"]])
@pytest.mark.parametrize(
    "name", ["half[open", "half]shut", 'a"b', "a`b", "<a>", "a\tb", "a\udcffb"], ids=ascii
)
def test_a_folder_that_cmake_cannot_take_is_refused_in_one_line(tmp_path, command, name):
    part = "--only", "family=decode", "dtype=bf16", "head_dim=64"
    result = gen_kernels(*command, "--sm", 90, *part, "--out", tmp_path / name)
    assert result.exit_code == 1 and result.stderr.splitlines()[-1].startswith("Error: CMake cannot build in")
    assert not list(tmp_path.iterdir())


def test_a_write_that_fails_names_its_file(toy):
    with toy.start(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))) as process:
        message = process.communicate()[1].splitlines()[-1]
    assert message.startswith(f"Error: {toy.out}/work/sources/") and message.endswith(": File too large.")
    assert compiled_count(toy.build()) == 2


def test_a_compiler_that_finds_the_disk_full_gives_that_as_the_cause(toy):
    (launcher,) = put(toy.root, "full", text="#!/bin/sh\necho 'fatal: No space left on device'\nexit 1")
    launcher.chmod(0o755)
    result = toy.build(env={"CMAKE_CUDA_COMPILER_LAUNCHER": str(launcher)})
    assert result.stderr.splitlines()[-1].startswith(f"Error: No space left on device, in {toy.out}/work")
