"""The build step of tuning. Library n holds the nth candidate of every kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from filelock import FileLock, Timeout

from attngen_families.errors import UserError, quote
from attngen_generator import files
from attngen_generator.build import builder, output
from attngen_generator.build.tools import Tools
from attngen_generator.console import console, counted
from attngen_generator.plan import tiles
from attngen_generator.plan.kernel import Kernel
from attngen_generator.plan.manifest import load_manifest
from attngen_generator.plan.planner import Plan
from attngen_generator.plan.retiling import with_kernels, with_only
from attngen_generator.tune import search, study
from attngen_generator.tune.screening import abreast, screen
from attngen_generator.tune.study import Candidate, Study, Subject

_MARKER = "made-by-gen-kernels-tune"


def tunable_part(plan: Plan, patterns: Sequence[str]) -> tuple[Plan, list[Kernel]]:
    """The kernels to tune, after a plan of those and of the others that their calls launch."""
    subjects = list(filter(tiles.choices_of, plan.kernels))
    if not subjects:
        raise UserError(
            "None of these kernels has tiles to tune. Include a family such as prefill or decode."
        )
    for pattern in patterns:
        if not any(fnmatchcase(kernel.name, pattern) for kernel in subjects):
            raise UserError(f"--kernel {quote(pattern)} matches no kernel that has tiles to tune.")
    subjects = [k for k in subjects if any(fnmatchcase(k.name, pattern) for pattern in patterns or "*")]
    if len(sms := sorted({kernel.sm for kernel in subjects})) > 1:
        raise UserError(f"Tuning is for one card at a time. Give --sm one of: {', '.join(map(str, sms))}.")
    needers = {need: kernel.family.name for kernel in subjects for need in kernel.family.needs}
    needed = [kernel for kernel in plan.kernels if kernel.family.name in needers and kernel.sm in sms]
    for name in needers.keys() - {kernel.family.name for kernel in needed}:
        raise UserError(f"Calls of {needers[name]} also need the family {name}. Include it.")
    return with_only(plan, {*subjects, *needed}), subjects


def build(plan: Plan, subjects: Sequence[Kernel], count: int, out: Path, tools: Tools, jobs: int) -> None:
    output.refuse_unfit_path(out)
    if any(out.glob("*")) and not (out / _MARKER).exists():
        raise UserError(f"{out} was not made by gen-kernels tune. Give --out an empty folder.")
    study.refuse_foreign(out)
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()
    try:
        with FileLock(out / "lock", blocking=False):
            alternatives = {kernel: search.alternatives(kernel, count) for kernel in subjects}
            _build_study(plan, alternatives, out.resolve(), tools, jobs)
    except Timeout:
        raise UserError(
            f"Another gen-kernels tune is building in {out}. Give --out another folder."
        ) from None


def _build_study(
    plan: Plan, alternatives: Mapping[Kernel, list[Kernel]], out: Path, tools: Tools, jobs: int
) -> None:
    incumbents = _build_library(plan, out, tools, jobs)  # first, as its faults are no candidate's
    faults = screen(plan, list(alternatives.values()), out / "work", tools, jobs)
    libraries: dict[Kernel, str] = {}
    for kernels in abreast([[k for k in others if not faults[k]] for others in alternatives.values()]):
        with _quiet_unless_failing():
            library = _build_library(with_kernels(plan, kernels), out, tools, jobs)
        libraries |= dict.fromkeys(kernels, library)
        console.print(f"Linked {counted(len(libraries), 'candidate')}.")

    subjects = [
        Subject(
            kernel.name,
            search.typical_calls(kernel, reached),
            tiles.shipped_fields(kernel),
            Candidate(tiles.fields_of(kernel), incumbents),
            [Candidate(tiles.fields_of(k), libraries.get(k, ""), faults[k]) for k in alternatives[kernel]],
        )
        for part in plan.families
        for kernel, reached in part.reached.items()
        if kernel in alternatives
    ]
    built = Study(plan.sms[0], subjects)
    study.write(built, out)
    for folder in (out / study.LIBRARIES).iterdir():
        if folder.name not in built.libraries and (names := output.files_of_library(folder)):
            files.remove(folder.parent, (f"{folder.name}/{name}" for name in names))
    console.print(
        f"Built {counted(len(libraries), 'candidate')} for {counted(len(subjects), 'kernel')} in {out}, "
        f"and dropped {len(faults) - len(libraries)}."
    )


@contextmanager
def _quiet_unless_failing() -> Iterator[None]:
    try:
        with console.capture() as said:
            yield
    except UserError as error:
        raise UserError(f"{said.get()}{error}") from None


def _build_library(plan: Plan, out: Path, tools: Tools, jobs: int) -> str:
    """Returns its id. All are built in one place, so that they share their host code."""
    place = out / "work" / "library"
    builder.build(plan, place, tools, builder.Limits(jobs, max_megabytes=math.inf, strict=False))
    manifest = load_manifest(place)
    copy = out / study.LIBRARIES / manifest["id"]
    (copy / "lib").mkdir(parents=True, exist_ok=True)
    for name in output.files_of_library(place):
        files.write_atomically(copy / name, (place / name).read_bytes(), (place / name).stat().st_mode)
    return str(manifest["id"])
