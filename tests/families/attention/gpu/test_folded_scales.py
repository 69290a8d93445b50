"""Sage over enough keys for whole steps, whose scales Hopper's kernels fold into the exponents."""

import pytest
import torch

from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import verify


@pytest.fixture(params=["int8", "fp8"])
def case(request, backend):
    lengths = ((70, 1100), (9, 777))
    return Case(lengths, dtype=request.param, backend=backend, heads=2, kv_heads=1, causal=False, sage="qkV")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"causal": True, "return_softmax": "lse"},
        {"return_softmax": "stats"},
        {"fast_fp8": True},
        {"sage_block": (1, 128)},
        {"sage_block": (64, 32)},
        {"sage_block": (64, 300)},  # some steps' blocks of 64 keys have one scale, and some have two
        {"ragged_q": True, "ragged_kv": True, "padded": True},
        {"sage": "q"},
        {"scale": 300.0},
    ],
    ids=str,
)
def test_long_calls_are_right(device, case, changes):
    verify(Call(case.but(**changes), device))


@pytest.mark.parametrize("factor", [2.0**-20, 0.0, -1.0, 200.0])
def test_a_block_may_have_a_scale_far_from_the_others(device, case, factor):
    call = Call(case.but(return_softmax="lse"), device)
    call.options["sage"].k[:, :, 5] *= factor
    verify(call)


def test_a_nan_in_a_scale_of_keys_reaches_its_request_alone(device, case):
    call = Call(case, device)
    clean = call.run()[0].clone()
    call.options["sage"].k[0, :, 5] = torch.nan
    out = call.run()[0]
    assert out[0].isnan().all() and torch.equal(out[1], clean[1])


@pytest.mark.parametrize("filler", [torch.nan, 1e30])
def test_padding_rows_have_no_say_in_how_others_are_rounded(device, case, filler):
    clean, filled = (Call(case.but(filler=x), device).run()[0] for x in (0.0, filler))
    assert torch.equal(clean, filled)
