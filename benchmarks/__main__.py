"""Times attngen and its peers on the rows of benchmarks/workloads/*.yaml, and prints a Markdown table."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import FORMAT_VERSION, HEADER, Score, plot
from benchmarks.rows import ROWS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="REGEX", help="rows whose names start with a match, such as 'P[1-4]|D'")
    add("--peers", default="", metavar="REGEX", help="which peers to run, such as 'fa3|cudnn' (default: all)")
    add("--json", type=Path, metavar="FILE", help="store the measurements")
    add("--load", type=Path, metavar="FILE", help="report stored measurements; needs no GPU")
    add("--plot", type=Path, metavar="FILE", help="draw the ratios, as SVG or PNG; needs matplotlib")
    add("--profile", action="store_true", help="time nothing, but run each call once for Nsight Compute")
    arguments = parser.parse_args()
    if arguments.profile and (arguments.json or arguments.load or arguments.plot):
        parser.error("--profile takes no measurements, so it cannot go with --json, --load or --plot")
    try:
        re.compile(arguments.peers)
        arguments.rows = list(filter(re.compile(arguments.only).match, ROWS))
    except re.error as error:
        parser.error(f"{error.pattern!r} is not a regular expression: {error}")
    if not arguments.rows:
        parser.error(f"--only {arguments.only!r} matches none of {', '.join(ROWS)}")
    return arguments


def run_profiled(rows: list[str], peers: str) -> None:
    from benchmarks.measure import profile, require_gpu

    require_gpu()
    for name in rows:
        profile(ROWS[name], peers)


def measured(rows: list[str], peers: str, path: Path | None) -> Iterator[Score]:
    import torch

    from benchmarks.measure import measure, require_gpu

    require_gpu()
    card, results = torch.cuda.get_device_name(), []
    for name in rows:
        results.append(measure(ROWS[name], peers))
        if path:  # after every row, so that a run cut short keeps what it has
            run = {"version": FORMAT_VERSION, "card": card, "torch": torch.__version__, "results": results}
            path.write_text(json.dumps(run, indent=1) + "\n")
        yield Score(results[-1], card)


def loaded(rows: list[str], path: Path) -> Iterator[Score]:
    try:
        run = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {path}: {error}")
    if not isinstance(run, dict) or run.get("version") != FORMAT_VERSION:
        sys.exit(f"{path} does not hold measurements of format version {FORMAT_VERSION}")
    return (Score(result, run["card"]) for result in run["results"] if result["row"] in rows)


def main() -> None:
    arguments = parse_arguments()
    if arguments.profile:
        return run_profiled(arguments.rows, arguments.peers)
    if arguments.load:
        source = loaded(arguments.rows, arguments.load)
    else:
        source = measured(arguments.rows, arguments.peers, arguments.json)
    scores: list[Score] = []
    for score in source:
        if not scores:
            print(f"{score.card}\n\n{HEADER}")
        scores.append(score)
        print(score.line(), flush=True)
        for candidate, error in score.result["errors"].items():
            print(f"{score.row.name}, {candidate}: {error}", file=sys.stderr, flush=True)
    if arguments.plot:
        plot(scores, arguments.plot)


if __name__ == "__main__":
    main()
