"""Where the data folders and the default output lie."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent.parent

SPECS = _DATA / "specs"
TEMPLATES = _DATA / "templates"
CMAKE_PROJECT = _DATA / "build"


def default_out() -> Path:
    """The folder in which `import attngen` looks last."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attngen" / "library"


def library_in_use() -> Path:
    """The folder that `import attngen` takes."""
    if named := os.environ.get("ATTNGEN_LIBRARY"):
        return Path(named).expanduser()
    return next(package_folders("attngen_kernels"), default_out())


def package_folders(name: str) -> Iterator[Path]:
    """Where a package is installed, found without importing it."""
    spec = find_spec(name)
    return map(Path, (spec and spec.submodule_search_locations) or ())
