"""The gate, in a real SM100 library. A stand-in speaks for the card."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from tests.support.paths import SUPPORT

from attngen_generator.build import record
from attngen_generator.deploy import wheel
from attngen_generator.deploy.verify import Verification

STAND_IN = SUPPORT / "stand_in_worker.py"
GATED = "prefill_sm100_blackwell_tma_d128_bf16_kv_same"
CALL = ("dtype=bf16", "head_dim=128", "alibi=true", "sm=100")
IN_PYTHON = """
import attngen, torch
q, slopes = torch.empty(1, 900, 2, 128).bfloat16(), torch.ones(2)
kernels = attngen.explain(attngen.attention, q, q, q, alibi_slopes=slopes, sm=100)
print(*kernels, *kernels.notes, sep="\\n")
"""


@pytest.fixture
def library(library_dir, tmp_path):
    if 100 not in json.loads((library_dir / "manifest.json").read_text())["sms"]:
        pytest.skip("the library under test has no kernels for SM100")
    return shutil.copytree(
        library_dir, tmp_path / "library", ignore=shutil.ignore_patterns("work", "*.verified")
    )


def record_of(library):
    return library / record.name_in(json.loads((library / "manifest.json").read_text()))


def verify(library, *patterns):
    command = [sys.executable, "-S", str(STAND_IN), "100", str(library.parent)]
    return Verification(library, patterns, 20, lambda _: None).run(command, 1)


def in_new_process(library, *arguments):
    """A library reads its record once."""
    environment = os.environ | {"ATTNGEN_LIBRARY": str(library)}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    return result.stdout + result.stderr


def explain(library, *more):
    return in_new_process(library, "-m", "attngen_generator", "explain", "--out", library, *CALL, *more)


def test_until_it_is_verified_the_portable_kernel_answers_and_explain_says_why(library):
    reason = f"{GATED} is held back until `gen-kernels verify` has passed it"
    assert "Kernel: prefill_sm100_portable_" in (said := explain(library)) and reason in said
    assert "Kernel:" not in (said := explain(library, "--backend", "blackwell")) and reason in said
    kernel, note = in_new_process(library, "-c", IN_PYTHON).splitlines()
    assert kernel.startswith("prefill_sm100_portable_") and note.startswith(reason)


def test_a_pass_admits_that_kernel_alone_and_a_later_failure_takes_it_back(library):
    report = verify(library, GATED)
    assert report.results[GATED].microseconds == {"blackwell": 100, "portable": 250}
    assert f"Kernel: {GATED}\n" in (said := explain(library)) and "held back" not in said
    assert in_new_process(library, "-c", IN_PYTHON).splitlines() == [GATED]
    assert "Kernel: prefill_sm100_portable_" in explain(library, "layout=paged")

    (library.parent / "all_wrong").touch()
    assert not verify(library, GATED).passed
    assert "Kernel: prefill_sm100_portable_" in explain(library)


def test_a_kernel_that_is_right_but_slower_is_not_admitted(library):
    (library.parent / "all_slow").touch()
    report = verify(library, GATED)
    assert report.passed and not report.as_json()["kernels"][0]["admitted"]
    assert "Kernel: prefill_sm100_portable_" in explain(library)


@pytest.mark.parametrize(("old", "new"), [("libattngen-", "libattngen-0"), ("verified 1", "verified 2")])
def test_a_record_of_another_library_or_format_admits_nothing(library, old, new):
    verify(library, GATED)
    record_of(library).write_text(record_of(library).read_text().replace(old, new))
    assert "Kernel: prefill_sm100_portable_" in explain(library)


def test_the_record_travels_in_a_wheel_of_another_version(library, tmp_path):
    before = wheel.pack(library, tmp_path / "wheels", 1000)
    verify(library, GATED)
    after = wheel.pack(library, tmp_path / "wheels", 1000)
    assert before.name != after.name
    zipfile.ZipFile(after).extractall(tmp_path / "site")
    assert f"Kernel: {GATED}\n" in explain(tmp_path / "site/attngen_kernels")


def test_the_record_keeps_other_cards_and_kernels(tmp_path):
    path = tmp_path / "libattngen-1.so.verified"
    record.update(path, "B200", {"a": (1.5, 3.0), "b": (2.0, 4.0)})
    record.update(path, "GB200", {"a": (1.0, 2.0)})
    record.update(path, "B200", {"a": None})
    assert path.read_text() == "attngen verified 1\tlibattngen-1.so\na\tGB200\t1.0\t2.0\nb\tB200\t2.0\t4.0\n"
