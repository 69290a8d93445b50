import pytest
import torch


@pytest.fixture
def device():
    """tests/families/generation/gpu/test_beams.py runs the tests that take this on a GPU."""
    torch.manual_seed(0)
    return torch.device("cpu")
