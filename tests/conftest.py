"""What all tests share. This file must import on a machine that can run a library but not build one."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.paths import ROOT

pytest_plugins = ["tests.support.gpu", "tests.support.scheduling"]

os.environ.setdefault("ATTNGEN_CUBIN_STORE", str(ROOT / "build/out/cubins"))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected lives to the end, so the garbage collector need never search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        if not _has_gpu():  # where garbage holds no card's memory, it can wait
            gc.set_threshold(20_000)


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def _visible_sm():
    import torch

    return "".join(map(str, torch.cuda.get_device_capability())) if _has_gpu() else None


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not _visible_sm():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device, and torch sees none"))


@pytest.fixture(scope="session")
def library_dir():
    return _library_under_test()


@pytest.fixture(scope="session")
def manifest(library_dir):
    return json.loads((library_dir / "manifest.json").read_text())


@pytest.fixture(scope="session")
def sm(manifest):
    """An SM that the library under test serves."""
    return manifest["sms"][0]


def pytest_configure(config):
    config.library_under_test = _library_under_test  # for tests that are generated from its manifest


def _library_under_test():
    """ATTNGEN_LIBRARY, or `training` for the GPU with each back end, or `default` for SM 90 and 100."""
    if "ATTNGEN_LIBRARY" not in os.environ:
        out = ROOT / "build/out/tests"
        sm = _visible_sm()
        backends = ["--backend", "hopper", "--backend", "portable"] if sm == "90" else []
        command = [sys.executable, "-m", "attngen_generator", "--sm", sm or "90,100", *backends, "--out", out]
        subprocess.run([*command, "--spec", "training" if sm else "default"], check=True)
        os.environ["ATTNGEN_LIBRARY"] = str(out)
    return Path(os.environ["ATTNGEN_LIBRARY"])
