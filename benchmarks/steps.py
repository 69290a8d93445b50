"""Times attngen against FlashAttention-3 on engine steps drawn at random, which cannot be tuned to."""

import argparse
import json
import random
import re
import statistics
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.inputs import Reservoir
from benchmarks.measure import measure, require_gpu
from benchmarks.report import TITLES, largest_difference
from benchmarks.rows import Row

Shape = tuple[int, int, int]  # query heads, KV heads and head size

# What tensor parallelism of 1 to 8 leaves of today's models.
SHAPES = "32/8 64/8 16/2 8/1 32/4 16/2/256 16/8/256 64/8/64 8/1/64"
_HEADER = "| Seed | Step | µs | Ratio | Against (µs) | Difference |\n" + "|---" * 6 + "|"


@dataclass(frozen=True)
class Step:
    """A request is (count, queries, keys), as workloads.engine.step takes it."""

    seed: int
    decodes: list[tuple[int, int, int]]
    prompts: list[tuple[int, int, int]]
    shape: Shape
    dtype: str  # of the queries and the cache
    window_left: int | None
    page_size: int

    @classmethod
    def draw(cls, seed: int, shapes: Sequence[Shape]) -> "Step":
        dice = random.Random(seed)

        def up_to(longest: int) -> int:
            return int(longest ** dice.uniform(0.6, 1))

        batch, queries = dice.choice([0, 3, 24, 90, 300]), dice.choice([1, 1, 3])
        decodes = [(1, queries, queries + up_to(20_000)) for _ in range(batch)]
        prompts = []
        for _ in range(max(dice.choice([0, 1, 2, 6]), 0 if decodes else 1)):
            chunk, cached = up_to(3000), dice.choice([0, up_to(40_000)])
            prompts.append((1, chunk, cached + chunk))
        return cls(
            seed,
            decodes,
            prompts,
            shape=dice.choice(shapes),
            dtype=dice.choice(["bf16", "bf16", "bf16", "fp8"]),
            window_left=dice.choice([None, None, None, 1023]),
            page_size=dice.choice([1, 16, 16, 64]),
        )

    @property
    def about(self) -> str:
        parts = [f"{chunk} over {keys}" for _, chunk, keys in self.prompts]
        if self.decodes:
            mean = sum(keys for *_, keys in self.decodes) // len(self.decodes)
            parts.insert(0, f"{len(self.decodes)} x {self.decodes[0][1]} over about {mean}")
        window = "" if self.window_left is None else f", window of {self.window_left + 1}"
        shape = "/".join(map(str, self.shape))
        return f"{', '.join(parts)}; {shape}, {self.dtype}, pages of {self.page_size}{window}"

    def row(self, **more: Any) -> Row:
        arguments = dict(zip(("heads", "kv_heads", "dim"), self.shape, strict=True)) | more
        arguments |= {"requests": self.decodes + self.prompts, "cache": self.dtype, "queries": self.dtype}
        arguments |= {"window_left": self.window_left, "page_size": self.page_size}
        return Row(str(self.seed), "engine", self.about, "step", arguments)


@dataclass(frozen=True)
class Outcome:
    step: Step
    result: dict[str, Any]  # as measure() gives it

    @property
    def others(self) -> dict[str, float]:
        return {name: time for name, time in self.result["us"].items() if name != "attngen"}

    @property
    def ratio(self) -> float | None:
        ours: float | None = self.result["us"].get("attngen")
        return min(self.others.values()) / ours if ours and self.others else None

    def line(self) -> str:
        ours = self.result["us"].get("attngen")
        cells = (
            str(self.step.seed),
            self.step.about,
            "failed" if ours is None else f"{ours:.1f}",
            "" if self.ratio is None else f"{self.ratio:.3f}",
            ", ".join(f"{name} {time:.1f}" for name, time in self.others.items()),
            largest_difference(self.result),
        )
        return f"| {' | '.join(cells)} |"


def summary(outcomes: Sequence[Outcome]) -> str:
    rated = [(outcome.ratio, outcome.step) for outcome in outcomes if outcome.ratio]
    lines = []
    if rated:
        ratios = [ratio for ratio, _ in rated]
        least, worst = min(rated, key=lambda pair: pair[0])
        peers = Counter(name for outcome in outcomes if outcome.ratio for name in outcome.others)
        lines += [
            f"Geometric mean of {len(rated)} steps: {statistics.geometric_mean(ratios):.3f}. "
            f"Behind on {sum(ratio < 1 for ratio in ratios)}.",
            f"Worst: {least:.3f}, seed {worst.seed}: {worst.about}.",
            f"Against: {', '.join(f'{TITLES[name]} on {count}' for name, count in peers.items())}.",
        ]
    if unrated := [str(outcome.step.seed) for outcome in outcomes if not outcome.ratio]:
        lines.append(f"Left out, as attngen or every peer did not run: seeds {', '.join(unrated)}.")
    return "\n".join(lines)


def parse_shape(text: str) -> Shape:
    found = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)(?:/([1-9]\d*))?", text)
    if not found or int(found[1]) % int(found[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not Q/KV or Q/KV/SIZE, with Q a multiple of KV")
    return int(found[1]), int(found[2]), int(found[3] or 128)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**9), help="of the first step (default: a fresh one)")
    add("--count", type=int, default=90, help="how many steps, with consecutive seeds (default: 90)")
    add(
        "--heads",
        type=parse_shape,
        nargs="+",
        default=[parse_shape(text) for text in SHAPES.split()],
        metavar="Q/KV[/SIZE]",
        help=f"head shapes to draw from; the size is 128 unless given (default: {SHAPES})",
    )
    add("--json", type=Path, metavar="FILE", help="store the steps and their measurements, a line each")
    arguments = parser.parse_args()
    if arguments.count < 1:
        parser.error(f"--count must be at least 1, got {arguments.count}")
    return arguments


def measured(steps: Sequence[Step]) -> Iterator[Outcome]:
    reservoir = Reservoir()
    for step in steps:
        yield Outcome(step, measure(step.row(reservoir=reservoir), wanted_peers=""))


def main() -> None:
    arguments = parse_arguments()
    require_gpu()
    print(f"{torch.cuda.get_device_name()}, --seed {arguments.seed}\n\n{_HEADER}")
    steps = [Step.draw(arguments.seed + i, arguments.heads) for i in range(arguments.count)]
    told: set[tuple[str, str]] = set()  # an absent peer fails alike on every step
    outcomes, stored = [], ""
    for outcome in measured(steps):
        outcomes.append(outcome)
        print(outcome.line(), flush=True)
        for failure in outcome.result["errors"].items() - told:
            print(f"{outcome.step.seed}, {': '.join(failure)}", file=sys.stderr, flush=True)
            told.add(failure)
        if arguments.json:  # after every step, so that a run cut short keeps what it has
            stored += json.dumps(asdict(outcome)) + "\n"
            arguments.json.write_text(stored)
    print(f"\n{summary(outcomes)}")
    sys.exit(0 if all(outcome.ratio for outcome in outcomes) else 1)


if __name__ == "__main__":
    main()
