"""Runs variant_cases.py on the library of tests/families/attention/variants/variants.yaml."""

from pathlib import Path

import pytest
import torch
from tests.families.attention.variants.variants_library import run_tests


@pytest.mark.timeout(900)  # it may have to build
def test_the_spec_s_own_variants(cuda):
    major, minor = torch.cuda.get_device_capability(cuda)
    run_tests(Path(__file__).with_name("variant_cases.py"), 10 * major + minor)
