"""The folder that the build step leaves, and that is all the timing step needs.

study.json lists each kernel's candidates, and libraries/ holds them. work/ only speeds up the next build.
"""

import json
import shlex
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from attngen_families import release
from attngen_families.errors import UserError
from attngen_families.family import Tiles
from attngen_families.release import Json
from attngen_generator import files

VERSION = 1
FILE_NAME = "study.json"
LIBRARIES = "libraries"


@dataclass(frozen=True)
class Candidate:
    fields: Tiles
    library: str = ""  # the id of the one that holds it
    fault: str = ""  # why none does


@dataclass(frozen=True)
class Subject:
    """A kernel to tune."""

    name: str
    calls: list[Json]  # the kinds to time it on
    shipped: Tiles
    incumbent: Candidate
    candidates: list[Candidate]

    @property
    def built(self) -> list[Candidate]:
        return [candidate for candidate in self.candidates if candidate.library]


@dataclass(frozen=True)
class Study:
    sm: int
    subjects: list[Subject]

    @property
    def libraries(self) -> set[str]:
        return {held.library for subject in self.subjects for held in (subject.incumbent, *subject.built)}


def refuse_foreign(folder: Path) -> None:
    """Ours may be damaged, and so not JSON at all."""
    path = folder / FILE_NAME
    with suppress(OSError, ValueError):
        if (stored := json.loads(path.read_bytes())) and not (
            isinstance(stored, dict) and stored.keys() & {"sm", "subjects"}
        ):
            raise files.not_ours(path)


def write(study: Study, folder: Path) -> None:
    text = json.dumps({"version": VERSION, **asdict(study)}, indent=1)
    files.write_atomically(folder / FILE_NAME, text.encode())


def read(folder: Path) -> Study:
    path = folder / FILE_NAME
    if not path.is_file():
        raise UserError(
            f"There are no candidates in {folder}. Build them with `gen-kernels tune --build-only`."
        )
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise UserError(f"{path} is from another release of attngen. Use one release for both steps.")
        study = Study(stored["sm"], list(map(_subject, stored["subjects"])))
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Run `gen-kernels tune --build-only` again.") from None
    for library in study.libraries:
        try:
            release.read_manifest(folder / LIBRARIES / library)
        except release.UnusableLibrary as error:
            raise UserError(f"{error.fault} {_rebuilding(folder, study.sm)}") from None
    return study


def _rebuilding(folder: Path, sm: int) -> str:
    command = f"gen-kernels tune --build-only --sm {sm} --out {shlex.quote(str(folder))}"
    return f"Rebuild it with `{command}`, adding any --spec, --model or --only that it was built with."


def _subject(stored: Json) -> Subject:
    candidates = [Candidate(**candidate) for candidate in stored["candidates"]]
    return Subject(
        stored["name"], stored["calls"], stored["shipped"], Candidate(**stored["incumbent"]), candidates
    )
