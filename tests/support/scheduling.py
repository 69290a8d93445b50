"""Shares the tests between the workers of pytest-xdist: long ones start first, and `timed` ones run alone."""

import fcntl
import functools
import itertools
import os
from pathlib import Path

import pytest

WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Under the default, a long test may start when all others have ended."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getvalue("dist") == "load" else None


def _is_long(item):
    """It has asked for more time than a kernel's test gets."""
    marker = item.get_closest_marker("timeout")
    return (marker and not marker.kwargs.get("func_only")) or item.get_closest_marker("sanitizer")


def _spread(items):
    """Each worker starts with an equal run of the list, and an idle one takes the end of another's."""
    timed, long, short = [], [], []
    for item in items:
        (timed if item.get_closest_marker("timed") else long if _is_long(item) else short).append(item)
    others = max(WORKERS - 1, 1)
    starts = [
        *(long[worker::others] for worker in range(others)),
        sorted(timed, key=lambda x: not _is_long(x)),
    ]
    spread, short = [], iter(short)
    for worker, start in enumerate(starts):
        length = (len(items) - len(spread)) // (len(starts) - worker)
        spread += [*start, *itertools.islice(short, max(length - len(start), 0))]
    return spread


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    if WORKERS and any(
        item.get_closest_marker("gpu") and not item.get_closest_marker("skip") for item in items
    ):
        items[:] = _spread(items)


@functools.cache
def _machine():
    """Every test holds a share of this lock."""
    return Path(__file__).open("rb")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol():
    if not WORKERS:
        return (yield)
    fcntl.flock(_machine(), fcntl.LOCK_SH)
    try:
        return (yield)
    finally:
        fcntl.flock(_machine(), fcntl.LOCK_UN)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item):
    if WORKERS and item.get_closest_marker("timed"):
        fcntl.flock(_machine(), fcntl.LOCK_EX)
    return (yield)
