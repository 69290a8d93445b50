"""`softmax_out` on the kernels."""

import pytest
from tests.core import softmax_calls


@pytest.mark.parametrize("name", softmax_calls.NAMES)
def test_it_takes_what_would_be_returned(cuda, name):
    softmax_calls.assert_is_filled(softmax_calls.call_of(name, cuda), cuda)
