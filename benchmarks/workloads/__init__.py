"""Each module builds the inputs for the rows of the YAML file of its name, and the calls that compete."""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.timing import Call


@dataclass(frozen=True)
class Workload:
    """`ours["attngen"]` is judged against all other calls. A peer is a function that sets its call up.

    Most calls are `functools.partial` objects, so `call.args` and `call.keywords` are the inputs.
    """

    ours: dict[str, Call]
    peers: dict[str, Callable[[], Call]] = field(default_factory=dict)
    flops: int | None = None
    bytes: int | None = None
    same_results: bool = True  # all calls compute one thing, so their results are compared
