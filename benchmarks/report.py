"""Turns measured rows into a table and a plot. Needs neither torch nor a GPU."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .rows import RECORDED_ON, ROWS, Row

FORMAT_VERSION = 1
HEADER = (
    "| Row | Workload | µs | Rate | Ratio | Floor | Target | Against (µs) | Difference | Scratch MB |\n"
    + "|---" * 10
    + "|"
)


@dataclass(frozen=True)
class Score:
    """One measured row, judged."""

    result: dict[str, Any]
    card: str

    @property
    def row(self) -> Row:
        return ROWS[self.result["row"]]

    @property
    def ours(self) -> float | None:
        time: float | None = self.result["us"].get("attngen")
        return time

    @property
    def others(self) -> dict[str, float]:
        times = {name: time for name, time in self.result["us"].items() if name != "attngen"}
        recorded = self.row.recorded if self.card == RECORDED_ON else {}
        return times | {f"{name} (recorded)": time for name, time in recorded.items() if name not in times}

    @property
    def ratio(self) -> float | None:
        if self.ours is None or not self.others or self.row.host_limit is not None:
            return None
        return min(self.others.values()) / self.ours

    @property
    def verdict(self) -> str:
        if self.row.host_limit is not None and self.ours is not None:
            return f"≤ {self.row.host_limit} µs {'ok' if self.ours <= self.row.host_limit else 'MISSED'}"
        if self.row.floor is None or self.ratio is None:
            return ""
        return f"{self.row.floor:.2f} {'ok' if self.ratio >= self.row.floor else 'MISSED'}"

    @property
    def progress(self) -> str:
        if self.row.target is None or self.ratio is None:
            return ""
        return f"{self.row.target:.2f} {'reached' if self.ratio >= self.row.target else 'short'}"

    @property
    def rate(self) -> str:
        if self.ours is None or self.row.host_limit is not None:
            return ""
        if self.result["flops"]:
            return f"{self.result['flops'] / self.ours / 1e6:.0f} TFLOP/s"
        return f"{self.result['bytes'] / self.ours / 1e3:.0f} GB/s" if self.result["bytes"] else ""

    def line(self) -> str:
        """A line of the table. Difference is the largest relative distance from another's result."""
        differences = self.result["difference"].values()
        cells = (
            self.row.name,
            self.row.about,
            "failed" if self.ours is None else f"{self.ours:.1f}",
            self.rate,
            "" if self.ratio is None else f"{self.ratio:.3f}",
            self.verdict,
            self.progress,
            ", ".join(f"{name} {time:.1f}" for name, time in self.others.items()),
            f"{max(differences, key=lambda x: math.inf if math.isnan(x) else x):.4f}" if differences else "",
            f"{self.result['scratch_bytes'] / 1e6:.1f}" if "scratch_bytes" in self.result else "",
        )
        return f"| {' | '.join(cells)} |"


def plot(scores: list[Score], path: Path) -> None:
    from matplotlib.figure import Figure

    ratios = [(score, score.ratio) for score in scores if score.ratio is not None]
    figure = Figure(figsize=(9, 1.2 + 0.27 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for place, (score, ratio) in enumerate(ratios):
        floor = score.row.floor
        colour = "tab:gray" if floor is None else "tab:blue" if ratio >= floor else "tab:red"
        bars = axes.barh(place, ratio, color=colour)
        axes.bar_label(bars, [f"{ratio:.2f} of {min(score.others, key=score.others.__getitem__)}"], padding=4)
        if floor is not None:
            axes.vlines(floor, place - 0.4, place + 0.4, color="black")
        if score.row.target is not None:
            axes.vlines(score.row.target, place - 0.4, place + 0.4, color="tab:orange")
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(ratios)), [f"{score.row.name}  {score.row.about}" for score, _ in ratios])
    axes.margins(x=0.3, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("attngen's speed, relative to the fastest alternative (floors are black, targets orange)")
    axes.set_title(", ".join(sorted({score.card for score in scores})))
    figure.savefig(path)
