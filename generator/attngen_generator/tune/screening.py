"""Compiles candidates one by one, so that one which the compiler refuses costs no other its place."""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path

from attngen_generator.build import cubins, store
from attngen_generator.build.tools import Tools
from attngen_generator.console import console, counted, progress
from attngen_generator.files import mirror
from attngen_generator.plan.kernel import Kernel
from attngen_generator.plan.planner import Plan
from attngen_generator.plan.retiling import with_kernels
from attngen_generator.render.sources import digest, render


def abreast(lists: Sequence[Sequence[Kernel]]) -> Iterator[list[Kernel]]:
    """The first of each list, then the second, and so on: what one library can hold at once."""
    return ([kernel for kernel in kernels if kernel] for kernels in zip_longest(*lists))


def screen(
    plan: Plan, alternatives: Sequence[Sequence[Kernel]], work: Path, tools: Tools, jobs: int
) -> dict[Kernel, str]:
    """Why each is not worth timing, if so. Their cubins reach the libraries through the store."""
    folder = work / "candidates" / digest(tools.kernel_settings)
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, bytes] = {}
    made: dict[Kernel, Path] = {}
    for kernels in abreast(alternatives):
        sources = render(with_kernels(plan, kernels))
        files |= sources.files
        for kernel in kernels:
            made[kernel] = folder / sources.cubins[kernel]
            files[_source_of(made[kernel])] = sources.files[f"generated/kernels/{kernel.name}.cu"]
    mirror(files, work / "sources")
    cubins.keep_only(folder.parent, made.values())

    console.print(f"Compiling {counted(len(made), 'candidate')}, {jobs} at a time.")
    faults: dict[Kernel, str] = {}
    with (
        store.shelf(tools, work / "sources", (cubin.name for cubin in made.values())) as shelf,
        ThreadPoolExecutor(jobs) as pool,
        progress() as show,
    ):
        found = pool.map(lambda k: _compile(k, made[k], work / "sources", tools, shelf), made)
        for kernel, fault in zip(made, found, strict=True):
            faults[kernel] = fault
            show(len(faults), len(made), kernel.name)
    return faults


def _source_of(cubin: Path) -> str:
    return f"generated/kernels/{cubin.stem}.cu"


def _compile(kernel: Kernel, cubin: Path, sources: Path, tools: Tools, shelf: store.Shelf) -> str:
    definitions = {
        "LAUNCHER": os.environ.get("CMAKE_CUDA_COMPILER_LAUNCHER", ""),
        "NVCC": tools.nvcc.path,
        "RELEASE": ".".join(map(str, tools.nvcc.release)),
        "FLAGS": tools.nvcc_flags,
        "SOURCE": _source_of(cubin),
        "ARCH": kernel.arch,
        "CUBIN": cubin,
    }
    result = subprocess.run(
        [
            tools.cmake,
            *(f"-D{name}={value}" for name, value in definitions.items()),
            "-P",
            "compile_kernel.cmake",
        ],
        cwd=sources,
        env=shelf.environment,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode:
        error = re.search(r".*\b(error|fatal)\b.*|$", result.stderr, re.IGNORECASE)
        return f"does not compile: {error[0].strip() if error else ''}"
    if misfit := cubins.misfit(kernel, cubin):
        return misfit
    used = cubins.resources(cubin)
    if used.spill_bytes:
        return f"spills {used.spill_bytes} bytes"
    return "has serialised wgmma" if used.serialized_wgmma else ""
