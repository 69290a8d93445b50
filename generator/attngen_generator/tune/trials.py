"""The timing step of tuning: checks every candidate, then times those that pass against the incumbent."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from attngen_families import cards
from attngen_families.errors import UserError
from attngen_generator.console import console, counted, progress
from attngen_generator.tune import study
from attngen_generator.tune.outcome import Comparison, Outcome
from attngen_generator.tune.study import Candidate, Subject
from attngen_generator.tune.workers import CannotStart, Runner

TURNS = 8
FINAL_TURNS = 24
_PASSED = "passed.txt"  # so that a second run need not check them again


class Trials:
    def __init__(self, folder: Path, command: Sequence[str], seconds: float) -> None:
        self._folder, self._study = folder.absolute(), study.read(folder)
        self._command, self._seconds = command, seconds
        self._faults: dict[tuple[str, str], str] = {}  # by kernel and library

    def run(self, jobs: int, on_outcome: Callable[[Outcome], None]) -> None:
        asyncio.run(self._run(jobs, on_outcome))

    async def _run(self, jobs: int, on_outcome: Callable[[Outcome], None]) -> None:
        async with Runner(self._command, self._seconds) as runner:
            await runner.start()
            sm, card_sm = self._study.sm, runner.card["sm"]
            if not cards.runs_on(sm, card_sm):
                raise UserError(
                    f"The candidates in {self._folder} are for SM {sm}, and this card is SM{card_sm}. "
                    f"Build them with `gen-kernels tune --sm {card_sm}`."
                )
            await self._check_all(runner, jobs)
            for subject in self._study.subjects:  # in one process, which has the card to itself
                on_outcome(await self._tune(runner, subject))

    async def _check_all(self, runner: Runner, jobs: int) -> None:
        card, record = runner.card["name"], self._folder / _PASSED
        passed = set(record.read_text(errors="replace").splitlines() if record.exists() else ())
        pending = deque(
            (subject.name, candidate.library)
            for subject in self._study.subjects
            for candidate in (subject.incumbent, *subject.built)
            if f"{subject.name} {candidate.library} {card}" not in passed
        )
        total = len(pending)
        console.print(f"Checking {counted(total, 'kernel')} on {card}.")

        async def check_with(checker: Runner) -> None:
            while pending and await checker.start() and pending:  # others go on while it starts
                kernel, library = pending.popleft()
                show(total - len(pending), total, kernel)
                reply = await checker.ask(job="check", kernel=kernel, library=self._path(library))
                if reply["fault"]:
                    self._faults[kernel, library] = reply["fault"]
                else:
                    with suppress(OSError), record.open("a") as file:  # the folder may be read-only
                        print(kernel, library, card, file=file)

        async def help_out() -> None:
            # A card that admits one process, or has memory for few, leaves the work to those it has.
            with suppress(CannotStart):
                async with Runner(self._command, self._seconds) as helper:
                    await check_with(helper)

        with progress() as show:
            await asyncio.gather(check_with(runner), *(help_out() for _ in range(min(jobs, total) - 1)))

    async def _tune(self, runner: Runner, subject: Subject) -> Outcome:
        outcome = Outcome(subject, runner.card["name"], self._fault(subject, subject.incumbent))
        if outcome.fault:
            return outcome
        results = [
            self._fault(subject, candidate) or await self._compare(runner, subject, candidate, TURNS)
            for candidate in subject.candidates
        ]
        # The best of many is likely to have been lucky, so it must win a second time.
        leads = {i: r.speedup for i, r in enumerate(results) if isinstance(r, Comparison) and r.wins}
        for index in sorted(leads, key=leads.__getitem__, reverse=True):
            final = results[index] = await self._compare(
                runner, subject, subject.candidates[index], FINAL_TURNS
            )
            if isinstance(final, Comparison) and final.wins:
                outcome.winner = subject.candidates[index], final
                break
        outcome.results = list(zip(subject.candidates, results, strict=True))
        return outcome

    async def _compare(
        self, runner: Runner, subject: Subject, rival: Candidate, turns: int
    ) -> Comparison | str:
        reply = await runner.ask(
            job="time",
            kernel=subject.name,
            library=self._path(rival.library),
            incumbent=self._path(subject.incumbent.library),
            calls=subject.calls,
            turns=turns,
        )
        return reply["fault"] or Comparison.of(reply["times"])

    def _fault(self, subject: Subject, candidate: Candidate) -> str:
        return candidate.fault or self._faults.get((subject.name, candidate.library), "")

    def _path(self, library: str) -> str:
        return str(self._folder / study.LIBRARIES / library)
