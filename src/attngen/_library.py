"""Finds, verifies and loads the built library, at the first call that needs it. Nothing is compiled here."""

import functools
import hashlib
import importlib.util
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from attngen._errors import NoKernelError, Reported

_MANIFEST_VERSION = 1
_PREBUILT_PACKAGE = "attngen_kernels"
_REPLACE_THE_WHEEL = (
    "This library is the installed attngen-kernels, which comes before any that you build. After a build, "
    "install the result of `gen-kernels wheel` in its place, or uninstall it."
)


class PrebuiltNoKernelError(NoKernelError):
    def __str__(self) -> str:
        return f"{_REPLACE_THE_WHEEL}\n{super().__str__()}"


def folder() -> Path:
    """The folder of the library to use: the one named, else a prebuilt one, else the one last built."""
    if named := os.environ.get("ATTNGEN_LIBRARY"):
        path = Path(named).expanduser().absolute()
        if not _holds_library(path):
            raise NoKernelError(
                f"ATTNGEN_LIBRARY names {path}, which holds no manifest.json. "
                f"Build a library there with `gen-kernels --out {path}`, or unset the variable."
            )
        return path
    prebuilt = importlib.util.find_spec(_PREBUILT_PACKAGE)
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attngen" / "library"
    for path in [*map(Path, (prebuilt and prebuilt.submodule_search_locations) or []), default]:
        if _holds_library(path) or _is_prebuilt(path):
            return path
    raise NoKernelError(
        f"No attngen library was found: ATTNGEN_LIBRARY is not set, attngen-kernels is not installed, and "
        f"{default} holds none. Build one with `gen-kernels`."
    )


def verified_binding(library: Path) -> Path:
    """The shared object to load, once every file matches the manifest."""
    remedy = (
        "Install a wheel from this attngen's `gen-kernels wheel`, with `pip install --force-reinstall`."
        if _is_prebuilt(library)
        else f"Rebuild it with `gen-kernels --out {library}`."
    )
    try:
        manifest = json.loads((library / "manifest.json").read_bytes())
        version = manifest["version"]
        if version != _MANIFEST_VERSION:
            newer = version > _MANIFEST_VERSION
            raise RuntimeError(
                f"The library in {library} has format {version}, and this attngen reads {_MANIFEST_VERSION}. "
                + ("Upgrade attngen, or rebuild the library with this one." if newer else remedy)
            )
        for entry in (manifest["library"], manifest["binding"]):
            if hashlib.sha256((library / entry["path"]).read_bytes()).hexdigest() != entry["sha256"]:
                raise ValueError(f"{entry['path']} does not match its checksum")
        return library / str(manifest["binding"]["path"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"manifest.json lacks {error}" if isinstance(error, KeyError) else error
        raise RuntimeError(f"The library in {library} is damaged: {cause}. {remedy}") from None


@functools.cache
def load() -> Any:
    import tvm_ffi  # here, because it is slow to import and the CPU path has no use for it

    library = folder()
    miss = PrebuiltNoKernelError if _is_prebuilt(library) else NoKernelError
    tvm_ffi.register_error("attngen.NoKernelError", miss)
    tvm_ffi.register_error("attngen.Reported", Reported)
    binding = verified_binding(library)
    try:
        return tvm_ffi.load_module(str(binding))
    except RuntimeError as error:
        note = f" {_REPLACE_THE_WHEEL}" if _is_prebuilt(library) else ""
        raise RuntimeError(
            f"{error}\nRebuild the library on this machine with `gen-kernels`.{note}"
        ) from None


@functools.cache
def function(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] | None = getattr(load(), name, None)
    if found is None:
        raise NoKernelError(
            f"The library in {folder()} is too old for {name}. Rebuild it with `gen-kernels`."
        )
    return found


def describe(address: int, tensor: Tensor) -> object:
    """A tensor as a plan takes it, which needs no memory behind it."""
    import tvm_ffi

    dtype = tvm_ffi.convert(tensor.dtype)
    return tvm_ffi.Shape((address, dtype.type_code, dtype.bits, dtype.lanes, *tensor.shape, *tensor.stride()))


def backend_number(backend: str | None) -> int:
    """The attngen_backend of a name."""
    if backend is None:
        return 0
    names = ("portable", "hopper", "blackwell")
    if backend not in names:
        raise ValueError(f"backend must be 'blackwell', 'hopper', 'portable' or None, got {backend!r}")
    return 1 + names.index(backend)


def _is_prebuilt(path: Path) -> bool:
    return path.name == _PREBUILT_PACKAGE and (path / "__init__.py").is_file()


def _holds_library(path: Path) -> bool:
    return (path / "manifest.json").is_file()
