"""Finds, verifies and loads the built library, at the first call that needs it. Nothing is compiled here."""

import ctypes
import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from attngen._core.errors import NoKernelError, Reported
from attngen_families.family import BACKENDS
from attngen_families.release import MANIFEST, PREBUILT_PACKAGE, is_prebuilt, read_manifest

_REPLACE_THE_WHEEL = (
    "This library is the installed attngen-kernels, which comes before any that you build. After a build, "
    "install the result of `gen-kernels wheel` in its place, or uninstall it."
)
_caches: list[Callable[[], object]] = []


class PrebuiltNoKernelError(NoKernelError):
    def __str__(self) -> str:
        return f"{_REPLACE_THE_WHEEL}\n{super().__str__()}"


class Binding(NamedTuple):
    module: Any  # tvm-ffi's
    symbols: ctypes.PyDLL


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
    prebuilt = importlib.util.find_spec(PREBUILT_PACKAGE)
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attngen" / "library"
    for path in [*map(Path, (prebuilt and prebuilt.submodule_search_locations) or []), default]:
        if _holds_library(path) or is_prebuilt(path):
            return path
    raise NoKernelError(
        f"No attngen library was found: ATTNGEN_LIBRARY is not set, attngen-kernels is not installed, and "
        f"{default} holds none. Build one with `gen-kernels`."
    )


@functools.cache
def load() -> Binding:
    return _open(folder())


@functools.cache
def _open(library: Path) -> Binding:
    import tvm_ffi  # here, because it is slow to import and the CPU path has no use for it

    miss = PrebuiltNoKernelError if is_prebuilt(library) else NoKernelError
    tvm_ffi.register_error("attngen.NoKernelError", miss)
    tvm_ffi.register_error("attngen.Reported", Reported)
    binding = str(library / read_manifest(library)["binding"]["path"])
    try:
        return Binding(tvm_ffi.load_module(binding), ctypes.PyDLL(binding))
    except RuntimeError as error:
        note = f" {_REPLACE_THE_WHEEL}" if is_prebuilt(library) else ""
        raise RuntimeError(
            f"{error}\nRebuild the library on this machine with `gen-kernels`.{note}"
        ) from None


@functools.cache
def function(name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = getattr(load().module, name)
    return found


@functools.cache
def built_families() -> frozenset[str]:
    """The keys of a spec that the library has kernels for."""
    return frozenset(kernel["family"] for kernel in read_manifest(folder())["kernels"])


def forget_on_reload(forget: Callable[[], object]) -> None:
    _caches.append(forget)


def reload() -> None:
    """Makes the next call look for the library anew."""
    _open.cache_clear()
    switch()


def switch() -> None:
    """As `reload`, but a folder that has been opened before is taken to be unchanged."""
    for forget in (load.cache_clear, function.cache_clear, built_families.cache_clear, *_caches):
        forget()


def numbers(values: list[int]) -> object:
    """Ints in the form that reaches the binding quickest."""
    import tvm_ffi

    return tvm_ffi.Shape(tuple(values))


def converted(tensor: Tensor) -> object:
    """The same memory, in the form that reaches the binding quickest."""
    import tvm_ffi

    return tvm_ffi.from_dlpack(tensor)


def describe(address: int, tensor: Tensor) -> object:
    """A tensor as a plan takes it, which needs no memory behind it."""
    import tvm_ffi

    dtype = tvm_ffi.convert(tensor.dtype)
    return tvm_ffi.Shape((address, dtype.type_code, dtype.bits, dtype.lanes, *tensor.shape, *tensor.stride()))


def backend_number(backend: str | None) -> int:
    """The attngen_backend of a name."""
    if backend is None:
        return 0
    if backend not in BACKENDS[1:]:
        raise ValueError(f"backend must be 'blackwell', 'hopper', 'portable' or None, got {backend!r}")
    return BACKENDS.index(backend)


def _holds_library(path: Path) -> bool:
    return (path / MANIFEST).is_file()
