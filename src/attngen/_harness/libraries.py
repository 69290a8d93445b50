"""Lets one process use several libraries in turn. Their binaries have different names, and stay loaded."""

import functools
import json
import os
from pathlib import Path

from attngen._core import library as _library
from attngen._core.old_operation import Operation
from attngen._core.verifying.verdicts import Kernel
from attngen._families.attention import operation as _attention_operation


def use(library: str, name: str) -> Kernel:
    """Sends attention calls to the library from now on, and returns its entry for this kernel."""
    os.environ["ATTNGEN_LIBRARY"] = library
    _library.load.cache_clear()
    _library.function.cache_clear()
    for operation in vars(_attention_operation).values():
        if isinstance(operation, Operation):
            operation._function = None
    return _kernels(library)[name]


@functools.cache
def _kernels(library: str) -> dict[str, Kernel]:
    manifest = json.loads(Path(library, "manifest.json").read_bytes())
    return {kernel["name"]: kernel for kernel in manifest["kernels"]}
