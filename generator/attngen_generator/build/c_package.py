"""What C and C++ programs need beside the library: its headers and a CMake package."""

from collections.abc import Mapping
from pathlib import Path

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


def files(sources: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those that a library built from these sources should have."""
    family_headers = {name: name for name in sources if name.startswith(f"{_FAMILY_HEADERS}/")}
    return {name: sources[source] for name, source in (FILES | family_headers).items()}
