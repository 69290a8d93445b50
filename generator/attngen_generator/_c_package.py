"""What C and C++ programs need beside the library: its headers and a CMake package."""

from collections.abc import Mapping
from pathlib import Path

from attngen_generator import _files

# Each file's place in a library folder, and among the sources.
FILES = {
    "include/attngen.h": "include/attngen.h",
    "lib/cmake/attngen/attngen-config.cmake": "attngen-config.cmake",
    "lib/cmake/attngen/attngen-config-version.cmake": "attngen-config-version.cmake",
}
_FAMILY_HEADERS = "include/attngen"


def published(out: Path) -> list[str]:
    """The files that a library folder has."""
    family_headers = sorted(path.relative_to(out).as_posix() for path in (out / _FAMILY_HEADERS).glob("*.h"))
    return [name for name in FILES if (out / name).is_file()] + family_headers


def publish(sources: Mapping[str, bytes], out: Path) -> None:
    """Writes the files that differ, so that programs are not recompiled for nothing."""
    family_headers = {name: name for name in sources if name.startswith(f"{_FAMILY_HEADERS}/")}
    for name, source in (FILES | family_headers).items():
        path = out / name
        if not path.is_file() or path.read_bytes() != sources[source]:
            path.parent.mkdir(parents=True, exist_ok=True)
            _files.write_atomically(path, sources[source])
