"""What was found for one kernel, and when a candidate counts as faster."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, stdev

from attngen_generator.spec.tuning_table import Row, spelled
from attngen_generator.tune.study import Candidate, Subject

LEAST_GAIN = 1.02
MOST_LOSS = 0.97  # on any one workload
_STANDARD_ERRORS = 3
_LONGEST_FAULT = 300

# For each workload, the microseconds of the incumbent and of the candidate in every turn.
Times = Mapping[str, Sequence[tuple[float, float]]]


@dataclass(frozen=True)
class Comparison:
    speedup: float  # the geometric mean over workloads and turns
    noise: float  # as a share of it
    by_workload: Mapping[str, float]

    @staticmethod
    def of(times: Times) -> "Comparison":
        logs = {name: [math.log(old / new) for old, new in turns] for name, turns in times.items()}
        turns = list(map(fmean, zip(*logs.values(), strict=True)))
        noise = math.expm1(_STANDARD_ERRORS * stdev(turns) / math.sqrt(len(turns)))
        return Comparison(
            math.exp(fmean(turns)), noise, {name: math.exp(median(x)) for name, x in logs.items()}
        )

    @property
    def wins(self) -> bool:
        return self.speedup / (1 + self.noise) >= LEAST_GAIN and min(self.by_workload.values()) >= MOST_LOSS

    def __str__(self) -> str:
        each = ", ".join(f"{name} {speedup:.2f}" for name, speedup in self.by_workload.items())
        return f"{self.speedup:.3f}x +-{self.noise:.1%} ({each})"


@dataclass
class Outcome:
    subject: Subject
    card: str
    fault: str = ""  # of the incumbent, which leaves nothing to compare with
    results: list[tuple[Candidate, Comparison | str]] = field(default_factory=list)  # or a fault
    winner: tuple[Candidate, Comparison] | None = None

    def applied_to(self, rows: Mapping[str, Row]) -> dict[str, Row]:
        """The table, which has a row for the kernel only if its best tiles are not the shipped ones."""
        name, incumbent = self.subject.name, self.subject.incumbent.fields
        if self.fault:
            return dict(rows)
        if self.winner:
            candidate, comparison = self.winner
            row = Row(candidate.fields, f"{comparison.speedup:.2f}x {spelled(incumbent)} on {self.card}")
        elif name in rows and rows[name].fields == incumbent:
            row = rows[name]
        else:
            row = Row(incumbent, f"unbeaten on {self.card}")
        others = {other: kept for other, kept in rows.items() if other != name}
        return others if row.fields == self.subject.shipped else others | {name: row}

    def __str__(self) -> str:
        if self.fault:
            return f"{self.subject.name}\n  NOT TUNED, as its present tiles fail: {self.fault}"
        lines = [
            self.subject.name,
            f"  {'had' if self.winner else 'keeps':<8}{spelled(self.subject.incumbent.fields)}",
        ]
        for candidate, result in self.results:
            won = self.winner and candidate is self.winner[0]
            verdict = "dropped" if isinstance(result, str) else "WINS" if won else "timed"
            detail = " ".join(str(result).split())[:_LONGEST_FAULT]
            lines.append(f"  {verdict:<8}{spelled(candidate.fields)}  {detail}")
        return "\n".join(lines)
