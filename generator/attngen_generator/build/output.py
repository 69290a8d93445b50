"""A library's folder, which may hold other people's files too.

manifest.json, lib/ and include/ are the library. work/ holds the sources, the cubins, CMake's files, and the
ledger of what builds have put outside it.
"""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from attngen_families.errors import UserError
from attngen_families.release import MANIFEST, Json
from attngen_generator import files
from attngen_generator.build import record
from attngen_generator.console import console
from attngen_generator.plan.manifest import KEYS

BINARY_NAMES = {"library": "libattngen", "binding": "libattngen_ffi"}

_LEDGER = "work/made-by-gen-kernels"
_BINARY = re.compile(r"lib/libattngen(?:_ffi)?-([0-9a-f]{16})\.so")
_UNFIT_FOR_CMAKE = '"\\;$#|`<>'


@contextmanager
def locked(out: Path) -> Iterator[Path]:
    """Yields the work folder. The system drops the lock when its holder dies."""
    work = out.resolve() / "work"
    refuse_unfit_path(out)
    _refuse_foreign_manifest(out)
    # Looked for last, since a racing build makes the ledger before all else.
    if any(work.glob("*")) and not (out / _LEDGER).exists():
        raise files.not_ours(work)
    work.mkdir(parents=True, exist_ok=True)
    (out / _LEDGER).touch()
    lock = FileLock(work / "lock")
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        console.print(f"Waiting for another build in {out}.")
        held = lock.acquire()
    with held:
        yield work


def refuse_unfit_path(out: Path) -> None:
    path = str(out.resolve())
    if unfit := [c for c in path if c in _UNFIT_FOR_CMAKE or unicodedata.category(c) in ("Cc", "Cs")]:
        raise UserError(
            f"CMake cannot build in {path!r}, because of its {unfit[0]!r}. "
            f"Give --out a path with none of {' '.join(_UNFIT_FOR_CMAKE)}"
        )
    if path.count("[") != path.count("]"):
        raise UserError(f"CMake cannot build in {path!r}, whose brackets do not pair up. Give --out another.")


def refuse_foreign(out: Path, for_c: Mapping[str, bytes]) -> None:
    """Refuses a folder in which publishing would overwrite what someone else made."""
    _refuse_foreign_manifest(out)
    ledger = _ledger(out)
    if ledger.names() or not _binaries_in(out):  # else a library without its ledger, such as a copy
        ledger.refuse_foreign(for_c)


def publish(out: Path, manifest: Json, for_c: Mapping[str, bytes], built: Path | None) -> None:
    """The binaries in `built` have new names, so replacing the manifest switches to both at once."""
    refuse_foreign(out, for_c)
    binaries = [manifest[role]["path"] for role in BINARY_NAMES]
    ledger, ours = _ledger(out), {MANIFEST, *binaries, *for_c}
    ledger.add([*ours, *_binaries_named_by_manifest(out)])
    for name, data in for_c.items():
        if not files.holds(out / name, data):  # so that programs are not recompiled for nothing
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            files.write_atomically(out / name, data)
    if built:
        for name in binaries:
            files.write_atomically(out / name, (built / name).read_bytes(), mode=0o777)
        files.write_atomically(out / MANIFEST, json.dumps(manifest, indent=1).encode())
        for partial in out.glob(f"lib/{files.PARTIALS}"):
            partial.unlink(missing_ok=True)
    for name in filter(_BINARY.fullmatch, ledger.names() - ours):
        record.remove(out / f"{name}{record.SUFFIX}")
    ledger.keep_only(ours)


def files_of_library(folder: Path) -> list[str]:
    """The binaries and the manifest, or nothing if gen-kernels built no library here."""
    binaries = _binaries_named_by_manifest(folder)
    return [*binaries, MANIFEST] if binaries else []


def is_binary(name: str) -> bool:
    return bool(_BINARY.fullmatch(name))


def _ledger(out: Path) -> files.Ledger:
    return files.Ledger(out, out / _LEDGER)


def _manifest_text(out: Path) -> str:
    path = out / MANIFEST
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _binaries_in(out: Path) -> list[re.Match[str]]:
    return list(filter(None, (_BINARY.fullmatch(f"lib/{path.name}") for path in out.glob("lib/*"))))


def _binaries_named_by_manifest(out: Path) -> list[str]:
    """It may be damaged, so it is searched for their id, and not parsed."""
    text = _manifest_text(out)
    return [binary[0] for binary in _binaries_in(out) if binary[1] in text]


def _refuse_foreign_manifest(out: Path) -> None:
    if os.path.lexists(out / MANIFEST) and not _is_our_manifest(out):
        raise files.not_ours(out / MANIFEST)


def _is_our_manifest(out: Path) -> bool:
    """Ours may have lost keys or been cut short, and someone else's may name a library that we built."""
    text = _manifest_text(out)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        content = None
    if content:
        return isinstance(content, dict) and len(content.keys() & KEYS) > len(KEYS) / 2
    was_published = MANIFEST in _ledger(out).names() or bool(_binaries_in(out))
    return was_published and (not text.strip() or (out / _LEDGER).exists() or text.startswith('{\n "id": "'))
