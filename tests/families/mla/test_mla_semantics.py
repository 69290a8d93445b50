"""What MLA computes, on the CPU path, against an oracle and against values worked out by hand."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.latent_batches import FP8, Batch, Prompts, ints, real_rows

import attngen
from attngen import mla
from attngen._core.verifying.verdicts import Mismatch
from attngen._families.mla.cases.calls import DenseCase
from attngen._families.mla.cases.sparse_calls import SparseCase
from attngen._families.mla.reference import attend
from attngen.reference import mla as reference

FORMATS = pytest.mark.parametrize("cache_dtype", [None, FP8, torch.uint8], ids=["same", "fp8", "packed"])
SMALL = {"latent_dim": 32, "rope_dim": 16, "page_size": 4}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@FORMATS
@pytest.mark.parametrize("causal", [False, True])
def test_decode(cache_dtype, causal):
    batch = Batch((1, 0, 17, 70), cache_dtype=cache_dtype, page_size=16)
    q, sinks = batch.normal(4, 3, 5, 576), torch.randn(5) if causal else None
    options = {"scale": 0.07, "causal": causal, "sinks": sinks}
    found = mla.decode(q, *batch.paged, cache_scale=batch.cache_scale, return_softmax="lse", **options)
    batch.check_decode(found, q, **options)


def test_ragged_decode_leaves_the_rows_of_no_sequence():
    batch = Batch((9, 4, 20), **SMALL)
    q, out = batch.normal(6, 2, 48), torch.full((6, 2, 32), 7.0, dtype=torch.bfloat16)
    ragged = {"cu_seqlens_q": ints([0, 2, 2, 5]), "max_seqlen_q": 3, "rope_dim": 16, "out": out}
    _, lse = mla.decode(q, *batch.paged, scale=0.2, causal=True, return_softmax="lse", **ragged)
    batch.check_decode((out[:5], lse[:5]), q[:5].split([2, 0, 3]), 0.2, causal=True)
    assert (out[5] == 7).all()


@FORMATS
def test_sparse_attends_the_listed_rows_of_both_pools(cache_dtype):
    main, extra = (Batch((40,), cache_dtype=cache_dtype, page_size=size) for size in (16, 2))
    a, b, q = main.slots(0).tolist(), extra.slots(0).tolist(), main.normal(3, 4, 576)
    poisoned = next(slot for slot in range(48) if slot not in a)
    found = mla.sparse(
        q,
        main.cache,
        ints([[a[3], -1, a[3], a[9]], [a[0], 48, poisoned, poisoned], [poisoned] * 4]),
        counts=ints([4, 2, 0]),
        extra_cache=extra.cache,
        extra_indices=ints([[b[1], b[2]], [-1, b[7]], [-1, b[0]]]),
        extra_counts=ints([1, 2, 1]),
        scale=0.07,
        cache_scale=main.cache_scale,
        return_softmax="lse",
    )
    chosen = [([a[3], a[3], a[9]], [b[1]]), ([a[0]], [b[7]]), ([], [])]
    main.check(
        found, q[:, None], [torch.cat([main.rows(ints(i)), extra.rows(ints(j))]) for i, j in chosen], 0.07
    )
    assert not found[0][2].any()


def test_a_sink_takes_its_share_once():
    q, cache = torch.zeros(1, 1, 16), torch.ones(3, 1, 16)
    options = {"scale": 1.0, "rope_dim": 8, "sinks": torch.zeros(1), "return_softmax": "stats"}
    out, stats = mla.sparse(q, cache, ints([[0, 1, 2]]), **options)
    assert out.tolist() == [[[0.75] * 8]]
    assert stats.tolist() == [[[0, 4]]]


def test_the_schedule_sums_blocks_and_overheads():
    assert mla.schedule(ints([0, 64, 65])).diff().diff().tolist() == [1, 1]


def test_absorbed_decode_equals_prefill():
    batch = Batch((11,), dtype=torch.float64, spare=3, **SMALL)
    prompts = Prompts(batch, (3,), own_dim=8, ragged=False)
    up_k, up_v = prompts.weight.view(4, 16, 32).chunk(2, 1)
    paged = batch.cache, batch.page_table, prompts.options["kv_lens"]
    mla.append(prompts.latent, prompts.k_pe, *paged)
    q = torch.cat([torch.einsum("bthd,hdc->bthc", prompts.q[..., :8], up_k), prompts.q[..., 8:]], -1)
    absorbed = mla.decode(q, *paged, scale=prompts.options["scale"], causal=True, rope_dim=16)
    torch.testing.assert_close(
        torch.einsum("bthc,hdc->bthd", absorbed, up_v), prompts.run(reference.prefill, budget=1)
    )


@pytest.mark.parametrize("interleaved", [False, True])
def test_append_rotates_as_rope_does_even_where_it_writes_nothing(interleaved):
    rope, positions = attngen.rope.plain(16, 50), ints([7, 30, 2])
    latent, k_pe, q, cache = (
        torch.randn(3, 32),
        torch.randn(3, 16),
        torch.randn(3, 4, 24),
        torch.zeros(2, 4, 1, 48),
    )
    wanted_q, wanted_k = (
        attngen.rope.rotate(x, rope, positions, rope_interleaved=interleaved)
        for x in (q[..., 8:], k_pe[:, None])
    )
    untouched = q[..., :8].clone()
    rotation = {"rope": rope, "rope_interleaved": interleaved, "positions": positions}
    mla.append(latent, k_pe, cache, slot_mapping=ints([5, -1, 0]), q_pe=q[..., 8:], k_pe_out=k_pe, **rotation)
    assert torch.equal(q, torch.cat([untouched, wanted_q], -1))
    assert torch.equal(k_pe, wanted_k[:, 0])
    assert torch.equal(cache.view(8, 48)[[5, 0]], torch.cat([latent, k_pe], -1)[[0, 2]])
    assert cache.any(-1).sum() == 2


def test_a_packed_row_has_a_scale_for_each_128_channels():
    latent = torch.tensor([448.0, 3616, 0, -0.4]).repeat_interleave(128)[None].bfloat16()
    k_pe, cache = torch.randn(1, 64).bfloat16(), torch.zeros(1, 1, 1, 656, dtype=torch.uint8)
    mla.append(latent, k_pe, cache, slot_mapping=ints([0]))
    row = cache.flatten()
    assert row[512:528].view(torch.float32).tolist() == [1, 16, 2**-22, 2**-10]
    assert row[:512:128].view(FP8).tolist() == [448, 224, 0, -416]
    assert torch.equal(row[528:].view(torch.bfloat16), k_pe[0])
    assert torch.equal(mla.load(cache, ints([[0]]), ints([1]), count=1)[0].double(), real_rows(row[None]))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.integers(0, 30), st.integers(0, 12))
@settings(max_examples=40)
def test_load_gives_a_range_of_the_sequences_end_to_end(lengths, start, count):
    batch = Batch(tuple(lengths), cache_dtype=FP8, **SMALL)
    rows, offsets = mla.load(*batch.paged, start=start, count=count, cache_scale=batch.cache_scale)
    tokens = [(i, slot) for i in range(len(lengths)) for slot in batch.slots(i).tolist()][
        start : start + count
    ]
    assert offsets.tolist() == [sum(owner < i for owner, _ in tokens) for i in range(len(lengths) + 1)]
    assert torch.equal(rows[: len(tokens)], batch.rows(ints([slot for _, slot in tokens]))[:, 0].bfloat16())
    assert not rows[len(tokens) :].any()


@pytest.mark.parametrize(
    "case", [DenseCase(ragged=True, tokens=2, sinks=True), SparseCase(holes=True, counts=True)]
)
def test_the_kernel_checks_pass_right_results_and_notice_wrong_ones(case, monkeypatch):
    case.check("cpu")
    right = attend.paged_attention
    monkeypatch.setattr(
        attend, "paged_attention", lambda *qkv, scale, **given: right(*qkv, scale=scale * 1.1, **given)
    )
    with pytest.raises(Mismatch, match="out: "):
        case.check("cpu")
