"""A sample of each fuzzer of bad values, in which compute-sanitizer finds no invalid access."""

import pytest
from tests.support.paths import ROOT

FUZZERS = sorted(ROOT.glob("tests/**/gpu/test_bad_*.py"))


@pytest.mark.timeout(400, method="thread")
@pytest.mark.parametrize("fuzzer", FUZZERS, ids=lambda path: path.stem)
def test_no_invalid_access(memcheck, monkeypatch, fuzzer):
    monkeypatch.setenv("ATTNGEN_TEST_SANITIZED", "1")
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)
    assert " passed" in memcheck("-m", "pytest", "-q", "-p", "no:cacheprovider", fuzzer, timeout=380)
