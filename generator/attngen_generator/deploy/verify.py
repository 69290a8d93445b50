"""Runs the kernels of a library on this machine's card, in processes that may hang or crash."""

import asyncio
import os
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from textwrap import indent
from typing import Literal

from attngen_families import cards
from attngen_families.errors import UserError, quote
from attngen_families.release import Json
from attngen_generator.build import record
from attngen_generator.deploy.worker import CannotStart, Worker, harness_command
from attngen_generator.plan.manifest import load_manifest

JSON_VERSION = 1
USUAL_JOBS = 4  # more would only queue for the card
USUAL_SECONDS = 60
BYTES_PER_JOB = 9 << 30  # of the card's memory, at most

Status = Literal["passed", "failed", "hung", "crashed", "not run"]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float = 0
    detail: str = ""
    # Of a gated kernel and its stand-in, by back end.
    microseconds: dict[str, float] = field(default_factory=dict)

    @property
    def timings(self) -> record.Timings | None:
        own = [time for backend, time in self.microseconds.items() if backend != "portable"]
        return (own[0], self.microseconds["portable"]) if own else None

    @property
    def is_faster(self) -> bool:
        return self.timings is not None and record.is_faster(self.timings)

    def __str__(self) -> str:
        if self.microseconds:
            times = ", ".join(f"{backend} {time:,.0f} µs" for backend, time in self.microseconds.items())
            return f"{'admitted' if self.is_faster else 'slower':<9}{self.name} ({times})"
        if self.status == "passed":
            return f"passed   {self.name} ({self.seconds:.1f} s)"
        if self.status == "not run":
            return f"not run  {self.name} ({self.detail})"
        return f"{self.status.upper():<9}{self.name}\n{indent(self.detail, ' ' * 9)}"


_Task = Callable[[Worker, str], Awaitable[Result]]


@dataclass
class Report:
    library: Path
    id: str
    card: Json = field(default_factory=dict)
    results: dict[str, Result] = field(default_factory=dict)
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return all(result.status in ("passed", "not run") for result in self.results.values())

    @property
    def counts(self) -> Counter[str]:
        return Counter(result.status for result in self.results.values())

    def summary(self) -> str:
        counts = ", ".join(f"{count} {status}" for status, count in self.counts.most_common())
        verdict = "Verified" if self.passed else "NOT verified"
        return f"{verdict} on {self.card['name']} (SM{self.card['sm']}) in {self.seconds:.0f} s: {counts}."

    def as_json(self) -> Json:
        return {
            "version": JSON_VERSION,
            "library": str(self.library),
            "id": self.id,
            "card": self.card,
            "passed": self.passed,
            "seconds": self.seconds,
            "counts": self.counts,
            "kernels": [asdict(result) | {"admitted": result.is_faster} for result in self.results.values()],
        }


def worker_command(device: str) -> list[str]:
    refusal = "verify compares kernels with PyTorch, which is not installed. Install torch."
    return harness_command("verify_worker", device, refusal)


