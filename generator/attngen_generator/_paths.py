"""Where the data folders and the default output lie."""

import os
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent.parent

SPECS = _DATA / "specs"
TEMPLATES = _DATA / "templates"
CMAKE_PROJECT = _DATA / "build"


def default_out() -> Path:
    """The folder in which `import attngen` looks last."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attngen" / "library"
