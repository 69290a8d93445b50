"""Writing files so that a killed process leaves the old content or the new, and never a mix."""

import os
from collections.abc import Mapping
from pathlib import Path


def write_atomically(path: Path, data: bytes, mode: int = 0o666) -> None:
    """The caller holds the folder's lock, so the temporary name need not be unique."""
    partial = path.with_name(f".{path.name}.partial")
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def mirror(files: Mapping[str, bytes], folder: Path) -> None:
    """Makes the folder hold just these files. Only new content gets a new time, so Ninja goes by content."""
    for path in folder.rglob("*"):
        if not path.is_dir() and path.relative_to(folder).as_posix() not in files:
            path.unlink()
    for name, data in files.items():
        path = folder / name
        if not path.exists() or path.read_bytes() != data:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
