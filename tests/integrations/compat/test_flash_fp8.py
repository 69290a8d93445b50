"""FP8 through the FlashAttention-3 drop-in, on the CPU path."""

import pytest
import torch
from tests.integrations.compat.flash_fp8 import CASES, Fp8Call


@pytest.mark.parametrize("case", CASES)
def test_a_call_matches_the_oracle(case):
    assert Fp8Call(case, "cpu").error() < torch.finfo(torch.bfloat16).eps


def test_new_keys_must_be_fp8_like_the_cache():
    call = Fp8Call(CASES[-1], "cpu").call
    call.keywords["v"] = call.keywords["v"].bfloat16()
    with pytest.raises(ValueError, match="v must be float8_e4m3fn"):
        call.run()
