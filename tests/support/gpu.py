"""Fixtures for the tests that run kernels, mostly in folders named gpu. Without a GPU they are skipped.

ATTNGEN_TEST_DEVICE=cpu runs them on the CPU path instead, which checks the tests themselves.
ATTNGEN_TEST_DEVICE=emulator runs the kernels themselves on the CPU.
ATTNGEN_TEST_PARTIAL=1 skips tests that need a kernel the library lacks; otherwise they fail.
"""

import functools
import itertools
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import torch
from tests.support.paths import ROOT

import attngen
from attngen._families.attention.cases.coverage import FAMILIES
from attngen_families.cards import best_sm
from attngen_families.registry import families

IS_EMULATED = os.environ.get("ATTNGEN_TEST_DEVICE") == "emulator"
if IS_EMULATED:
    from tests.support.emulator import device as emulator

DEVICE = emulator.DEVICE if IS_EMULATED else torch.device(os.environ.get("ATTNGEN_TEST_DEVICE", "cuda"))
RUNS_KERNELS = IS_EMULATED or DEVICE.type == "cuda"
HAVE_DEVICE = DEVICE.type == "cpu" or torch.cuda.is_available()
SECONDS_UNTIL_HUNG = 600 if IS_EMULATED else 90
SANITIZED_CASES = 8

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the other cores have workers of their own


def device_sm():
    if IS_EMULATED:
        return emulator.settings["sm"]
    major, minor = torch.cuda.get_device_capability(DEVICE) if DEVICE.type == "cuda" else (9, 0)
    return 10 * major + minor


@functools.cache
def card_kernels(config):
    """The library's kernels for this card."""
    folder = config.library_under_test()
    kernels = json.loads((folder / "manifest.json").read_text())["kernels"]
    sm = best_sm((kernel["sm"] for kernel in kernels), device_sm())
    if sm is None:
        raise attngen.NoKernelError(f"The library in {folder} has no kernel for SM {device_sm()}")
    return [k for k in kernels if k["sm"] == sm]


def attention_kernels(config):
    return [k for k in card_kernels(config) if k["family"] in FAMILIES]


def pytest_generate_tests(metafunc):
    if "family_kernel" in metafunc.fixturenames:
        folder = metafunc.definition.path.parents[1].name
        kernels = card_kernels(metafunc.config) if HAVE_DEVICE else []
        kernels = [kernel for kernel in kernels if families()[kernel["family"]].folder == folder]
        metafunc.parametrize("family_kernel", kernels, ids=[kernel["name"] for kernel in kernels])
    if "card_family" in metafunc.fixturenames:
        by_key = {}
        for kernel in card_kernels(metafunc.config) if HAVE_DEVICE else []:
            if kernel["family"] not in FAMILIES:
                by_key.setdefault(kernel["family"], []).append(kernel)
        metafunc.parametrize("card_family", by_key.values(), ids=list(by_key))


def sample_of(items):
    """A few cases of every test function."""
    functions = [list(cases) for _, cases in itertools.groupby(items, lambda item: item.function)]
    return [
        item
        for cases in functions
        for item in random.Random(0).sample(cases, min(len(cases), SANITIZED_CASES))
    ]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if os.environ.get("ATTNGEN_TEST_SANITIZED"):
        items[:] = sample_of(items)
    for item in items:
        if "usable_device" in item.fixturenames:
            if DEVICE.type == "cuda":
                item.add_marker(pytest.mark.gpu)
            if "memcheck" in item.fixturenames:
                item.add_marker(pytest.mark.sanitizer)
            if not item.get_closest_marker("timeout"):  # a signal would not interrupt a wait for the GPU
                item.add_marker(pytest.mark.timeout(SECONDS_UNTIL_HUNG, method="thread", func_only=True))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except attngen.NoKernelError as error:
        if os.environ.get("ATTNGEN_TEST_PARTIAL"):
            pytest.skip(f"needs a kernel that was not built: {str(error).splitlines()[0]}")
        raise


def leave_if_unusable():
    """An illegal access fails every later CUDA call of the process, which would bury the first failure."""
    try:
        torch.cuda.synchronize(DEVICE)
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # pytest-xdist counts this test as crashed, and goes on in a fresh process
        pytest.exit("The test before left the GPU unusable. With pytest-xdist (-n 1) the rest still run.", 1)


@pytest.fixture
def usable_device(pytestconfig):
    """Tells the tests that run kernels from those whose module has a `device` of its own."""
    if not HAVE_DEVICE:
        pytest.skip("needs a GPU")
    if RUNS_KERNELS:
        pytestconfig.library_under_test()
    if DEVICE.type == "cuda":
        leave_if_unusable()
        if torch.cuda.memory_reserved(DEVICE) > 2**31:  # other workers share the card
            torch.cuda.empty_cache()


@pytest.fixture
def device(usable_device):
    torch.manual_seed(0)
    yield DEVICE
    attngen.check()  # no test may leave a report to the next


@pytest.fixture(scope="module")
def cpu_path():
    """For tests of the CPU path. Under the emulator, their tensors would pass for CUDA ones."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("is_cuda", "is_cpu") if IS_EMULATED else ():
            patch.delattr(torch.Tensor, name)
        yield


@pytest.fixture
def built_kernels(device, pytestconfig):
    return attention_kernels(pytestconfig)


@pytest.fixture
def cuda(device):
    """The device, for tests that have no meaning on the CPU path."""
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def memcheck(cuda):
    """Runs Python under compute-sanitizer, which must find no invalid access. Returns its output."""
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=f"{toolkit}/bin")
    if sanitizer is None:
        pytest.skip("needs compute-sanitizer")
    command = [sanitizer, "--tool", "memcheck", "--error-exitcode", "1"]
    command += ["--print-limit", "3", "--show-backtrace", "device"]
    command += ["--report-api-errors", "no"]  # PyTorch makes calls that it expects to fail

    def run(*arguments, **options):
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # an allocation for each tensor
        environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
        result = subprocess.run(
            [*command, sys.executable, *arguments], env=environment, capture_output=True, text=True, **options
        )
        log = result.stdout[-3000:] + result.stderr[-1500:]
        assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, log
        return result.stdout

    return run


@pytest.fixture(params=[1, 300], ids=["decode", "prefill"])
def queries(request):
    """A number of query tokens for each family."""
    return request.param


@pytest.fixture(params=["hopper", "portable"])
def backend(request, device):
    """Each back end of this card. Hopper's prefill kernels answer every call; portable includes decode."""
    if RUNS_KERNELS and all(
        kernel["backend"] != request.param for kernel in attention_kernels(request.config)
    ):
        pytest.skip(f"the library has no {request.param} kernel for this card")
    return request.param
