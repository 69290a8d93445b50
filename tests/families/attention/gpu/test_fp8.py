"""8-bit attention where short accumulators and e4m3 weights go wrong, with Sage scales, and as a drop-in."""

import math

import pytest
import torch
from tests.integrations.compat import flash_fp8

import attngen
from attngen._families.attention.cases.comparison import FP8_BOUND

FP8 = torch.float8_e4m3fn
LONGEST = 128 << 10


def relative_error(found, exact):
    """Of the worst head."""
    error, size = (x.square().sum((0, 1, 3)).sqrt() for x in (found.double() - exact, exact))
    return float((error / size).max())


def exact_attention(q, k, v, **options):
    return attngen.reference.attention(q.double(), k.double(), v.double(), **options)


def plain(q, k, v):
    pass


def large_mean(q, k, v):
    v += 8


def even_weights_and_a_mean(q, k, v):
    """Every term is alike, and far smaller than the sum that it joins."""
    q *= 0
    v += 8


def _dominant(q, k, v, keys):
    """They hold half of the weight and none of the values, so all of the output comes from faint keys."""
    v += 1
    q[..., 0], k[..., 0] = 16, 0
    k[:, keys], v[:, keys] = 0, 0
    k[:, keys, :, 0] = (math.log(k.shape[1] / len(keys)) + 0.5) * q.shape[-1] ** 0.5 / 16


def dominant_first_key(q, k, v):
    _dominant(q, k, v, [0])


def dominant_last_key(q, k, v):
    _dominant(q, k, v, [-1])


def a_few_dominant_keys(q, k, v):
    _dominant(q, k, v, [5, 1000, k.shape[1] // 2, -300])


SHAPES = [
    plain,
    large_mean,
    even_weights_and_a_mean,
    dominant_first_key,
    dominant_last_key,
    a_few_dominant_keys,
]


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.__name__)
@pytest.mark.parametrize(("keys", "dim"), [(4096, 64), (LONGEST, 128), (LONGEST, 256)])
def test_the_default_mode_stays_within_its_bound(device, backend, queries, keys, dim, shape):
    keys = keys if device.type == "cuda" else min(keys, 4096)
    q, k, v = (torch.randn(1, *size, dim, device=device) for size in ((queries, 2), (keys, 1), (keys, 1)))
    shape(q, k, v)
    q, k, v = (x.to(FP8) for x in (q, k, v))
    out, lse = attngen.attention(q, k, v, return_softmax="lse", backend=backend)
    exact, exact_lse = exact_attention(q, k, v, return_softmax="lse")
    assert relative_error(out, exact) < FP8_BOUND
    assert relative_error(attngen.attention(q, k, v, backend=backend), exact) < FP8_BOUND
    torch.testing.assert_close(lse.double(), exact_lse, atol=2e-2, rtol=0)


@pytest.mark.parametrize("dtype", [torch.int8, FP8], ids=str)
def test_sage_keeps_what_one_scale_for_all_loses(device, backend, dtype):
    """Keys share a large mean, and some channels of V are far smaller than others."""
    q, k, v = (torch.randn(2, 700, heads, 128, device=device) for heads in (4, 2, 2))
    k += 30 * torch.randn(2, 1, 2, 128, device=device)
    sizes = torch.logspace(-6, 1, 128, device=device)
    q, k, v = (x.bfloat16() for x in (q, k, v * sizes))
    exact = exact_attention(q, k, v, causal=True) / sizes

    def error(q, k, v, sage=None):
        return relative_error(
            attngen.attention(q, k, v, sage=sage, causal=True, backend=backend) / sizes, exact
        )

    smoothed = error(*attngen.sage_quantize(q, k, v, dtype=dtype, smooth_k=True))
    assert smoothed < (FP8_BOUND if dtype == torch.int8 else 1.5 * FP8_BOUND)  # which now includes the inputs
    assert error(*attngen.sage_quantize(q, k, v, dtype=dtype)) > 3 * smoothed
    assert error(q.to(FP8), k.to(FP8), v.to(FP8)) > 5 * smoothed


def test_a_graph_of_sage_follows_new_lengths(cuda):
    q, k, v = (torch.randn(900, heads, 128, device=cuda).bfloat16() for heads in (4, 2, 2))
    offsets = torch.tensor([0, 300, 900], dtype=torch.int32, device=cuda)
    ragged = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}

    def attend():
        *narrow, sage = attngen.sage_quantize(q, k, v, smooth_k=True, **ragged)
        return attngen.attention(*narrow, sage=sage, **ragged)

    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend()
    offsets[1] = 77
    graph.replay()
    assert torch.equal(out, attend())


@pytest.mark.parametrize("case", flash_fp8.CASES)
def test_the_drop_in_matches_the_oracle(device, case):
    assert flash_fp8.Fp8Call(case, device).error() < FP8_BOUND


@pytest.mark.parametrize("case", flash_fp8.UNPAGED)
def test_the_drop_in_is_as_accurate_as_the_real_flash_attention_3(cuda, case):
    if torch.cuda.get_device_capability(cuda)[0] != 9:
        pytest.skip("FlashAttention-3 is built for Hopper")
    real = pytest.importorskip("fa3_fwd_interface", reason="needs FlashAttention-3", exc_type=ImportError)
    theirs = flash_fp8.Fp8Call(case, cuda).error(real)
    assert theirs < FP8_BOUND  # so both mean the same by the call
    assert flash_fp8.Fp8Call(case, cuda).error() < 1.1 * theirs


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_stats_of_a_single_key_sum_to_one(device, backend, dim):
    q, k, v = (torch.randn(3, 1, 300, 4, dim, device=device) * 3).to(FP8)
    _, stats = attngen.attention(q, k, v, window=(0, 0), return_softmax="stats", backend=backend)
    torch.testing.assert_close(stats[..., 1], torch.ones_like(stats[..., 1]), rtol=0, atol=2**-23)
