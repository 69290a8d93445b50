"""The timing step of tuning: times every candidate against the incumbent, and checks those that win."""

import asyncio
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from attngen_families import cards
from attngen_families.errors import UserError
from attngen_families.release import Json
from attngen_generator.console import console, counted
from attngen_generator.deploy.worker import Worker, harness_command
from attngen_generator.tune import study
from attngen_generator.tune.outcome import Comparison, Outcome
from attngen_generator.tune.study import Candidate, Subject

TURNS = 6
FINAL_TURNS = 24


def worker_command(device: str) -> list[str]:
    refusal = "Timing needs PyTorch, which is not installed. Install torch, or give --build-only."
    return harness_command("tune_worker", device, refusal)


def run(folder: Path, command: Sequence[str], seconds: float, on_outcome: Callable[[Outcome], None]) -> None:
    """One kernel after another, in one process, which has the card to itself."""
    built = study.read(folder)

    async def run_all() -> None:
        async with Worker(command, seconds) as worker:
            await worker.start()
            if not cards.runs_on(built.sm, card_sm := worker.card["sm"]):
                raise UserError(
                    f"The candidates in {folder} are for SM {built.sm}, and this card is SM{card_sm}. "
                    f"Build them with `gen-kernels tune --sm {card_sm}`."
                )
            console.print(f"Timing {counted(len(built.subjects), 'kernel')} on {worker.card['name']}.")
            for subject in built.subjects:
                on_outcome(await _Trial(subject, folder.absolute(), worker).run())

    asyncio.run(run_all())


class _IncumbentFails(Exception):
    pass


class _Trial:
    def __init__(self, subject: Subject, folder: Path, worker: Worker) -> None:
        self._subject, self._folder, self._worker = subject, folder, worker
        self._is_prepared = False

    async def run(self) -> Outcome:
        outcome = Outcome(self._subject, self._worker.card["name"])
        try:
            await self._fill(outcome)
        except _IncumbentFails as fault:
            return Outcome(self._subject, outcome.card, str(fault))
        return outcome

    async def _fill(self, outcome: Outcome) -> None:
        candidates = self._subject.candidates
        results = [candidate.fault or await self._compare(candidate, TURNS) for candidate in candidates]
        # The best of many is likely to have been lucky, so it must win a second time.
        leads = {i: r.speedup for i, r in enumerate(results) if isinstance(r, Comparison) and r.wins}
        for index in sorted(leads, key=leads.__getitem__, reverse=True):
            final = results[index] = await self._compare(candidates[index], FINAL_TURNS)
            if isinstance(final, str) or not final.wins:
                continue
            if fault := (await self._ask("check", candidates[index]))["fault"]:
                results[index] = fault
                continue
            outcome.winner = candidates[index], final
            break
        outcome.results = list(zip(candidates, results, strict=True))
        if any(isinstance(result, str) and candidate.library for candidate, result in outcome.results):
            await self._require("check")  # the fault may be the kernel's, whatever its tiles

    async def _compare(self, rival: Candidate, turns: int) -> Comparison | str:
        if not self._is_prepared:
            await self._require("prepare", calls=self._subject.calls)
            self._is_prepared = True
        reply = await self._ask("time", rival, turns=turns)
        return reply["fault"] or Comparison.of(reply["times"])

    async def _require(self, job: str, **details: object) -> None:
        if fault := (await self._ask(job, self._subject.incumbent, **details))["fault"]:
            raise _IncumbentFails(fault)

    async def _ask(self, job: str, candidate: Candidate, **details: object) -> Json:
        """The reply's `fault` is None if all went well."""
        library = str(self._folder / study.LIBRARIES / candidate.library)
        request = {"job": job, "kernel": self._subject.name, "library": library, **details}
        reply = await self._worker.ask(json.dumps(request))
        if "lost" in reply:
            reply["fault"] = f"{'hangs' if reply['lost'] == 'hung' else 'crashes'}: {reply['fault']}"
        if reply["fault"]:
            self._is_prepared = False  # the process may be new, or its tensors overwritten
        return reply
