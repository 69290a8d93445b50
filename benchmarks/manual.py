"""The manual's tables and charts, as Markdown. `only` picks rows as `--only` does."""

import base64
import io
import json
import re
from pathlib import Path

from benchmarks import report
from benchmarks.report import TITLES, Score

MEASUREMENTS = Path(__file__).with_name("h100.json")
_HEADLINES = {
    "16-bit prefill": "P|V",
    "Decode": "D",
    "Odd shapes of both": "Z",
    "FP8 prefill": "F[12]",
    "MLA": "M[1235]",
    "The indexer's logits": "I[12](-short|-one|-fp4|-page32|-drafts|-256)?$",
}


def scores(only: str) -> list[Score]:
    """The rows that ran, set against nothing but what ran beside them."""
    run = json.loads(MEASUREMENTS.read_text())
    results = (result for result in run["results"] if re.match(only, result["row"]))
    return [
        Score(result, run["card"], takes_recorded=False) for result in results if "attngen" in result["us"]
    ]


def headlines() -> str:
    """The README's table."""
    lines = ["| Workloads | Against | Speed, relative to that | Best rate |", "|---|---|---|---|"]
    for name, only in _HEADLINES.items():
        group = [score for score in scores(only) if score.ratio]
        ratios = [score.ratio for score in group if score.ratio]
        rivals = ", ".join(sorted({score.rival for score in group}))
        rates = [score.rate.split() for score in group if score.rate]
        units = sorted({unit for _, unit in rates}, reverse=True)
        best = ", ".join(f"{max(int(n) for n, of in rates if of == unit)} {unit}" for unit in units)
        lines.append(f"| {name} | {rivals} | {min(ratios):.2f} to {max(ratios):.2f} | {best} |")
    return "\n".join(lines)


def table(only: str) -> str:
    command = f"`python -m benchmarks --only '{only}'`"
    rows = [_cells(score) for score in scores(only)]
    if not rows:
        return f"The stored run does not have these workloads. {command} measures them."
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    rule = ["---" if heading in ("Workload", "Against (µs)") else "--:" for heading in headings]
    lines = [headings, rule, *([row[heading] for heading in headings] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n<small>To measure: {command}</small>"


def chart(only: str) -> str:
    drawing = io.BytesIO()
    report.chart([score for score in scores(only) if score.ratio]).savefig(drawing, format="svg")
    address = f"data:image/svg+xml;base64,{base64.b64encode(drawing.getvalue()).decode()}"
    return f"![The ratios of the next table, as bars]({address})"


def _cells(score: Score) -> dict[str, str]:
    others = sorted(score.others.items(), key=lambda other: other[1])
    return {
        "Workload": score.row.about,
        "µs": f"{score.ours:.1f}",
        "Rate": score.rate.replace(" ", "&nbsp;"),
        "Against (µs)": "<br>".join(f"{TITLES.get(name, name)}: {time:.1f}" for name, time in others),
        "Ratio": "" if score.ratio is None else f"{score.ratio:.2f}",
    }
