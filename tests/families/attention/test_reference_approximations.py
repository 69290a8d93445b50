"""8-bit queries, Sage scales and skip-softmax on the CPU path, against plain attention on the real values."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import attngen
from attngen import reference

FP8 = torch.float8_e4m3fn


def fp8(*shape):
    return torch.randn(shape).to(FP8)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(), (1,), (2,), (6,), (3, 2), (3, 6)])
def test_q_scale_goes_by_head_or_by_kv_head(shape):
    q, k, v, scale = fp8(3, 5, 6, 16), fp8(3, 9, 2, 16), fp8(3, 9, 2, 32), torch.rand(shape) + 0.5
    by_head = scale.repeat_interleave(3, -1) if shape[-1:] == (2,) else scale
    real = q.float() * by_head.expand(3, 6)[:, None, :, None], k.float() * 2, v.float() / 4
    out = attngen.attention(q, k, v, q_scale=scale, k_scale=torch.tensor(2.0), v_scale=torch.full((2,), 0.25))
    assert_close(out, reference.attention(*real).bfloat16())


def test_all_layouts_agree_and_give_each_output_dtype():
    qkv, scale = fp8(2, 16, 3, 2, 32), torch.tensor([0.01])
    q, k, v = qkv.unbind(2)
    exact = reference.attention(q.float(), k.float(), v.float(), causal=True)
    calls = [
        (attngen.attention, q, k, v),
        (attngen.attention_qkv, qkv),
        (attngen.attention_kv, q, qkv[:, :, 1:]),
        (attngen.paged_attention, q, k, v, ints([0], [1]), ints(16, 16)),
    ]
    for function, *arguments in calls:
        assert_close(function(*arguments, causal=True), exact.bfloat16())
        assert_close(function(*arguments, causal=True, out_dtype=torch.float16), exact.half())
        out = function(*arguments, causal=True, out_dtype=FP8, out_scale=scale)
        assert_close(out.float() * scale, exact, rtol=0.07, atol=1e-4)


def test_ragged_sage_blocks_run_across_sequences():
    q, k = (torch.randint(-5, 6, (11, 2, 16), dtype=torch.int8) for _ in range(2))
    v, offsets = fp8(11, 2, 16), ints(0, 4, 11)
    sage = attngen.SageScales(torch.rand(2, 4), torch.rand(2, 3), torch.rand(2, 2, 16), (3, 5))
    real = (
        q * sage.q.repeat_interleave(3, 1)[:, :11].T[..., None],
        k * sage.k.repeat_interleave(5, 1)[:, :11].T[..., None] * 0.5,
        v.float() * sage.v.repeat_interleave(offsets.diff(), 0),
    )
    ragged = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    out = attngen.attention(q, k, v, sage=sage, k_scale=torch.tensor(0.5), **ragged)
    assert_close(out, reference.attention(*real, **ragged).bfloat16())


@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from([torch.int8, FP8]))
def test_sage_quantize_fills_each_blocks_range(tokens, block, dtype):
    x = (torch.randn(2, tokens, 2, 16) * torch.rand(2, tokens, 2, 1) * 100).bfloat16()
    q, _, v, sage = attngen.sage_quantize(x, x, x, dtype=dtype, block_size=(block, 1))
    largest = 127 if dtype == torch.int8 else 448
    for index, (stored, real) in enumerate(zip(q.float().split(block, 1), x.split(block, 1), strict=True)):
        assert (stored.abs().amax((1, 3)) == largest).all()
        steps = real / sage.q[:, None, :, index, None]
        assert_close(stored, steps, rtol=2**-4 if dtype == FP8 else 0, atol=2**-10 if dtype == FP8 else 0.501)
    assert (v.float().abs().amax(1) == 448).all()
    assert_close(sage.v * 448, x.float().abs().amax(1))


def test_smoothing_takes_off_the_mean_of_the_keys_in_use_alone():
    k = torch.randn(2, 9, 1, 16).bfloat16() + 20
    k[0, :2], k[0, 7:] = math.nan, math.nan
    lengths = {"kv_starts": ints(2, 0), "kv_lens": ints(5, 9)}
    _, stored, _, sage = attngen.sage_quantize(k[:, 3:4], k, k, smooth_k=True, **lengths)
    used = k[0, 2:7].float()
    assert_close(stored[0, 2:7] * sage.k[0], used - used.mean(0), rtol=0, atol=0.501 * sage.k[0].item())
    assert sage.v.isfinite().all()


@pytest.mark.parametrize(("batch", "tokens"), [(0, 4), (2, 0), (2, 4)])
def test_sage_takes_empty_tensors_and_zeros(batch, tokens):
    x = torch.zeros(batch, tokens, 1, 16, dtype=torch.float16)
    *narrow, sage = attngen.sage_quantize(x, x, x, smooth_k=True)
    assert torch.equal(attngen.attention(*narrow, sage=sage), x.bfloat16())


def faint_middle(queries):
    """Of three tiles of keys, the second has e^-5 of the others' weight."""
    q, k, v = torch.ones(1, queries, 1, 1), torch.zeros(1, 192, 1, 1), torch.randn(1, 192, 1, 4)
    k[:, 64:128] = -5
    return q, k, v


@pytest.mark.parametrize(("queries", "own"), [(1, 1), (70, 0)])
@pytest.mark.parametrize("skips", [False, True])
def test_a_tile_goes_once_the_threshold_passes_it(queries, own, skips):
    q, k, v = faint_middle(queries)
    factors, counts = [192.0, 192.0], torch.tensor([10, 20])
    factors[own] = 192 * math.exp(-4.9 if skips else -5.1)
    found = attngen.attention(q, k, v, skip_softmax=tuple(factors), skip_counts=counts, return_softmax="lse")
    kept = [key for key in range(192) if not (skips and 64 <= key < 128)]
    assert_close(found, reference.attention(q, k[:, kept], v[:, kept], return_softmax="lse"))
    rows = math.ceil(queries / 64)
    assert counts.tolist() == [10 + 3 * rows, 20 + skips * rows]


def test_the_first_tile_stays_and_one_row_keeps_a_tile_for_all():
    q, k, v = faint_middle(8)
    assert_close(
        attngen.attention(q, k[:, 64:], v[:, 64:], skip_softmax=1e9),
        attngen.attention(q, k[:, 64:], v[:, 64:]),
    )
    q[:, 3] = 0
    assert_close(attngen.attention(q, k, v, skip_softmax=100), attngen.attention(q, k, v))


def test_the_options_are_traced_whole():
    def attend(q, k, v, counts):
        *narrow, sage = attngen.sage_quantize(q, k, v, smooth_k=True)
        return attngen.attention(
            *narrow, sage=sage, fast_fp8=True, skip_softmax=(9.0, 1.0), skip_counts=counts
        )

    tensors = torch.randn(3, 2, 70, 2, 16).bfloat16().unbind()
    counts = torch.zeros(2, dtype=torch.int64), torch.zeros(2, dtype=torch.int64)
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager", dynamic=True)
    assert torch.equal(compiled(*tensors, counts[0]), attend(*tensors, counts[1]))
    assert torch.equal(*counts) and counts[0][0] > 0
