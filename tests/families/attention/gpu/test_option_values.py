"""What the options mean, in values worked out on paper, and scores and sums that strain the arithmetic."""

import math

import pytest
import torch
from torch.testing import assert_close

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import compare, verify

PAGED = "q_paged_kv"
DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])


def average(values, queries, device, **options):
    """Attends with Q = 0, where key j has values[j] in every channel. The page table is far too wide."""
    cache = torch.zeros(-(-len(values) // 16), 16, 2, 128, dtype=torch.bfloat16, device=device)
    cache.flatten(0, 1)[: len(values)] = torch.tensor(values, device=device)[:, None, None]
    table = torch.arange(2048, dtype=torch.int32, device=device)[None]
    q = cache.new_zeros(1, queries, 8, 128)
    return attngen.paged_attention(q, cache, cache, table, table.new_tensor([len(values)]), **options)


def test_a_window_counts_the_current_token(device, backend, queries):
    options = {"causal": True, "backend": backend}
    assert average(range(11), queries, device, window=(3, 0), **options)[0, -1].float().unique().tolist() == [
        8.5
    ]
    assert average(range(11), queries, device, window=(0, 0), **options)[0, -1].float().unique().tolist() == [
        10
    ]


def test_softcap_comes_before_alibi(device, backend, queries):
    slopes = torch.ones(8, device=device)
    out = average(
        [0, 0, 0, 1], queries, device, causal=True, softcap=1.0, alibi_slopes=slopes, backend=backend
    )
    assert_close(out[0, -1].float(), torch.full((8, 128), 0.6439, device=device), rtol=0, atol=2**-8)


@pytest.mark.parametrize("keys", [1024, 30000])
def test_lse_is_a_natural_logarithm_and_stats_are_the_true_ones(device, backend, queries, keys):
    options = {"causal": False, "backend": backend}
    _, lse = average([1] * keys, queries, device, return_softmax="lse", **options)
    _, stats = average([1] * keys, queries, device, return_softmax="stats", **options)
    assert_close(lse, torch.full_like(lse, math.log(keys)))
    assert_close(stats, stats.new_tensor([0, keys]).expand_as(stats))


@pytest.mark.parametrize("keys", [3, 30000])
def test_a_sink_counts_once_however_the_keys_are_split(device, backend, queries, keys):
    sinks = torch.full((8,), math.log(keys / 3), device=device)
    out = average([1] * keys, queries, device, causal=False, sinks=sinks, backend=backend)
    assert out.float().unique().tolist() == [0.75]


def test_two_parts_merge_into_the_whole(device, backend, queries):
    call = Call(Case(((queries, 1024),), causal=False, return_softmax="lse", backend=backend), device)
    parts = [
        attngen.attention(call.q, call.k[:, keys], call.v[:, keys], return_softmax="lse", backend=backend)
        for keys in (slice(1000), slice(1000, None))
    ]
    compare(call, *attngen.merge(*zip(*parts, strict=True)))


@pytest.mark.parametrize("keys", [70, 700, 20000])
@pytest.mark.parametrize(
    "mask",
    [
        {"causal": False},
        {},
        {"window": (0, 0)},
        {"window": (3000, 0)},
        {"window": (500, 1), "causal": False},
        {"window": (600, 0), "kept_tokens": 5},
        {"window": (5000, 0), "kept_tokens": 300, "ring_slack": 3},
        {"tree_words": 1},
        {"tree_words": 1, "window": (2, 0)},
    ],
    ids=["full", "causal", "own", "window", "two_sided", "kept", "ring", "tree", "tree_window"],
)
def test_every_mask_under_few_and_many_splits(device, mask, keys):
    verify(Call(Case(((6, keys),), layout=PAGED, sinks=True, return_softmax="stats", **mask), device))


@pytest.mark.parametrize("kv_dtype", ["same", "fp8", "e5m2", "int8", "nvfp4"])
def test_cache_scales_take_effect(device, backend, queries, kv_dtype):
    case = Case(((queries, 64),), layout=PAGED, kv_dtype=kv_dtype, causal=False, return_softmax="lse")
    call = Call(case.but(backend=backend), device)
    k_scale, v_scale = torch.tensor(0.3, device=device), torch.tensor(3.0, device=device)
    call.options |= {"k_scale": k_scale, "v_scale": v_scale}
    out, lse = (x.clone() for x in verify(call))
    assert torch.equal(call.run(v_scale=2 * v_scale)[0], 2 * out)
    assert (call.run(k_scale=2 * k_scale)[1] - lse).mean() > 0.1


def assert_exact_scores_are_weighed_well(q, k, v, **options):
    """For inputs whose scores float32 holds exactly. Only the weights and the output may be rounded."""
    backend = options.pop("backend")
    out, lse = attngen.attention(q, k, v, causal=True, return_softmax="lse", backend=backend, **options)
    exact, exact_lse = attngen.reference.attention(
        q.double(), k, v, causal=True, return_softmax="lse", **options
    )
    assert_close(out.double(), exact, rtol=0, atol=torch.finfo(q.dtype).eps * float(v.abs().max()))
    assert_close(lse, exact_lse.float())


def scored(levels, queries, dtype, device):
    """q, k and v such that the product of any query and key j is the sum of levels[j]."""
    q = torch.zeros(1, queries, 8, 128, dtype=dtype, device=device)
    k = q.new_zeros(1, len(levels), 2, 128)
    q[..., : levels.shape[1]], k[..., : levels.shape[1]] = 1, levels[:, None].to(k)
    return q, k, torch.randn_like(k)


@DTYPES
@pytest.mark.parametrize("pattern", ["mixed", "negative", "rising", "falling"])
def test_scores_of_up_to_1e9(device, backend, queries, pattern, dtype):
    levels = torch.randint(-128, 0 if pattern == "negative" else 128, (1200, 1))
    if pattern in ("rising", "falling"):
        levels = levels.sort(dim=0, descending=pattern == "falling").values
    inputs = scored(levels, queries, dtype, device)
    for scale in (1.0, 2.0**4, 2.0**7, 2.0**13, 2.0**23):
        assert_exact_scores_are_weighed_well(*inputs, scale=scale, backend=backend)
    assert_exact_scores_are_weighed_well(*inputs, scale=2.0**23, softcap=30.0, backend=backend)


@DTYPES
@pytest.mark.parametrize("offset", [-2048, 2048])
def test_large_scores_that_differ_in_their_low_bits(device, backend, queries, offset, dtype):
    levels = torch.stack([torch.full((700,), offset), 3 * torch.randn(700).mul(8).round() / 8], dim=1)
    assert_exact_scores_are_weighed_well(*scored(levels, queries, dtype, device), scale=1.0, backend=backend)


@pytest.mark.parametrize("kv_dtype", ["same", "fp8"])
@pytest.mark.parametrize("dominant_key", [False, True])
def test_128k_keys_neither_stall_a_sum_nor_lose_small_terms(device, backend, queries, kv_dtype, dominant_key):
    case = Case(
        ((queries, 131072),), layout=PAGED, kv_dtype=kv_dtype, heads=1, kv_heads=1, dim=64, filler=0.0
    )
    call = Call(case.but(scale=0.02, backend=backend), device)
    call.v.copy_(call.v.float() + 3)
    if dominant_key:  # it holds about half of the weight, and has another value
        first_page = int(call.options["page_table"][0, 0])
        call.q[..., 0] = 4
        call.k[first_page, 0, 0, :1], call.v[first_page, 0] = call.q.new_tensor([144]), call.q.new_tensor(-1)
    verify(call)
