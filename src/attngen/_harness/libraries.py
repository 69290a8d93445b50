"""Lets one process use several libraries in turn. Their binaries have different names, and stay loaded."""

import functools
import json
import os
from pathlib import Path

from attngen._core.library import switch
from attngen._core.verifying.verdicts import Kernel


def use(library: str, name: str) -> Kernel:
    """Sends all calls to the library from now on, and returns its entry for this kernel."""
    os.environ["ATTNGEN_LIBRARY"] = library
    switch()
    return _kernels(library)[name]


@functools.cache
def _kernels(library: str) -> dict[str, Kernel]:
    manifest = json.loads(Path(library, "manifest.json").read_bytes())
    return {kernel["name"]: kernel for kernel in manifest["kernels"]}
