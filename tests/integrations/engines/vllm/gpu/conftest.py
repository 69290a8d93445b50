"""Starts the engines of all chosen tests in this folder at once, each in a process of its own."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tests.integrations.engines import processes
from tests.integrations.engines.vllm import cases

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def served(request, tmp_path_factory, library_dir):
    """Gives a function from a case's name to the case and its reply.

    A test's module has `engines(name, folder)`, which gives the cases that its parameter `name` needs.
    """
    processes.folders_of("vllm")
    folder, asked, runs = tmp_path_factory.mktemp("vllm"), {}, {}
    ours = [item for item in request.session.items if item.path.is_relative_to(HERE)]

    def start(item):
        for name, case in item.module.engines(item.callspec.params["name"], folder).items():
            if name not in runs:
                asked[name], niceness = case, 10 * name.startswith("extra")
                runs[name] = pool.submit(cases.serve, {name: case}, folder / f"run-{name}", "cuda", niceness)

    def result(name):
        for item in ours if name not in runs else ():
            if item.callspec.params["name"] == name:
                start(item)
        return asked[name], runs[name].result()[name]

    with ThreadPoolExecutor(2 * len(ours)) as pool:
        if "PYTEST_XDIST_WORKER" not in os.environ:  # a worker does not know which tests it will get
            for item in ours:
                start(item)
        yield result


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The extra cases start and are judged last, so that a run that is cut short has the others' results."""
    places = [i for i, item in enumerate(items) if item.path.is_relative_to(HERE)]
    in_order = sorted(
        (items[i] for i in places), key=lambda item: ("extra" in item.name, "compiled" in item.name)
    )
    for place, item in zip(places, in_order, strict=True):
        items[place] = item
