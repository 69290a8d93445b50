"""Times random points of the library's attention matrix beside plain attention on as many visible pairs."""

import argparse
import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attngen._core import library
from attngen._core.errors import NoKernelError
from attngen._core.verifying.verdicts import Kernel
from attngen._families.attention import workloads
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED, Case
from attngen._families.attention.cases.coverage import FAMILIES
from attngen._families.attention.cases.sampling import Sampler
from benchmarks import inputs, timing
from benchmarks.measure import require_gpu

SLOW = 0.6  # of plain attention's speed
_NO_SCORES = dict.fromkeys(("bias", "distance_bias", "alibi_slopes", "sinks", "skip_softmax", "skip_counts"))
_HEADER = "| Seed | Point | Shape | µs | Plain (µs) | Ratio |\n" + "|---" * 6 + "|"


@dataclass(frozen=True)
class Point:
    seed: int
    about: str
    shape: str
    case: Case

    @classmethod
    def draw(cls, seed: int, kernels: Sequence[Kernel]) -> "Point":
        """Any kernel, any mix of what it serves, and one of the shapes that it would be tuned on."""
        source = random.Random(seed)
        kernel = source.choice(kernels)
        variant = Sampler(kernel, str(seed)).blend()
        kind = {axis: [value] for axis, value in variant.items()}
        shape, case = source.choice(list(workloads.cases(kernel, [kind])))
        size = "/".join(map(str, dict.fromkeys(variant["head_dim"].values())))
        words = (axis if x is True else x for axis, x in variant.items() if x is True or isinstance(x, str))
        about = " ".join([kernel["family"], size, *(word for word in words if word != "same")])
        return cls(seed, about, shape, case.but(backend=None, seed=seed))


@dataclass(frozen=True)
class Outcome:
    point: Point
    us: float
    plain_us: float

    @property
    def ratio(self) -> float:
        return self.plain_us / self.us

    def line(self) -> str:
        point = self.point
        times = f"{self.us:.1f} | {self.plain_us:.1f} | {self.ratio:.2f}"
        return f"| {point.seed} | {point.about} | {point.shape} | {times} |"


def visible_pairs(call: Call) -> int:
    """Of all heads. Where every score is 0, a row's sum is the number of its keys."""
    operation, (first, *others), options = call.bind(return_softmax="stats", out=None, **_NO_SCORES)
    options |= dict.fromkeys(("out_scale", "out_block_scales", "fast_fp8"))
    given = {name: value for name, value in options.items() if value is not None}
    return round(float(operation(torch.zeros_like(first), *others, **given)[1][..., 1].double().sum()))


def plain_case(case: Case, pairs: int) -> Case:
    """The same queries, in bf16, each of which sees all keys of its sequence."""
    queries, keys = case.length_columns()
    share = pairs / (case.heads * int(queries @ keys))
    return Case(
        tuple((tokens, max(1, round(share * length))) for tokens, length in case.lengths),
        layout=PAGED if case.layout == PAGED else "separate_q_k_v",
        causal=False,
        **{
            name: getattr(case, name)
            for name in ("repeat", "heads", "kv_heads", "dim", "dim_v", "ragged_q", "ragged_kv", "page_size")
        },
    )


def measure(point: Point) -> Outcome:
    call = Call(point.case, inputs.DEVICE)
    plain = Call(plain_case(point.case, visible_pairs(call)), inputs.DEVICE)
    times = timing.device_microseconds({"point": _bound(call), "plain": _bound(plain)})
    return Outcome(point, times["point"], times["plain"])


def summary(outcomes: Sequence[Outcome]) -> str:
    slow = sorted(
        (outcome for outcome in outcomes if outcome.ratio < SLOW), key=lambda outcome: outcome.ratio
    )
    table = ["", _HEADER, *(outcome.line() for outcome in slow)] if slow else []
    return "\n".join([f"{len(slow)} of {len(outcomes)} points are under {SLOW}.", *table])


def _bound(call: Call) -> timing.Call:
    operation, arguments, options = call.bind()
    return lambda: operation(*arguments, **options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.points", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=random.randrange(10**9), help="of the first point (default: a fresh one)")
    add("--count", type=int, default=100, help="how many points, with consecutive seeds (default: 100)")
    arguments = parser.parse_args()
    require_gpu()
    major, minor = torch.cuda.get_device_capability()
    built = json.loads((library.folder() / "manifest.json").read_bytes())["kernels"]
    kernels = [
        kernel for kernel in built if kernel["family"] in FAMILIES and kernel["sm"] == 10 * major + minor
    ]
    if not kernels:
        sys.exit(f"The library has no attention kernel that was built for SM {major}{minor}.")
    print(f"{torch.cuda.get_device_name()}, --seed {arguments.seed}\n\n{_HEADER}")
    outcomes = []
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        point = Point.draw(seed, kernels)
        try:
            outcomes.append(measure(point))
        except NoKernelError as error:
            print(f"{seed}, {point.about}: {str(error).splitlines()[0]}", file=sys.stderr, flush=True)
        else:
            print(outcomes[-1].line(), flush=True)
    print(f"\n{summary(outcomes)}")
    sys.exit(0 if len(outcomes) == arguments.count else 1)


if __name__ == "__main__":
    main()
