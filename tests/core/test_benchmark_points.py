"""The random points of the benchmarks, as far as they need no GPU."""

import pytest
from benchmarks.points import Outcome, Point, plain_case, summary, visible_pairs

from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED, Case


@pytest.mark.parametrize(
    "options", [{}, {"bias": "same", "sinks": True, "layout": PAGED, "out_dtype": "fp8"}]
)
def test_the_plain_call_has_as_many_visible_pairs(options):
    case = Case(((10, 100),), repeat=2, heads=2, dim=16, window=(24, 0), **options)
    pairs = visible_pairs(Call(case, "cpu"))
    assert pairs == 2 * 2 * 10 * 25
    assert visible_pairs(Call(plain_case(case, pairs), "cpu")) == pairs


def test_the_summary_lists_the_slow_points_from_the_worst_up():
    outcomes = [Outcome(Point(seed, "", "", Case(())), us, 100) for seed, us in enumerate((200, 110, 400))]
    lines = summary(outcomes).splitlines()
    assert lines[0] == "2 of 3 points are under 0.6."
    assert [line.split()[1] for line in lines[4:]] == ["2", "0"]
