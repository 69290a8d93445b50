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
PREBUILT_PACKAGE = "attngen_kernels"


def default_out() -> Path:
    """The folder in which `import attngen` looks last."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attngen" / "library"


def built_library() -> Path:
    """The folder that `import attngen` takes where no prebuilt wheel is installed."""
    return Path(os.environ.get("ATTNGEN_LIBRARY") or default_out()).expanduser()


def library_in_use() -> Path:
    """The folder that `import attngen` takes."""
    prebuilt = () if os.environ.get("ATTNGEN_LIBRARY") else package_folders(PREBUILT_PACKAGE)
    return next(filter(is_prebuilt, prebuilt), built_library())


def is_prebuilt(library: Path) -> bool:
    """An uninstalled package may leave an empty folder behind."""
    return library.name == PREBUILT_PACKAGE and any(
        (library / name).is_file() for name in ("__init__.py", "manifest.json")
    )


def package_folders(name: str) -> Iterator[Path]:
    """Where a package is installed, found without importing it."""
    spec = find_spec(name)
    return map(Path, (spec and spec.submodule_search_locations) or ())
