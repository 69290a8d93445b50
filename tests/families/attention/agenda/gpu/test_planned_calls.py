"""Calls that are planned on the device: mixed steps, keys that are split there, and staged keys."""

import random

import pytest
import torch
from tests.support.bad_values import assert_reported, reports_of

from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import compare, verify

MIXED = Case(
    ((1, 3000), (150, 9000), (3, 700), (70, 70), (0, 9), (1, 1), (80, 0)), layout="q_paged_kv", ragged_q=True
)
LONG = MIXED.but(
    lengths=((1, 500), (700, 2100), (40, 300), (2, 1500), (300, 300)), heads=32, spare_pages=2000
)

PLANNED = {
    "mixed": MIXED,
    "prompts alone": MIXED.but(lengths=((100, 100), (900, 1300), (33, 2000))),
    "steps alone, under a larger bound": MIXED.but(lengths=((1, 3000), (2, 50)), repeat=40, bounded=False),
    "much decoding": MIXED.but(lengths=((1, 2000),) * 100 + ((50, 400),), heads=16, kv_heads=8),
    "a wave and a little": MIXED.but(lengths=((570, 6000),), heads=32, kv_heads=8),
    "the most requests": MIXED.but(lengths=((1, 70), (9, 200), (20, 20), (2, 0)), repeat=256),
    "portable": MIXED.but(backend="portable", dtype="fp16"),
    "lse and sinks": MIXED.but(return_softmax="lse", sinks=True, padded=True),
    "stats and a window": MIXED.but(return_softmax="stats", window=(2000, 0), alibi="head"),
    "quantised": MIXED.but(kv_dtype="int8", out_dtype="nvfp4", cache_scales="sequence"),
    "fp8": MIXED.but(dtype="fp8", return_softmax="lse", page_size=1),
    "size 96": MIXED.but(dim=96, heads=14),
    "size 256": MIXED.but(dim=256, dtype="fp16"),
    "a mask": MIXED.but(mask="bits", mask_block=(16, 512)),
}

STAGED = {
    "16 bits": LONG,
    "size 64": LONG.but(dim=64, dtype="fp16", sinks=True, return_softmax="lse"),
    "fp8": LONG.but(kv_dtype="fp8", cache_scales="head", page_size=1, spare_pages=9000, return_softmax="lse"),
    "e5m2": LONG.but(kv_dtype="e5m2", cache_scales="one", dtype="fp16", cache_layout="halves"),
    "int8": LONG.but(kv_dtype="int8", cache_scales="sequence", padded=True, dim=80, strided=True),
    "nvfp4": LONG.but(kv_dtype="nvfp4", cache_scales="one", page_size=48, cache_layout="head_major"),
    "fp8 queries": LONG.but(dtype="fp8", q_scales="head", cache_scales="head"),
    "fp8 queries of size 256": LONG.but(dtype="fp8", dim=256),
    "size 512": LONG.but(kv_dtype="fp8", cache_scales="head", dim=512, heads=8, return_softmax="lse"),
    "size 512, with chunks that are not worth it": LONG.but(
        lengths=((700, 700), (9, 30000), (1, 50)), heads=16, kv_dtype="fp8", dim=512
    ),
    "a window": LONG.but(kv_dtype="fp8", window=(1500, 0), heads=64, softcap=20.0),
    "chunks": LONG.but(kv_dtype="fp8", chunk_size=1024, heads=128),
    "image spans": LONG.but(kv_dtype="fp8", key_ranges="spans"),
    "ranges left of a window": LONG.but(kv_dtype="fp8", window=(1000, 0), heads=128, key_ranges="scattered"),
    "spans across chunks": LONG.but(kv_dtype="fp8", chunk_size=1024, heads=128, key_ranges="spans"),
    "beams under a mask": LONG.but(repeat=2, beams=2, window=(1500, 0), mask="bits", mask_block=(16, 128)),
    "an fp8 output": LONG.but(kv_dtype="fp8", out_dtype="fp8", return_softmax="lse"),
    "an nvfp4 output": LONG.but(kv_dtype="int8", out_dtype="nvfp4", dim=64),
    "beams": LONG.but(repeat=3, beams=3, kv_dtype="int8"),
    "a ring": LONG.but(kv_dtype="fp8", window=(1200, 0), ring_slack=5, heads=128),
    "beside trees": LONG.but(lengths=(*LONG.lengths, (64, 3000)), kv_dtype="fp8", tree_words=2),
    "not causal, nor ragged": LONG.but(
        lengths=((300, 1100), (300, 40), (300, 0)), kv_dtype="fp8", causal=False, ragged_q=False
    ),
    "split keys": LONG.but(lengths=((100, 20000),), kv_dtype="nvfp4"),
    "a short chunk that is not worth it": LONG.but(
        lengths=((700, 700), (9, 60000)), heads=32, kv_heads=8, kv_dtype="fp8"
    ),
}


def assert_right_and_repeatable(call):
    first = verify(call)[0].clone()
    assert torch.equal(call.run()[0].view(torch.uint8), first.view(torch.uint8))


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability(cuda) != (9, 0):
        pytest.skip("only the hopper back end stages keys")
    return cuda


