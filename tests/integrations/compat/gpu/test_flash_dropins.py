"""The FlashAttention drop-ins on the kernels: against the oracle, in graphs, and beside FlashAttention-3."""

from dataclasses import replace

import pytest
import torch
from tests.integrations.compat.flash_cases import EVERY_PATH, SAMPLED, AttentionCase, CacheCase
from tests.integrations.compat.flash_combine import SHAPES, check_combine

from attngen.compat.flash_attn_interface import flash_attn_with_kvcache

LONG = {
    "long-prefill": AttentionCase(version=2, queries=1023, keys=1024, dim=111, causal=True, slopes=(6,)),
    "long-ragged": AttentionCase(version=3, queries=700, keys=1025, dim=128, ragged=True, descales=True),
    "long-decode": CacheCase(
        version=2, queries=1, new_keys=1, keys=8001, dim=128, batch_idx=True, leftpad=True
    ),
    "long-chunk": CacheCase(
        version=3, queries=256, new_keys=256, keys=2048, dim=128, batch_idx=True, causal=True
    ),
}
CASES = SAMPLED | LONG

# Builds of FlashAttention-3 leave features out. The first has no windows, chunks or pages, and the
# second no softcap or wider V.
_THIRD = {"version": 3, "queries": 200, "keys": 384, "dim": 128}
_STEP = {"version": 3, "keys": 384, "dim": 128, "rotary_dim": 64}
BESIDE_FA3 = {
    "fa3_fwd_interface": [
        AttentionCase(**_THIRD),
        AttentionCase(**_THIRD, causal=True, softcap=15.0),
        AttentionCase(version=3, queries=239, keys=100, dim=192, dim_v=128, causal=True),
        AttentionCase(version=3, queries=130, keys=130, packed="qkv", causal=True),
        AttentionCase(**_THIRD, ragged=True, seqused=True, causal=True),
        AttentionCase(version=3, queries=200, keys=384, dim=64, dim_v=512, causal=True),
        CacheCase(**_STEP, queries=3, new_keys=3, batch_idx=True),
    ],
    "flash_attn_interface": [
        AttentionCase(**_THIRD, window=(50, 7), dtype=torch.float16),
        AttentionCase(**_THIRD, ragged=True, causal=True, window=(63, 0)),
        CacheCase(version=3, queries=1, keys=2048, dim=128, page_size=16, causal=True),
        CacheCase(**_STEP, queries=4, new_keys=4, causal=True, leftpad=True, interleaved=False),
        CacheCase(**_STEP, queries=64, new_keys=30, window=(90, 0), ragged=True, page_size=4, batch_idx=True),
        CacheCase(**_STEP, queries=16, new_keys=16, causal=True, rotary_seqlens=True),
        AttentionCase(**_THIRD, chunk=100),
        AttentionCase(**_THIRD, chunk=72, causal=True, ragged=True),
        AttentionCase(version=3, queries=239, keys=100, dim=128, chunk=48, window=(30, 9)),
        CacheCase(**_STEP, queries=16, new_keys=16, chunk=40, leftpad=True),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_a_call_matches_the_oracle(device, name):
    call = CASES[name].build(device)
    call.check(call.run())


@pytest.mark.parametrize(("splits", "dim", "dtype"), SHAPES)
def test_combine(device, splits, dim, dtype):
    check_combine(splits, dim, dtype, device)


def test_one_split_makes_qv_batch_invariant(cuda):
    torch.manual_seed(0)
    q, qv = torch.randn(7, 1, 16, 576, device=cuda).bfloat16().split([64, 512], -1)
    k, v = torch.randn(7, 3000, 1, 576, device=cuda).bfloat16().split([64, 512], -1)
    lengths = torch.tensor([700, 3000, 1, 0, 2999, 64, 1500], dtype=torch.int32, device=cuda)

    def attend(rows):
        options = {"qv": qv[rows], "cache_seqlens": lengths[rows], "num_splits": 1}
        return flash_attn_with_kvcache(q[rows], k[rows], v[rows], **options)

    assert torch.equal(attend(slice(7)), torch.cat([attend(slice(b, b + 1)) for b in range(7)]))


def test_new_keys_for_an_fp8_cache_are_divided_by_their_descales(device):
    q, k, v = torch.randn(3, 2, 1, 2, 128, device=device).to(torch.float8_e4m3fn).bfloat16()
    caches = torch.zeros(2, 2, 16, 2, 128, device=device).to(torch.float8_e4m3fn)
    descale = torch.tensor(0.25, device=device).expand(2, 2)
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, k_descale=descale, v_descale=descale)
    assert torch.equal(caches[0, :, :1].float(), 4 * k.float()) and torch.equal(out, v)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("rotates", [False, True])
def test_the_short_way_agrees_with_the_long_way(device, paged, rotates):
    """A `cache_batch_idx` takes the long way, on which torch adds the new keys to the lengths."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 5, 3, 40, 128, device=device).bfloat16()
    caches = torch.randn(2, 5, 64, 40, 128, device=device).bfloat16()
    rows = torch.arange(5, dtype=torch.int32, device=device)
    options = {"cache_seqlens": rows.new_tensor([0, 61, -7, 17, -1]), "causal": True}
    options |= {"page_table": rows.flip(0)[:, None] if paged else None, "return_softmax_lse": True}
    if rotates:
        options["rotary_cos"], options["rotary_sin"] = torch.rand(2, 64, 32, device=device)
    others = caches.clone()
    short = flash_attn_with_kvcache(q, *caches, k, v, **options)
    long = flash_attn_with_kvcache(q, *others, k, v, cache_batch_idx=rows, **options)
    assert torch.equal(caches, others)
    torch.testing.assert_close(short, long)


@pytest.mark.parametrize("name", EVERY_PATH)
def test_a_graph_captures_the_call(cuda, name):
    """Capture fails on any wait for the device."""
    EVERY_PATH[name].build(cuda).run()
    call, graph = EVERY_PATH[name].build(cuda), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.run()
    graph.replay()
    call.check(result)


def test_a_graph_follows_new_cache_lengths(cuda):
    case = CacheCase(version=3, queries=1, new_keys=1, rotary_dim=32, leftpad=True, batch_idx=True)
    captured, graph = case.build(cuda), torch.cuda.CUDAGraph()
    captured.run()
    with torch.cuda.graph(graph):
        result = captured.run()
    later = replace(case, scale=case.dim**-0.5).build(cuda)  # the same call, from another seed
    for name, value in later.keywords.items():
        if torch.is_tensor(value):
            later.keywords[name] = captured.keywords[name].copy_(value)
    graph.replay()
    later.check(result)


@pytest.mark.parametrize(
    ("module", "case"), [(module, case) for module, cases in BESIDE_FA3.items() for case in cases]
)
def test_the_real_flash_attention_3_agrees(cuda, module, case):
    if torch.cuda.get_device_capability(cuda)[0] != 9:
        pytest.skip("FlashAttention-3 is built for Hopper")
    real = pytest.importorskip(module, reason=f"needs FlashAttention-3 as {module}", exc_type=ImportError)
    ours, theirs = case.build(cuda), case.build(cuda)
    found, wanted = ours.run(), theirs.run(real)
    ours.check(found)
    assert len(found) == len(wanted)
    assert [(x.shape, x.dtype) for x in found[:2]] == [(x.shape, x.dtype) for x in wanted[:2]]

    (out, lse), (real_out, real_lse) = ours.rows_in_use(found), theirs.rows_in_use(wanted)
    naive_error = (ours.expected.naive - ours.expected.exact).abs().max()
    torch.testing.assert_close(out, real_out, atol=2 * naive_error.item(), rtol=torch.finfo(out.dtype).eps)
    torch.testing.assert_close(lse, real_lse, atol=1e-2, rtol=1e-4)
    offsets = ours.keywords.get("cu_seqlens_q")
    if offsets is not None and not offsets.diff().all():
        return  # It drops the new keys of a sequence with no query; `check` has judged our caches.
    for name in {"k_cache", "v_cache"} & ours.keywords.keys():
        torch.testing.assert_close(ours.keywords[name], theirs.keywords[name], atol=1e-3, rtol=1e-3)