class Verification:
    """`on_result` hears of each kernel as soon as its result is known.

    A card with less than `least_free_bytes` of free memory is refused.
    """

    def __init__(
        self,
        library: Path,
        patterns: Sequence[str],
        seconds: float,
        on_result: Callable[[Result], None],
        least_free_bytes: int = 0,
    ) -> None:
        manifest = load_manifest(library)
        self._sms: list[int] = manifest["sms"]
        self._kernels = _matching(manifest["kernels"], patterns)
        self._record_path = library / record.name_in(manifest)
        self._seconds, self._on_result = seconds, on_result
        self._least_free_bytes = least_free_bytes
        self._report = Report(library.absolute(), manifest["id"])
        self._pending = deque(self._kernels)
        self._failure_to_start = ""

    def run(self, command: Sequence[str], jobs: int) -> Report:
        report, start = self._report, time.monotonic()
        asyncio.run(self._run_pending(command, self._check, jobs))
        gated = [k for k in self._kernels if k["gated"] and report.results[k["name"]].status != "not run"]
        if gated and report.card["name"] != "CPU":
            self._admit(command, gated)
        report.results = {kernel["name"]: report.results[kernel["name"]] for kernel in self._kernels}
        report.seconds = round(time.monotonic() - start, 2)
        return report

    def _admit(self, command: Sequence[str], gated: list[Json]) -> None:
        """Times those that passed, with the card to themselves, and records every verdict."""
        results = self._report.results
        self._pending = deque(kernel for kernel in gated if results[kernel["name"]].status == "passed")
        asyncio.run(self._run_pending(command, self._time, jobs=1))
        verdicts = {kernel["name"]: results[kernel["name"]].timings for kernel in gated}
        record.update(self._record_path, self._report.card["name"], verdicts)

    async def _run_pending(self, command: Sequence[str], task: _Task, jobs: int) -> None:
        count = min(jobs, len(self._pending))
        await asyncio.gather(*(self._keep_a_worker_busy(command, task) for _ in range(count)))
        if not self._report.card:
            raise UserError(self._failure_to_start)
        for kernel in self._pending:  # as when a fault has taken the card off the bus
            self._record(Result(kernel["name"], "crashed", detail=self._failure_to_start))

    async def _keep_a_worker_busy(self, command: Sequence[str], task: _Task) -> None:
        environment = os.environ | {"ATTNGEN_LIBRARY": str(self._report.library)}
        try:
            async with Worker(command, self._seconds, environment) as worker:
                while self._pending and await worker.start():
                    if not self._report.card:
                        self._accept(worker.card)
                    if self._pending:  # others go on while it starts
                        self._record(await task(worker, self._pending.popleft()["name"]))
        except CannotStart as failure:
            # A card that admits one process, or has memory for few, leaves the work to those it has.
            self._failure_to_start = str(failure)

    def _accept(self, card: Json) -> None:
        if (free := card.pop("free_bytes")) < self._least_free_bytes:
            raise UserError(
                f"The card has {free / 2**30:.1f} GiB free, and the checks may take "
                f"{self._least_free_bytes / 2**30:g}."
            )
        self._set_aside_other_sms(card["sm"])  # first, so that its refusal stops every worker
        self._report.card = card

    def _set_aside_other_sms(self, card_sm: int) -> None:
        """A card gets the kernels of the highest minor version that it can run."""
        sm = cards.best_sm(self._sms, card_sm)
        if sm is None:
            raise UserError(
                f"The library in {self._report.library} is for SM {','.join(map(str, self._sms))}, and this "
                f"card is SM{card_sm}. Use one built with `gen-kernels --sm {card_sm}`."
            )
        self._pending = deque(kernel for kernel in self._kernels if kernel["sm"] == sm)
        if not self._pending:
            raise UserError(f"--kernel matches none of this card's kernels, whose names hold sm{sm}.")
        for kernel in self._kernels:
            if kernel["sm"] != sm:
                self._record(Result(kernel["name"], "not run", detail=f"for SM{kernel['sm']}"))

    async def _check(self, worker: Worker, name: str) -> Result:
        start = time.monotonic()
        reply = await worker.ask(name)
        status: Status = reply.get("lost", "passed" if reply["fault"] is None else "failed")
        return Result(name, status, round(time.monotonic() - start, 2), reply["fault"] or "")

    async def _time(self, worker: Worker, name: str) -> Result:
        reply = await worker.ask(f"time {name}")
        if "lost" in reply:
            return Result(name, reply["lost"], detail=f"While it was timed: {reply['fault']}")
        return replace(self._report.results[name], microseconds=reply["microseconds"])

    def _record(self, result: Result) -> None:
        self._report.results[result.name] = result
        self._on_result(result)


def _matching(kernels: list[Json], patterns: Sequence[str]) -> list[Json]:
    wanted: set[str] = set()
    for pattern in patterns or ["*"]:
        if not (names := {kernel["name"] for kernel in kernels if fnmatchcase(kernel["name"], pattern)}):
            raise UserError(f"--kernel {quote(pattern)} matches no kernel. Try a pattern such as 'decode_*'.")
        wanted |= names
    return [kernel for kernel in kernels if kernel["name"] in wanted]
