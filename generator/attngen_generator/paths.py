"""Where the data folders, the default output and the store of cubins lie."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from attngen_families import release

_PACKAGE = Path(__file__).resolve().parent
_DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent.parent

SPECS = _DATA / "specs"
TEMPLATES = _DATA / "templates"
CMAKE_PROJECT = _DATA / "build"


def default_out() -> Path:
    """The folder in which `import attngen` looks last."""
    return _cache() / "library"


def cubin_store() -> Path:
    return Path(os.environ.get("ATTNGEN_CUBIN_STORE") or _cache() / "cubins").expanduser().absolute()


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attngen"


def built_library() -> Path:
    """The folder that `import attngen` takes where no prebuilt wheel is installed."""
    return Path(os.environ.get("ATTNGEN_LIBRARY") or default_out()).expanduser()


def library_in_use() -> Path:
    """The folder that `import attngen` takes."""
    prebuilt = () if os.environ.get("ATTNGEN_LIBRARY") else package_folders(release.PREBUILT_PACKAGE)
    return next(filter(release.is_prebuilt, prebuilt), built_library())


def package_folders(name: str) -> Iterator[Path]:
    """Where a package is installed, found without importing it."""
    spec = find_spec(name)
    return map(Path, (spec and spec.submodule_search_locations) or ())
