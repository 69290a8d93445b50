"""What C and C++ programs need beside the library: its header and a CMake package."""

from collections.abc import Mapping
from pathlib import Path

from attngen_generator import _files

# Each file's place in a library folder, and among the sources.
FILES = {
    "include/attngen.h": "include/attngen.h",
    "lib/cmake/attngen/attngen-config.cmake": "attngen-config.cmake",
    "lib/cmake/attngen/attngen-config-version.cmake": "attngen-config-version.cmake",
}


def publish(sources: Mapping[str, bytes], out: Path) -> None:
    """Writes the files that differ, so that programs are not recompiled for nothing."""
    for name, source in FILES.items():
        path = out / name
        if not path.is_file() or path.read_bytes() != sources[source]:
            path.parent.mkdir(parents=True, exist_ok=True)
            _files.write_atomically(path, sources[source])
