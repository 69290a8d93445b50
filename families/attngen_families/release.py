"""This release: its version, and which built libraries it can use."""

import functools
import hashlib
import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attngen_families.registry import operations

__version__ = "0.2.0"

# Raise it where a library stops fitting though `interface_of` sees no change, as with a new manifest key.
FORMAT = 2
MANIFEST = "manifest.json"
BINARIES = ("library", "binding")
PREBUILT_PACKAGE = "attngen_kernels"

_INTERFACE_FOLDERS = ("binding", "include")
_COMMENT_OR_TOKEN = re.compile(rb'//.*|/\*[\s\S]*?\*/|("(?:\\.|[^"\\\n])*"|\w+|\S)')

Json = dict[str, Any]


class UnusableLibrary(RuntimeError):
    def __init__(self, fault: str, remedy: str) -> None:
        super().__init__(fault, remedy)
        self.fault = fault

    def __str__(self) -> str:
        return " ".join(self.args)


def interface_of(templates: Mapping[str, bytes]) -> str:
    """A digest of the operations' arguments, the binding and the C headers, less comments and layout."""
    paths = sorted(
        path
        for path in templates
        if path.partition("/")[0] in _INTERFACE_FOLDERS and path.endswith((".h", ".cpp"))
    )
    tokens = (token for path in paths for token in _COMMENT_OR_TOKEN.findall(templates[path]) if token)
    arguments = [
        (
            operation.function,
            [(p.name, type(p.kind).__name__, p.is_list) for p in operation.parameters().values()],
        )
        for operation in operations()
    ]
    return f"{FORMAT}.{hashlib.sha256(b' '.join([repr(arguments).encode(), *tokens])).hexdigest()[:12]}"


@functools.cache
def interface() -> str:
    """That of the libraries which this attngen can call."""
    packages = Path(__file__).resolve().parents[1]
    installed = packages / "attngen_generator/_data/templates"
    templates = installed if installed.is_dir() else packages.parent / "templates"
    paths = (path for name in _INTERFACE_FOLDERS for path in (templates / name).rglob("*") if path.is_file())
    return interface_of({path.relative_to(templates).as_posix(): path.read_bytes() for path in paths})


def sealed(manifest: Json) -> Json:
    """With the checksum by which a lost or changed key is found."""
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return content | {"checksum": hashlib.sha256(json.dumps(content).encode()).hexdigest()}


def read_manifest(library: Path) -> Json:
    """The manifest of a library that has this interface, and whose files are as they were built."""
    manifest: Any = None
    try:
        manifest = json.loads((library / MANIFEST).read_bytes())
        if int(manifest["version"]) == FORMAT and manifest != sealed(manifest):
            raise ValueError(f"{MANIFEST} does not match its checksum")
        if manifest["version"] != FORMAT or manifest["interface"] != interface():
            raise of_another_interface(library, manifest)
        for entry in (manifest[role] for role in BINARIES):
            if hashlib.sha256((library / entry["path"]).read_bytes()).hexdigest() != entry["sha256"]:
                raise ValueError(f"{entry['path']} does not match its checksum")
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        cause = f"{MANIFEST} lacks {error}" if isinstance(error, KeyError) else error
        remedy = (
            "Install its wheel again, with `pip install --force-reinstall --no-deps`."
            if is_prebuilt(library)
            else _rebuilding(library, manifest)
        )
        raise UnusableLibrary(f"The library in {library} is damaged: {cause}.", remedy) from None
    return dict(manifest)


def of_another_interface(library: Path, manifest: Json) -> UnusableLibrary:
    return UnusableLibrary(
        f"The library in {library}, from attngen {manifest['generator']}, has another interface version "
        f"than this attngen {__version__}.",
        _rebuilding(library, manifest),
    )


def is_prebuilt(library: Path) -> bool:
    """An uninstalled package may leave an empty folder behind."""
    return library.name == PREBUILT_PACKAGE and any(
        (library / name).is_file() for name in ("__init__.py", MANIFEST)
    )


def _rebuilding(library: Path, manifest: object) -> str:
    sms = re.findall(r"\d+", str(manifest.get("sms"))) if isinstance(manifest, dict) else []
    command = f"gen-kernels --sm {','.join(sms)}" if sms else "gen-kernels"
    as_before = "adding any --spec, --model or --only that it was built with"
    if is_prebuilt(library):
        return f"Rebuild it with `{command}`, {as_before}. Then install the result of `gen-kernels wheel`."
    return f"Rebuild it with `{command} --out {shlex.quote(str(library))}`, {as_before}."
