"""The record of which gated kernels `gen-kernels verify` has passed, and on which types of card.

It is the library's file name plus `.verified`, and the library itself reads it. Its first line is
`attngen verified 1`, a tab and that file name. Each other line has, between tabs, a kernel, a card, the
kernel's microseconds and those of the portable kernel. A kernel that is right but not faster has `slower `
before its name, so the library does not find it.
"""

from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from attngen_families.errors import UserError
from attngen_families.release import Json
from attngen_generator import files

SUFFIX = ".verified"
_FORMAT, _VERSION = "attngen verified", 1
_SLOWER = "slower "

Timings = tuple[float, float]


def name_in(manifest: Json) -> str:
    """Its path within the library's folder."""
    return str(manifest["library"]["path"]) + SUFFIX


def is_faster(times: Timings) -> bool:
    return times[0] < times[1]


def judged(path: Path) -> set[tuple[str, str]]:
    """The kernels that were right and were timed, each with its card."""
    return set(_lines(path))


def update(path: Path, card: str, verdicts: Mapping[str, Timings | None]) -> None:
    """A kernel with no timings has failed, and loses any earlier pass on this card."""
    try:
        with FileLock(_lock_of(path)):
            if not _is_replaceable(path):
                raise UserError(f"{path} is not a record that this attngen wrote. Move it away.")
            lines = _lines(path)
            for kernel, times in verdicts.items():
                lines.pop((kernel, card), None)
                if times:
                    name = kernel if is_faster(times) else _SLOWER + kernel
                    lines[kernel, card] = "\t".join([name, card, *map(str, times)])
            text = "".join(f"{line}\n" for line in [_heading(path), *sorted(lines.values())])
            files.write_atomically(path, text.encode())
    except OSError as error:
        raise UserError(
            f"Cannot record what was verified in {path}: {error.strerror}. "
            "Verify a copy of the library that you may write to."
        ) from None


def remove(path: Path) -> None:
    if _is_replaceable(path):
        files.remove(path.parent, [path.name, _lock_of(path).name])


def _heading(path: Path) -> str:
    return f"{_FORMAT} {_VERSION}\t{path.name.removesuffix(SUFFIX)}"


def _lock_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace") if path.exists() else ""


def _is_replaceable(path: Path) -> bool:
    text = _text(path)
    return not text or text.startswith(f"{_FORMAT} {_VERSION}\t")


def _lines(path: Path) -> dict[tuple[str, str], str]:
    """By kernel and card."""
    heading, *lines = _text(path).split("\n")
    rows = [line.split("\t") for line in lines if heading == _heading(path)]
    return {(row[0].removeprefix(_SLOWER), row[1]): "\t".join(row) for row in rows if len(row) == 4}
