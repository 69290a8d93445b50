"""The folder that the build step leaves, and that is all the timing step needs.

study.json lists each kernel's candidates, and libraries/ holds them. work/ only speeds up the next build.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from attngen_generator import _files, _manifest
from attngen_generator._errors import UserError
from attngen_generator._family import Tiles
from attngen_generator._manifest import Json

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


def write(study: Study, folder: Path) -> None:
    text = json.dumps({"version": VERSION, **asdict(study)}, indent=1)
    _files.write_atomically(folder / FILE_NAME, text.encode())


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
        _manifest.read(folder / LIBRARIES / library)
    return study


def _subject(stored: Json) -> Subject:
    candidates = [Candidate(**candidate) for candidate in stored["candidates"]]
    return Subject(
        stored["name"], stored["calls"], stored["shipped"], Candidate(**stored["incumbent"]), candidates
    )
