"""Asks the C++ dispatch table of a built library, which needs no GPU."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from attngen_families.axes import HeadDim, Variant
from attngen_families.family import BACKENDS
from attngen_generator.plan.manifest import load_manifest


class Answer(NamedTuple):
    found: bool
    text: str  # the kernel's name, or why there is none


class Table:
    def __init__(self, folder: Path) -> None:
        self.manifest = load_manifest(folder)
        path = folder.absolute() / self.manifest["library"]["path"]
        self._library = ctypes.CDLL(str(path))
        self._dispatch = self._library.attngen_private_dispatch

    @contextmanager
    def as_if_verified(self) -> Iterator[None]:
        try_unverified = self._library.attngen_private_try_unverified
        try_unverified(1)
        try:
            yield
        finally:
            try_unverified(0)

    def dispatch(self, family: str, variant: Variant, backend: str = "any") -> Answer:
        axes = self.manifest["families"][family]["axes"]
        indices = [values.index(variant[axis]) for axis, values in axes.items()]
        size = variant.get("head_dim")
        qk, v = size if isinstance(size, HeadDim) else (0, 0)
        text = ctypes.c_char_p()
        array = (ctypes.c_int32 * len(indices))(*indices)
        status = self._dispatch(
            family.encode(), array, qk, v, variant["sm"], BACKENDS.index(backend), ctypes.byref(text)
        )
        return Answer(status == 0, (text.value or b"").decode())
