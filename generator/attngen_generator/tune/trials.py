"""The timing step of tuning: checks every candidate, then times those that pass against the incumbent."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from attngen_families import cards
from attngen_families.errors import UserError
from attngen_families.release import Json
from attngen_generator.console import console, counted, progress
from attngen_generator.deploy.worker import CannotStart, Worker, harness_command
from attngen_generator.tune import study
from attngen_generator.tune.outcome import Comparison, Outcome
from attngen_generator.tune.study import Candidate, Subject

TURNS = 8
FINAL_TURNS = 24
_PASSED = "passed.txt"  # so that a second run need not check them again


def worker_command(device: str) -> list[str]:
    refusal = "Timing needs PyTorch, which is not installed. Install torch, or give --build-only."
    return harness_command("tune_worker", device, refusal)


async def _ask(worker: Worker, **request: object) -> Json:
    """The reply's `fault` is None if all went well."""
    reply = await worker.ask(json.dumps(request))
    if "lost" in reply:
        reply["fault"] = f"{'hangs' if reply['lost'] == 'hung' else 'crashes'}: {reply['fault']}"
    return reply


class Trials:
    def __init__(self, folder: Path, command: Sequence[str], seconds: float) -> None:
        self._folder, self._study = folder.absolute(), study.read(folder)
        self._command, self._seconds = command, seconds
        self._faults: dict[tuple[str, str], str] = {}  # by kernel and library

    def run(self, jobs: int, on_outcome: Callable[[Outcome], None]) -> None:
        asyncio.run(self._run(jobs, on_outcome))

    async def _run(self, jobs: int, on_outcome: Callable[[Outcome], None]) -> None:
        async with Worker(self._command, self._seconds) as worker:
            await worker.start()
            sm, card_sm = self._study.sm, worker.card["sm"]
            if not cards.runs_on(sm, card_sm):
                raise UserError(
                    f"The candidates in {self._folder} are for SM {sm}, and this card is SM{card_sm}. "
                    f"Build them with `gen-kernels tune --sm {card_sm}`."
                )
            await self._check_all(worker, jobs)
            for subject in self._study.subjects:  # in one process, which has the card to itself
                on_outcome(await self._tune(worker, subject))

    async def _check_all(self, worker: Worker, jobs: int) -> None:
        card, record = worker.card["name"], self._folder / _PASSED
        passed = set(record.read_text(errors="replace").splitlines() if record.exists() else ())
        pending = deque(
            (subject.name, candidate.library)
            for subject in self._study.subjects
            for candidate in (subject.incumbent, *subject.built)
            if f"{subject.name} {candidate.library} {card}" not in passed
        )
        total = len(pending)
        console.print(f"Checking {counted(total, 'kernel')} on {card}.")

        async def check_with(checker: Worker) -> None:
            while pending and await checker.start() and pending:  # others go on while it starts
                kernel, library = pending.popleft()
                show(total - len(pending), total, kernel)
                reply = await _ask(checker, job="check", kernel=kernel, library=self._path(library))
                if reply["fault"]:
                    self._faults[kernel, library] = reply["fault"]
                else:
                    with suppress(OSError), record.open("a") as file:  # the folder may be read-only
                        print(kernel, library, card, file=file)

        async def help_out() -> None:
            # A card that admits one process, or has memory for few, leaves the work to those it has.
            with suppress(CannotStart):
                async with Worker(self._command, self._seconds) as helper:
                    await check_with(helper)

        with progress() as show:
            await asyncio.gather(check_with(worker), *(help_out() for _ in range(min(jobs, total) - 1)))

    async def _tune(self, worker: Worker, subject: Subject) -> Outcome:
        outcome = Outcome(subject, worker.card["name"], self._fault(subject, subject.incumbent))
        if outcome.fault:
            return outcome
        results = [
            self._fault(subject, candidate) or await self._compare(worker, subject, candidate, TURNS)
            for candidate in subject.candidates
        ]
        # The best of many is likely to have been lucky, so it must win a second time.
        leads = {i: r.speedup for i, r in enumerate(results) if isinstance(r, Comparison) and r.wins}
        for index in sorted(leads, key=leads.__getitem__, reverse=True):
            final = results[index] = await self._compare(
                worker, subject, subject.candidates[index], FINAL_TURNS
            )
            if isinstance(final, Comparison) and final.wins:
                outcome.winner = subject.candidates[index], final
                break
        outcome.results = list(zip(subject.candidates, results, strict=True))
        return outcome

    async def _compare(
        self, worker: Worker, subject: Subject, rival: Candidate, turns: int
    ) -> Comparison | str:
        reply = await _ask(
            worker,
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
