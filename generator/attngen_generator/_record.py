"""The record of which gated kernels `gen-kernels verify` has passed, and on which types of card.

It is the library's file name plus `.verified`, and the library itself reads it. Its first line is
`attngen verified 1`, a tab and that file name. Each other line has, between tabs, a kernel, a card, the
kernel's microseconds and those of the portable kernel.
"""

from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from attngen_generator import _files
from attngen_generator._errors import UserError
from attngen_generator._manifest import Json

SUFFIX = ".verified"
_FORMAT, _VERSION = "attngen verified", 1

Timings = tuple[float, float]


def name_in(manifest: Json) -> str:
    """Its path within the library's folder."""
    return str(manifest["library"]["path"]) + SUFFIX


def update(path: Path, card: str, verdicts: Mapping[str, Timings | None]) -> None:
    """A kernel with no timings has failed, and loses any earlier pass on this card."""
    heading = f"{_FORMAT} {_VERSION}\t{path.name.removesuffix(SUFFIX)}"
    passes = ["\t".join([kernel, card, *map(str, times)]) for kernel, times in verdicts.items() if times]
    outdated = tuple(f"{kernel}\t{card}\t" for kernel in verdicts)
    try:
        with FileLock(path.with_name(f".{path.name}.lock")):
            first, *earlier = (path.read_text(errors="replace") if path.exists() else "").split("\n")
            if first.startswith(_FORMAT) and not first.startswith(f"{_FORMAT} {_VERSION}\t"):
                raise UserError(f"{path} is from a later release of attngen. Upgrade attngen.")
            kept = [
                line
                for line in earlier
                if first == heading and line.count("\t") == 3 and not line.startswith(outdated)
            ]
            _files.write_atomically(
                path, "".join(f"{line}\n" for line in [heading, *sorted(kept + passes)]).encode()
            )
    except OSError as error:
        raise UserError(
            f"Cannot record what was verified in {path}: {error.strerror}. "
            "Verify a copy of the library that you may write to."
        ) from None
