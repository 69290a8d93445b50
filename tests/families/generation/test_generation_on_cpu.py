"""The CPU path refuses the values that the kernels report, and the overlaps that the library refuses."""

import pytest
import torch
from tests.families.cache.gpu.test_bad_buffers import *  # noqa: F403
from tests.families.generation.gpu.test_bad_generation import *  # noqa: F403
from tests.families.generation.gpu.test_generation_memory import *  # noqa: F403


@pytest.fixture
def device():
    return torch.device("cpu")


@pytest.fixture
def cuda():
    pytest.skip("needs a GPU")
