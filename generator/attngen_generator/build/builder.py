"""Builds a plan into an output folder, where a good library is only ever replaced by another."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from attngen_families import release
from attngen_families.errors import UserError
from attngen_families.release import Json
from attngen_generator import files
from attngen_generator.build import c_package, cmake, cubins, output, store
from attngen_generator.build.tools import Tools
from attngen_generator.console import console, counted
from attngen_generator.plan.manifest import describe_family, describe_kernel, load_manifest, sha256
from attngen_generator.plan.planner import Plan
from attngen_generator.render.sources import Sources, digest, render


@dataclass(frozen=True)
class Limits:
    jobs: int
    max_megabytes: float
    strict: bool  # a slow kernel is an error


def generate(plan: Plan, out: Path) -> Path:
    with output.locked(out) as work:
        files.mirror(render(plan).files, work / "sources")
    return work / "sources"


def build(plan: Plan, out: Path, tools: Tools, limits: Limits) -> None:
    sources = render(plan)
    manifest = _describe(plan, sources, tools)
    for_c = c_package.files(sources.files)
    output.refuse_foreign(out, for_c)  # before the wait, and again when publishing
    with output.locked(out) as work:
        with suppress(UserError):
            if (published := load_manifest(out))["id"] == manifest["id"]:
                manifest = published
        built = None if "library" in manifest else _compile(manifest, sources, work, tools, limits.jobs)
        _check(manifest, limits)
        output.publish(out, release.sealed(manifest), for_c, built)
    if built:
        console.print(f"Built {out} ({manifest['library']['bytes'] / 1e6:.1f} MB).")
    else:
        console.print(f"Nothing to compile: the library in {out} is up to date.")


def _describe(plan: Plan, sources: Sources, tools: Tools) -> Json:
    """The manifest, less what only compiling can tell."""
    description = {
        "version": release.FORMAT,
        "interface": release.interface(),
        "generator": release.__version__,
        "nvcc": ".".join(map(str, tools.nvcc.release)),
        "sms": plan.sms,
        "families": {name: describe_family(f) for name, f in plan.every_family.items()},
        "variants": {name: definition.stored for name, definition in plan.definitions.items()},
        "kernels": [
            describe_kernel(kernel, reached)
            for part in plan.families
            for kernel, reached in part.reached.items()
        ],
    }
    inputs = json.dumps(description), tools.kernel_settings, tools.host_settings
    return {"id": digest(*inputs, *sources.files.keys(), *sources.files.values()), **description}


def _compile(manifest: Json, sources: Sources, work: Path, tools: Tools, jobs: int) -> Path:
    """Completes the manifest, and returns the folder with the binaries that it names."""
    folder = work / "cubins" / digest(tools.kernel_settings)
    made = {kernel.name: folder / name for kernel, name in sources.cubins.items()}
    files.mirror(sources.files, work / "sources")
    at_hand = cubins.keep_only(folder.parent, made.values())
    with store.shelf(tools, work / "sources", sources.cubins.values()) as shelf:
        missing = sum(cubin not in at_hand and not shelf.holds(cubin.name) for cubin in made.values())
        console.print(
            f"Compiling {counted(missing, 'kernel')} with CUDA {manifest['nvcc']}, {jobs} at a time."
        )
        options = {"ATTNGEN_CUBIN_DIR": folder, "ATTNGEN_NAME_SUFFIX": f"-{manifest['id']}"}
        cmake.build(tools, work / "sources", work / "cmake", options, jobs, shelf.environment)

    for kernel, planned in zip(manifest["kernels"], sources.cubins, strict=True):
        cubins.check_fit(planned, made[kernel["name"]])
        used = cubins.resources(made[kernel["name"]])
        kernel.update(
            registers=cubins.main_entry(planned, made[kernel["name"]]).registers,
            shared_bytes=cubins.shared_bytes(planned, made[kernel["name"]]),
            spill_bytes=used.spill_bytes,
            stack_bytes=used.stack_bytes,
            serialized_wgmma=used.serialized_wgmma,
        )
    for role, name in output.BINARY_NAMES.items():
        path = f"lib/{name}-{manifest['id']}.so"
        built = work / "cmake" / path
        manifest[role] = {"path": path, "sha256": sha256(built), "bytes": built.stat().st_size}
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
