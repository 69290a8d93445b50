"""The runtime's own account of this release, loaded by path because `import attngen` needs torch."""

from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["release"]

if TYPE_CHECKING:
    from attngen import _release as release
else:
    _PACKAGE = Path(__file__).resolve().parent
    _RUNTIME = _PACKAGE.parent if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent.parent / "src"
    release = ModuleType("release")
    release.__file__ = str(_RUNTIME / "attngen/_release.py")
    SourceFileLoader(release.__name__, release.__file__).exec_module(release)
