"""Writing files so that a killed process leaves the old content or the new, and no one else's is touched."""

import os
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from attngen_families.errors import UserError

PARTIALS = ".gen-kernels-*.partial"
_SOURCES_LEDGER = ".made-by-gen-kernels"
_SIGN_OF_SOURCES = "generated/kernels.txt"


def not_ours(path: Path) -> UserError:
    return UserError(f"{path} was not made by gen-kernels. Move it away, or name another folder.")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """A write that fails, as on a full disk, does not say to which file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    partial = path.with_name(PARTIALS.replace("*", secrets.token_hex(8)))
    try:
        with naming(path):
            with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def holds(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes() == data


def remove(folder: Path, names: Iterable[str]) -> None:
    """Removes these files, and the subfolders that this leaves empty."""
    for name in map(Path, names):
        if not (folder / name).is_dir():
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            for parent in name.parents[:-1]:
                (folder / parent).rmdir()


class Ledger:
    """Lists the files of a folder that gen-kernels made. A name goes in before its file is written."""

    def __init__(self, folder: Path, path: Path) -> None:
        self._folder, self._path = folder, path

    def names(self) -> set[str]:
        lines = self._path.read_text("utf-8", "replace").splitlines() if self._path.is_file() else []
        return {line for line in lines if line and not line.startswith("/") and ".." not in line.split("/")}

    def refuse_foreign(self, files: Mapping[str, bytes]) -> None:
        """Refuses to go on if writing these would overwrite what someone else made."""
        paths = {name: self._folder / name for name in files}
        in_the_way = {n for n, path in paths.items() if os.path.lexists(path) and not holds(path, files[n])}
        # Read last, since a racing build lists a file before it writes it.
        if foreign := in_the_way - self.names():
            raise not_ours(paths[min(foreign)])

    def add(self, names: Iterable[str]) -> None:
        self._write(self.names().union(names))

    def keep_only(self, names: Collection[str]) -> None:
        remove(self._folder, self.names().difference(names))
        self._write(set(names))

    def _write(self, names: set[str]) -> None:
        if names != self.names():
            write_atomically(self._path, "".join(f"{name}\n" for name in sorted(names)).encode())


def mirror(files: Mapping[str, bytes], folder: Path) -> None:
    """Puts these sources in place of the last ones. Only new content gets a new time, so Ninja goes by it."""
    folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder, folder / _SOURCES_LEDGER)
    if ledger.names() or not (folder / _SIGN_OF_SOURCES).is_file():  # else ours, but without their ledger
        ledger.refuse_foreign(files)
    ledger.add(files)
    for name, data in files.items():
        path = folder / name
        if not holds(path, data):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)  # it may be a link to another file
            with naming(path):
                path.write_bytes(data)
    ledger.keep_only(files)
