"""The cubins that all output folders share. build/compile_kernel.cmake takes them out and puts them in.

The store has a shelf for each compiler and its flags, on which a cubin is named after a digest of its
sources. Builds work on copies, so any file may be removed at any time.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from attngen_families.errors import UserError, quote
from attngen_generator import paths
from attngen_generator.build import cubins
from attngen_generator.build.tools import NVCC_FLAG_VARIABLES, Tools
from attngen_generator.console import console
from attngen_generator.render.sources import digest

_DEFAULT_MEGABYTES = 1_000
_LEAST_FILE_BYTES = 4096  # so that empty files are bounded too
_FLAGS_THAT_RECORD_PATHS = re.compile(r"-lineinfo|--generate-line-info|-G\b|--device-debug")


@dataclass(frozen=True)
class Shelf:
    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        """For whatever runs compile_kernel.cmake."""
        inherited = {name: value for name, value in os.environ.items() if name not in NVCC_FLAG_VARIABLES}
        return inherited | {"ATTNGEN_PRIVATE_SHELF": str(self.folder)}

    def holds(self, name: str) -> bool:
        return cubins.is_intact(self.folder / name)


@contextmanager
def shelf(tools: Tools, sources: Path, wanted: Iterable[str]) -> Iterator[Shelf]:
    """Counts the wanted cubins as just used, and ends by bringing the store within its size."""
    store, limit = paths.cubin_store(), _limit_in_bytes()
    # Line information must lead to this build's sources.
    place = [os.fsencode(sources)] if _FLAGS_THAT_RECORD_PATHS.search(tools.nvcc_flags) else []
    folder = store / digest(tools.kernel_settings, *place)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        console.print(f"Warning: cannot keep cubins in {store}. Name another folder in ATTNGEN_CUBIN_STORE.")
    for name in wanted:
        with suppress(OSError):
            os.utime(folder / name)
    try:
        yield Shelf(folder)
    finally:
        _prune(store, limit)


def _limit_in_bytes() -> int:
    text = os.environ.get("ATTNGEN_CUBIN_STORE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\d{1,12}(\.\d+)?", text):
        raise UserError(f"ATTNGEN_CUBIN_STORE_MB is {quote(text)}. Give a number of megabytes, such as 500.")
    return round(float(text) * 1e6)


def _prune(store: Path, limit: int) -> None:
    """Keeps the cubins that were used last."""
    entries: dict[Path, dict[Path, os.stat_result]] = defaultdict(dict)
    for cubin, path in cubins.files_in(store):
        with suppress(OSError):
            entries[cubin][path] = path.lstat()
    total = 0
    for files in sorted(entries.values(), key=lambda files: -max(s.st_mtime_ns for s in files.values())):
        total += sum(max(status.st_size, _LEAST_FILE_BYTES) for status in files.values())
        for path in files if total > limit else ():
            with suppress(OSError):
                path.unlink()
