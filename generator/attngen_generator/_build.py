"""Builds a plan into an output folder, where a good library is only ever replaced by another.

manifest.json, lib/ and include/ are the library. work/ holds the sources, the cubins and CMake's files.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from attngen_generator import _c_package, _cmake, _cubins, _files, _manifest, _record, _sources
from attngen_generator._console import console, counted
from attngen_generator._errors import UserError
from attngen_generator._manifest import Json
from attngen_generator._plan import Plan
from attngen_generator._tools import Tools
from attngen_generator._version import __version__

_MARKER = "made-by-gen-kernels"
_BINARY_NAMES = {"library": "libattngen", "binding": "libattngen_ffi"}


@dataclass(frozen=True)
class Limits:
    jobs: int
    max_megabytes: float
    strict: bool  # a slow kernel is an error


def generate(plan: Plan, out: Path) -> Path:
    with _locked(out) as work:
        _files.mirror(_sources.render(plan).files, work / "sources")
    return work / "sources"


def build(plan: Plan, out: Path, tools: Tools, limits: Limits) -> None:
    sources = _sources.render(plan)
    manifest = _describe(plan, sources, tools)
    with _locked(out) as work:
        with suppress(UserError):
            if (published := _manifest.read(out)).get("id") == manifest["id"]:
                manifest = published
        if "library" in manifest:
            _check(manifest, limits)
            _c_package.publish(sources.files, out)
            console.print(f"Nothing to compile: the library in {out} is up to date.")
            return
        binaries = _compile(manifest, sources, work, tools, limits.jobs)
        _check(manifest, limits)
        _c_package.publish(sources.files, out)
        _publish(manifest, binaries, out)
    console.print(f"Built {out} ({manifest['library']['bytes'] / 1e6:.1f} MB).")


@contextmanager
def _locked(out: Path) -> Iterator[Path]:
    """Yields the work folder. The system drops the lock when its holder dies."""
    work = out.resolve() / "work"
    if set('"\\;$#|\n').intersection(str(work)):
        raise UserError(f'CMake cannot build in {work}. Give --out a path with none of " \\ ; $ # |')
    _refuse_foreign(out, work)
    work.mkdir(parents=True, exist_ok=True)
    (work / _MARKER).touch()
    lock = FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        console.print(f"Waiting for another build in {out}.")
        lock.acquire()
    try:
        yield work
    finally:
        lock.release()


def _refuse_foreign(out: Path, work: Path) -> None:
    """A build overwrites and deletes files under these names, so they must not be someone else's."""
    manifest = out / _manifest.FILE_NAME
    foreign = [manifest] if manifest.exists() and not any(out.glob("lib/libattngen*")) else []
    foreign += [work] if any(work.glob("*")) else []
    # Looked for last, since a racing build makes the marker before all else.
    if foreign and not (work / _MARKER).exists():
        raise UserError(f"{foreign[0]} was not made by gen-kernels. Give --out another folder.")


def _describe(plan: Plan, sources: _sources.Sources, tools: Tools) -> Json:
    """The manifest, less what only compiling can tell."""
    description = {
        "version": _manifest.VERSION,
        "generator": __version__,
        "nvcc": ".".join(map(str, tools.nvcc.release)),
        "sms": plan.sms,
        "families": {
            name: {"axes": {axis.name: axis.values for axis in family.listed_axes}}
            for name, family in plan.every_family.items()
        },
        "variants": {name: definition.stored for name, definition in plan.definitions.items()},
        "kernels": [
            _manifest.describe_kernel(kernel, reached)
            for part in plan.families
            for kernel, reached in part.reached.items()
        ],
    }
    inputs = json.dumps(description), tools.kernel_settings, tools.host_settings
    return {"id": _sources.digest(*inputs, *sources.files.keys(), *sources.files.values()), **description}


def _compile(manifest: Json, sources: _sources.Sources, work: Path, tools: Tools, jobs: int) -> Path:
    """Completes the manifest, and returns the folder with the binaries that it names."""
    store = work / "cubins" / _sources.digest(tools.kernel_settings)
    cubins = {kernel.name: store / name for kernel, name in sources.cubins.items()}
    _files.mirror(sources.files, work / "sources")
    _cubins.prune(store.parent, set(cubins.values()))
    _cubins.discard_damaged(cubins.values())
    missing = sum(not cubin.exists() for cubin in cubins.values())
    console.print(f"Compiling {counted(missing, 'kernel')} with CUDA {manifest['nvcc']}, {jobs} at a time.")
    options = {"ATTNGEN_CUBIN_DIR": store, "ATTNGEN_NAME_SUFFIX": f"-{manifest['id']}"}
    _cmake.build(tools, work / "sources", work / "cmake", options, jobs)

    for kernel, planned in zip(manifest["kernels"], sources.cubins, strict=True):
        _cubins.check_fit(planned, cubins[kernel["name"]])
        used = _cubins.resources(cubins[kernel["name"]])
        kernel.update(
            registers=used.registers,
            shared_bytes=_cubins.shared_bytes(planned, cubins[kernel["name"]]),
            spill_bytes=used.spill_bytes,
            stack_bytes=used.stack_bytes,
            serialized_wgmma=used.serialized_wgmma,
        )
    for role, name in _BINARY_NAMES.items():
        path = f"lib/{name}-{manifest['id']}.so"
        built = work / "cmake" / path
        manifest[role] = {"path": path, "sha256": _manifest.sha256(built), "bytes": built.stat().st_size}
    return work / "cmake"


def _check(manifest: Json, limits: Limits) -> None:
    faults = [
        *(f"{k['name']} spills {k['spill_bytes']} bytes" for k in manifest["kernels"] if k["spill_bytes"]),
        *(f"{k['name']} has serialised wgmma" for k in manifest["kernels"] if k["serialized_wgmma"]),
    ]
    for fault in faults:
        console.print(f"Warning: {fault}.")
    if faults and limits.strict:
        raise UserError("--strict refuses the kernels above. Try smaller tiles, or another release of CUDA.")
    megabytes = manifest["library"]["bytes"] / 1e6
    if megabytes > limits.max_megabytes:
        raise UserError(
            f"The library takes {megabytes:.1f} MB, and --max-size is {limits.max_megabytes:g}. "
            "Raise it, specialise less, or build a part with --sm or --only."
        )


def _publish(manifest: Json, binaries: Path, out: Path) -> None:
    """New binaries have new names, so replacing the manifest switches to both at once."""
    (out / "lib").mkdir(exist_ok=True)
    paths = [manifest[role]["path"] for role in _BINARY_NAMES]
    for path in paths:
        _files.write_atomically(out / path, (binaries / path).read_bytes(), mode=0o777)
    _files.write_atomically(out / _manifest.FILE_NAME, json.dumps(manifest, indent=1).encode())
    for name in _BINARY_NAMES.values():
        for pattern in (f"lib/{name}-*.so", f"lib/{name}-*.so{_record.SUFFIX}", f"lib/.{name}-*.partial"):
            for old in set(out.glob(pattern)) - {out / path for path in (*paths, _record.name_in(manifest))}:
                old.unlink()
