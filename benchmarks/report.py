"""Turns measured rows into a table and a plot. Needs neither torch nor a GPU."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.rows import RECORDED_ON, ROWS, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
HEADER = (
    "| Row | Workload | µs | Rate | Ratio | Floor | Target | Against (µs) | Difference | Scratch MB |\n"
    + "|---" * 10
    + "|"
)
# Candidates whose keys in the measurements do not explain themselves.
TITLES = {
    "fa2": "FlashAttention-2",
    "fa3": "FlashAttention-3",
    "fa3_cascade": "FlashAttention-3 in two passes",
    "sageattention": "SageAttention 2",
    "fastvideo": "FastVideo",
    "vllm_fa3": "vLLM's FlashAttention-3",
    "cudnn": "cuDNN",
    "deep_gemm": "DeepGEMM",
    "flash_mla": "FlashMLA",
    "vllm_flash_mla": "vLLM's FlashMLA",
    "flashinfer": "FlashInfer",
    "flex": "FlexAttention",
    "torch": "PyTorch",
    "pytorch": "PyTorch",
    "apart": "two calls",
    "one_pass": "one pass",
    "bf16 q": "bf16 queries",
}


@dataclass(frozen=True)
class Score:
    """One measured row, judged."""

    result: dict[str, Any]
    card: str
    takes_recorded: bool = True  # whether a time from another run may stand in for an absent peer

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
        recorded = self.row.recorded if self.takes_recorded and self.card == RECORDED_ON else {}
        return times | {f"{name} (recorded)": time for name, time in recorded.items() if name not in times}

    @property
    def rival(self) -> str:
        """The title of the fastest other candidate."""
        fastest = min(self.others, key=self.others.__getitem__)
        return TITLES.get(fastest, fastest)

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
        cells = (
            self.row.name,
            self.row.about,
            "failed" if self.ours is None else f"{self.ours:.1f}",
            self.rate,
            "" if self.ratio is None else f"{self.ratio:.3f}",
            self.verdict,
            self.progress,
            ", ".join(f"{name} {time:.1f}" for name, time in self.others.items()),
            largest_difference(self.result),
            f"{self.result['scratch_bytes'] / 1e6:.1f}" if "scratch_bytes" in self.result else "",
        )
        return f"| {' | '.join(cells)} |"


def largest_difference(result: dict[str, Any]) -> str:
    differences = result["difference"].values()
    return f"{max(differences, key=lambda x: math.inf if math.isnan(x) else x):.4f}" if differences else ""


def chart(scores: list[Score]) -> "Figure":
    """A bar for each score's ratio. All must have one."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.7 + 0.27 * len(scores)), layout="constrained")
    axes = figure.subplots()
    for place, score in enumerate(scores):
        assert score.ratio is not None
        bars = axes.barh(place, score.ratio, color="#5c7cd6" if round(score.ratio, 2) >= 1 else "#e8a25c")
        label = f"{score.ratio:.2f} of {score.rival}"
        axes.bar_label(bars, [label], padding=4, fontsize=9, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    axes.set_yticks(range(len(scores)), [score.row.about for score in scores])
    axes.set_ylim(max(len(scores), 1) - 0.4, -0.6)
    axes.margins(x=0.55)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("attngen's speed, relative to the fastest alternative")
    return figure


def plot(scores: list[Score], path: Path) -> None:
    """The chart, with each row's floor and target."""
    scores = [score for score in scores if score.ratio is not None]
    figure = chart(scores)
    (axes,) = figure.axes
    for place, score in enumerate(scores):
        for mark, colour in ((score.row.floor, "black"), (score.row.target, "tab:red")):
            if mark is not None:
                axes.vlines(mark, place - 0.4, place + 0.4, color=colour)
    cards = ", ".join(sorted({score.card for score in scores}))
    figure.suptitle(f"{cards} (floors are black, targets red)")
    figure.set_figheight(figure.get_figheight() + 0.4)
    figure.savefig(path)