@pytest.mark.parametrize("name", PLANNED)
def test_a_planned_call(cuda, name):
    call = Call(PLANNED[name], cuda)
    assert call.explain()[0].startswith("agenda")
    assert_right_and_repeatable(call)


@pytest.mark.parametrize("name", STAGED)
def test_staged_keys(hopper, name):
    call = Call(STAGED[name], hopper)
    assert any("_tma_" in kernel for kernel in call.explain())
    assert_right_and_repeatable(call)


@pytest.mark.parametrize("dim", [64, 128])
def test_a_brief_mixed_step_is_left_to_prefill(hopper, dim):
    call = Call(MIXED.but(lengths=((1, 300), (150, 500), (3, 70), (0, 9), (1, 1), (80, 0)), dim=dim), hopper)
    assert [kernel.partition("_")[0] for kernel in call.explain()] == ["prefill"]
    assert_right_and_repeatable(call)


def test_more_keys_than_the_workspace_holds_take_several_passes(hopper):
    case = LONG.but(lengths=((160, 40000), (1, 900), (160, 30000)), heads=128, kv_heads=16, kv_dtype="fp8")
    call = Call(case, hopper)
    assert 250_000_000 < call.workspace_size() <= 256_000_000
    staged, whole = (call.run(**changes)[0].clone() for changes in ({}, {"batch_invariant": True}))
    assert (staged - whole).float().norm() < 0.005 * whole.float().norm()


@pytest.mark.parametrize("share", [0.95, 0.2])
def test_less_workspace_gives_the_same_attention(hopper, share):
    call = Call(STAGED["fp8"], hopper)
    workspace = torch.empty(int(call.workspace_size() * share), dtype=torch.uint8, device=hopper)
    compare(call, *call.run(workspace=workspace))


@pytest.mark.parametrize("page", [-1, 2**30])
@pytest.mark.parametrize("column", [0, 60, 131])
def test_a_bad_page_among_staged_keys_spoils_its_request_alone(hopper, column, page):
    call = Call(LONG.but(kv_dtype="fp8"), hopper)
    clean = call.run()[0].clone()
    call.options["page_table"][1, column] = page
    (out, _), reports = reports_of(call.run)
    assert_reported(reports, "page_table", 1, page)
    assert out[1:701].isnan().all()
    assert torch.equal(out[:1], clean[:1]) and torch.equal(out[701:], clean[701:])


def test_a_bad_length_in_a_batch_that_is_staged_whole(hopper):
    call = Call(STAGED["not causal, nor ragged"], hopper)
    clean = call.run()[0].clone()
    call.options["kv_lens"][1] = 2**30
    (out, _), reports = reports_of(call.run)
    assert_reported(reports, "kv_lens", 1, 2**30)
    assert out[1].isnan().all() and torch.equal(out[::2], clean[::2])


# Only the first tiles read one key, and only the last tile the other.
@pytest.mark.parametrize("key", [210, 2099])
@pytest.mark.parametrize("is_staged", [True, False], ids=["staged", "direct"])
@pytest.mark.parametrize("name", ["page_table", "cache_indirection"])
def test_a_bad_value_in_a_ring_of_beams_spoils_all_of_its_request(hopper, name, is_staged, key):
    lengths = ((700, 2100), (300, 300))
    case = STAGED["a ring"].but(
        lengths=lengths, beams=2 * (name != "page_table"), batch_invariant=not is_staged
    )
    call, slot = Call(case, hopper), key % case.ring_size
    assert any("_tma_" in kernel for kernel in call.explain()) == is_staged
    clean = call.run()[0].float()
    call.options[name][(0, slot // 16) if name == "page_table" else (0, 0, slot)] = 2**30
    (out, _), reports = reports_of(call.run)
    assert_reported(reports, name, 0, 2**30)
    assert out[:700].float().isnan().all() and torch.equal(out[700:].float(), clean[700:])


@pytest.mark.parametrize("kv_dtype", ["same", "fp8"])
def test_one_graph_serves_any_mix(cuda, kv_dtype):
    call = Call(
        MIXED.but(
            lengths=((400, 4000),) * 6,
            heads=16,
            kv_dtype=kv_dtype,
            filler=0.0,
            spare_pages=3000,
            bounded=False,
        ),
        cuda,
    )
    call.run()
    graph, rng = torch.cuda.CUDAGraph(), random.Random(0)
    with torch.cuda.graph(graph):
        for _ in range(2):  # so that one call's last kernel meets the next one's first
            out, _ = call.run()
    for _ in range(8):
        queries = [rng.choice([0, 1, 1, 3, 40, 400]) for _ in range(6)]
        call.options["cu_seqlens_q"].copy_(torch.tensor([0, *queries]).cumsum(0))
        call.options["kv_lens"].copy_(
            torch.tensor([rng.randint(n, rng.choice([400, 4000])) for n in queries])
        )
        graph.replay()
        compare(call, out)
