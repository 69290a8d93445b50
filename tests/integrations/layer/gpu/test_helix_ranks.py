"""attngen.distributed on the kernels: three processes share the GPU."""

import functools

import pytest
from tests.integrations.layer import helix_ranks

import attngen

outcomes = functools.cache(helix_ranks.outcomes)


@pytest.mark.parametrize("name", helix_ranks.CASES)
def test_three_processes(device, name):
    outcome = outcomes(device)[name]
    if outcome == "no kernel":
        raise attngen.NoKernelError(f"for the case {name!r}")
    assert outcome == "passed", outcome
