"""The drop-ins for linear attention, on the kernels."""

import pytest
from tests.integrations.linear.drop_in_cases import CASES


@pytest.mark.parametrize("name", CASES)
def test_results(device, name):
    CASES[name](device)
