"""Head size 512, whose tiles take a pair of blocks, and pages that are copied a run of keys at a time."""

import pytest
import torch

from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED, Case
from attngen._families.attention.cases.comparison import verify

RAGGED = ((300, 300), (70, 900), (45, 20), (0, 9), (80, 0), (129, 257))
WIDE = Case(RAGGED, dim=512, ragged_q=True, ragged_kv=True)
WIDE_PAGES = Case(RAGGED, dim=512, ragged_q=True, layout=PAGED)
NARROW_PAGES = WIDE_PAGES.but(dim=64, heads=16)

CASES = {
    "512 with drawn tickets": WIDE.but(repeat=3, return_softmax="lse"),
    "512 with dealt tickets": Case(((1200, 1200),), dim=512, dtype="fp16"),
    "512 in parts": Case(((150, 3000),), dim=512, sinks=True, return_softmax="stats"),
    "512 paged": WIDE_PAGES.but(repeat=3, return_softmax="lse"),
    "512 with key ranges": WIDE_PAGES.but(dtype="fp16", window=(100, 0), key_ranges="spans"),
    "512 with a quantised output": WIDE_PAGES.but(out_dtype="fp8", alibi="head"),
    "512 in spans": Case(((40, 33000),), dim=512, dtype="fp16", kv_heads=1, batch_invariant=True),
    "512 with few channels in the second block": WIDE_PAGES.but(dim=264, dim_v=328, strided=True),
    "512 with no values in the second block": WIDE.but(dim=392, dim_v=72),
    "64 in runs": NARROW_PAGES.but(repeat=6),
    "64 in longer pages": NARROW_PAGES.but(page_size=48, dtype="fp16", cache_layout="head_major"),
    "64 in pages that cut the runs": NARROW_PAGES.but(page_size=24, return_softmax="lse"),
    "64 under a window": NARROW_PAGES.but(repeat=12, window=(127, 0), sinks=True),
    "64 with runs after a window's start": NARROW_PAGES.but(window=(512, 0), lengths=((240, 1264),)),
    "64 in parts": NARROW_PAGES.but(lengths=((100, 5000),), ragged_q=False),
    "64 with unused channels": NARROW_PAGES.but(dim=40, heads=14, strided=True),
}


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_right_and_repeats(cuda, name):
    call = Call(CASES[name], cuda)
    first = verify(call)[0].clone()
    again = verify(call)[0]
    assert torch.equal(again.view(torch.uint8), first.view(torch.uint8))
