"""The engines' calls on the kernels."""

import pytest
from tests.integrations.compat.engine_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_a_call_matches_the_oracle(device, name):
    CASES[name].build(device).check()
