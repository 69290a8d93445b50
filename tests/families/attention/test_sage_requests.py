"""The Sage quantiser keeps requests apart."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attngen


def ragged(lengths):
    offsets = torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32)
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}


@given(st.lists(st.integers(0, 12), min_size=1, max_size=4), st.integers(1, 14), st.booleans())
def test_a_ragged_request_is_quantised_as_it_is_alone(lengths, block, smooth_k):
    x = (torch.randn(sum(lengths), 2, 16) * torch.rand(sum(lengths), 1, 1) * 100).bfloat16()
    options = {"block_size": (block, block + 1), "smooth_k": smooth_k}
    *codes, sage = attngen.sage_quantize(x, x, x, **options, **ragged(lengths))
    assert sage.block_size == (1, 1)
    for request, (begin, end) in enumerate(pairwise(accumulate(lengths, initial=0))):
        *own_codes, own = attngen.sage_quantize(*[x[None, begin:end]] * 3, **options)
        for together, alone in zip(codes, own_codes, strict=True):
            assert torch.equal(together[begin:end].float(), alone[0].float())
        for together, alone, size in zip(sage[:2], own[:2], own.block_size, strict=True):
            assert torch.equal(together[:, begin:end], alone[0].repeat_interleave(size, 1)[:, : end - begin])
        assert torch.equal(sage.v[request], own.v[0])


@pytest.mark.parametrize("outlier", [torch.nan, 300])
def test_an_outlier_changes_no_other_requests_output(outlier):
    q, k, v = torch.randn(3, 50, 2, 32).bfloat16()
    layout = ragged([20, 30])

    def second_request():
        *codes, sage = attngen.sage_quantize(q, k, v, **layout)
        return attngen.attention(*codes, sage=sage, **layout)[20:]

    before = second_request()
    k[7] = outlier
    assert torch.equal(second_request(), before)


@pytest.mark.parametrize("option", [{"softcap": 30.0}, {"sinks": torch.zeros(2)}], ids=["softcap", "sinks"])
@pytest.mark.parametrize("attention", [attngen.attention, attngen.reference.attention])
def test_smoothed_keys_are_refused_where_true_scores_count(attention, option):
    q, k, v = torch.randn(3, 1, 9, 2, 32).bfloat16()
    *codes, sage = attngen.sage_quantize(q, k, v)
    assert attention(*codes, sage=sage, **option).isfinite().all()
    *codes, sage = attngen.sage_quantize(q, k, v, smooth_k=True)
    with pytest.raises(ValueError, match="smooth_k"):
        attention(*codes, sage=sage, **option)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_codes_are_refused_without_their_scales(dtype):
    *codes, _ = attngen.sage_quantize(*torch.randn(3, 1, 9, 2, 32).bfloat16(), dtype=dtype)
    with pytest.raises(ValueError, match="sage"):
        attngen.attention(*codes)


def test_any_int8_query_needs_a_scale(library_dir):
    q = torch.zeros(1, 9, 2, 128, dtype=torch.int8)
    for call in (attngen.attention, lambda *qkv: attngen.explain(attngen.attention, *qkv, sm=90)):
        with pytest.raises(ValueError, match="int8 q needs"):
            call(q, q, q.to(torch.float8_e4m3fn))
