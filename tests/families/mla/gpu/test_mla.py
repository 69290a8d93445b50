"""MLA as a server uses it. test_kernels.py checks each kernel on its own."""

import math

import pytest
import torch
from tests.support.latent_batches import FP8, Batch, Prompts, ints

import attngen
from attngen import mla

FORMATS = pytest.mark.parametrize("cache_dtype", [None, FP8, torch.uint8], ids=["same", "fp8", "packed"])
SCALE = 192**-0.5


def decode(q, batch, **options):
    options = {"cache_scale": batch.cache_scale, "return_softmax": "lse"} | options
    return mla.decode(q, *batch.paged, scale=SCALE, causal=True, **options)


def sparse(q, batch, indices, **options):
    options = {"cache_scale": batch.cache_scale, "return_softmax": "lse"} | options
    return mla.sparse(q, batch.cache, indices, scale=SCALE, **options)


def same_bits(first, second):
    return all(map(torch.equal, first, second))


@FORMATS
@pytest.mark.parametrize("heads", [16, 128])
def test_unused_memory_changes_no_bit(device, cache_dtype, heads):
    batch = Batch((1, 17, 45), device, cache_dtype=cache_dtype)
    q, stored = batch.normal(3, 1, heads, 576), batch.cache.view(torch.uint8)
    unused, results = (stored == 255).all(-1), []
    for filler in (255, 0x7F, 0):
        stored[unused] = filler
        results.append(decode(q, batch))
    assert same_bits(results[0], results[2])
    assert same_bits(results[1], results[2])
    batch.check_decode(results[0], q, SCALE, causal=True)


@pytest.mark.parametrize("tokens", [64, 65])
def test_indices_past_the_count_are_not_followed(device, tokens):
    batch = Batch((100,), device)
    q, counts = batch.normal(tokens, 64, 576), ints([0, 1, 37] * 22, device)[:tokens]
    indices = batch.slots(0).int()[torch.randint(100, (tokens, 128))]
    poisoned = int(batch.cache.isnan().any(-1).flatten().nonzero()[0])
    is_tail = torch.arange(128, device=device) >= counts[:, None]
    found = sparse(q, batch, indices.masked_fill(is_tail, poisoned), counts=counts)
    assert same_bits(found, sparse(q, batch, indices.masked_fill(is_tail, -1), counts=counts))
    assert not found[0][0].any()
    keys = [batch.rows(row[:count]) for row, count in zip(indices, counts, strict=True)]
    batch.check(found, q[:, None], keys, SCALE)


@FORMATS
def test_a_softcap_comes_after_the_scales_and_spares_masks_and_sinks(device, backend, cache_dtype):
    batch = Batch((1, 0, 700, 64), device, cache_dtype=cache_dtype)
    q, options = batch.normal(4, 2, 16, 576), {"softcap": 1.5, "sinks": torch.linspace(-2, 6, 16).to(device)}
    batch.check_decode(decode(q, batch, backend=backend, **options), q, SCALE, causal=True, **options)
    slots = batch.slots(2).int()
    indices = torch.cat([slots, slots.new_full((9,), -1)]).expand(2, -1)
    found = sparse(q[2], batch, indices, backend=backend, **options)
    batch.check(found, q[2:3], [batch.rows(slots)], SCALE, **options)


@pytest.mark.parametrize("softcap", [0.0, 1e30])
def test_a_softcap_of_zero_or_beyond_all_scores_caps_nothing(device, backend, softcap):
    batch = Batch((130,), device)
    q = batch.normal(1, 1, 16, 576)
    batch.check_decode(decode(q, batch, softcap=softcap, backend=backend), q, SCALE, causal=True)


def test_the_lse_is_natural_and_a_sink_counts_once_across_splits(device):
    batch = Batch((1024,), device)
    q, indices = batch.normal(1, 1, 16, 576) * 0, batch.slots(0).int()[None, None]
    for sinks, keys in ((None, 1024), (torch.full((16,), math.log(512), device=device), 1536)):
        for _, lse in (decode(q, batch, sinks=sinks), sparse(q, batch, indices, sinks=sinks)):
            torch.testing.assert_close(lse, torch.full_like(lse, math.log(keys)))


@pytest.mark.parametrize("lengths", [(0, 3300, 0, 1), (0, 0, 0, 0)])
def test_a_workspace_of_the_advertised_size_may_hold_anything(cuda, lengths):
    batch = Batch(lengths, cuda, spare=4000)
    q = batch.normal(4, 1, 16, 576)
    size = attngen.workspace_size(mla.decode, q, *batch.paged, scale=SCALE, causal=True, return_softmax="lse")
    memory = torch.full((size + 256,), 255, dtype=torch.uint8, device=cuda)
    batch.check_decode(decode(q, batch, workspace=memory[:size]), q, SCALE, causal=True)
    assert (memory[size:] == 255).all()
    with pytest.raises(ValueError, match="workspace"):
        decode(q, batch, workspace=memory[: size - 1])


@FORMATS
def test_a_captured_step_follows_growing_sequences(cuda, cache_dtype):
    batch = Batch((62, 0, 1500), cuda, cache_dtype=cache_dtype, spare=8)
    q, new, rope = batch.normal(3, 2, 16, 576), batch.new_tokens(3, 2), attngen.rope.plain(64, 2048)
    rotation = {"rope": tuple(table.to(cuda) for table in rope), "rope_interleaved": True}

    def step():
        batch.kv_lens.add_(2)
        mla.append(*new, *batch.paged, q_pe=q[..., 512:], cache_scale=batch.cache_scale, **rotation)
        return decode(q, batch, schedule=mla.schedule(batch.kv_lens))

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step()
    for _ in range(3):
        for tensor in (q, *new):
            tensor.normal_()
        graph.replay()
        batch.check_decode(found, q, SCALE, causal=True)


def test_calls_on_two_streams_repeat_their_bits(cuda):
    batches = Batch((5000, 10), cuda), Batch((3, 2700), cuda)
    q, streams = batches[0].normal(2, 1, 128, 576), [torch.cuda.Stream(cuda) for _ in batches]
    alone, together = [decode(q, batch) for batch in batches], []
    torch.cuda.synchronize(cuda)
    for _ in range(10):
        for stream, batch in zip(streams, batches, strict=True):
            with torch.cuda.stream(stream):
                together.append(decode(q, batch))
    torch.cuda.synchronize(cuda)
    assert all(map(same_bits, together, alone * 10))


@FORMATS
@pytest.mark.parametrize("backend", [None, "portable"])
def test_an_invariant_sparse_token_has_the_same_bits_in_any_batch(device, backend, cache_dtype):
    batch = Batch((1023,), device, cache_dtype=cache_dtype)
    q, keys = batch.normal(7, 16, 576), torch.randint(-200, 1023, (7, 700), dtype=torch.int32, device=device)
    slots = (batch.page_table[0, keys // 64] * 64 + keys % 64).masked_fill(keys < 0, -1)
    options = {"batch_invariant": True, "backend": backend}
    together = sparse(q, batch, slots, **options)
    assert together[0].isfinite().all()
    for some in (slice(0, 1), slice(2, 5)):
        assert same_bits(sparse(q[some], batch, slots[some], **options), [x[some] for x in together])


def test_pages_beyond_4_gb(cuda):
    rows, q = (torch.randn(1, *shape, 576, device=cuda).bfloat16() for shape in ((100,), (1, 16)))
    cache, kv_lens = torch.empty(60000, 64, 1, 576, dtype=torch.bfloat16, device=cuda), ints([100], cuda)

    def results(first_page):
        paged = cache, ints([[first_page, first_page + 1]], cuda), kv_lens
        mla.append(*rows.split([512, 64], -1), *paged)
        indices = ints(range(64 * first_page, 64 * first_page + 100), cuda)[None, None]
        dense = mla.decode(q, *paged, scale=SCALE, causal=True)
        return mla.load(*paged, count=100)[0], dense, mla.sparse(q, cache, indices, scale=SCALE)

    far = results(59998)
    assert torch.equal(far[0], rows[0])
    assert same_bits(far, results(0))


def test_bad_values_raise_at_the_call_on_request(device, monkeypatch):
    batch = Batch((70, 3), device)
    q, prompts = batch.normal(2, 1, 16, 576), Prompts(batch, (2, 2))
    indices, bad_pages = ints([[[0]], [[0]]], device), (batch.cache, batch.page_table + 4, batch.kv_lens)
    monkeypatch.setattr("attngen._core.operation.CHECK_VALUES", True)
    for named, call in [
        ("page_table", lambda: mla.append(*batch.new_tokens(2, 1), *bad_pages)),
        ("page_table", lambda: mla.load(*bad_pages, count=8)),
        ("max_prefix_tokens", lambda: prompts.run(budget=8, max_prefix_tokens=72)),
        ("page_table", lambda: mla.decode(q, *bad_pages, scale=SCALE, causal=True)),
        ("counts", lambda: sparse(q, batch, indices, counts=indices[..., 0] + 2)),
    ]:
        with pytest.raises(ValueError, match=named):
            call()
    batch.check_decode(decode(q, batch), q, SCALE, causal=True)


@pytest.mark.parametrize("offsets", [(2, 3, 5), (4,)])
def test_rows_of_no_request_hold_no_earlier_result(device, backend, offsets):
    batch = Batch((700, 3), device)
    q, count = batch.normal(7, 16, 576), len(offsets) - 1
    paged = batch.cache, batch.page_table[:count], batch.kv_lens[:count]
    options = {"scale": SCALE, "causal": True, "return_softmax": "lse", "backend": backend}
    options |= {"cu_seqlens_q": ints(offsets, device), "max_seqlen_q": 2}
    given = torch.ones_like(q[..., :512])
    given.clone(), given[..., 0].float()  # what the allocator will hand out next
    out, lse = mla.decode(q, *paged, **options)
    mla.decode(q, *paged, out=given, **options)
    spare = [*range(offsets[0]), *range(offsets[-1], 7)]
    assert not out[spare].any()
    assert (lse[spare] == -math.inf).all()
    assert (given[spare] == 1).all()


def test_an_output_may_not_overlap_an_input(device):
    batch = Batch((70, 3), device)
    q, (latent, k_pe), prompts = batch.normal(2, 1, 16, 576), batch.new_tokens(2, 1), Prompts(batch, (2, 2))
    rows, rope = batch.cache.flatten(0, 2), attngen.rope.plain(64, 128, device=device)
    before, lengths = batch.cache.clone(), ints([1, 2, 3], device)
    for call in [
        lambda: decode(q, batch, out=q[..., :512]),
        lambda: sparse(q, batch, ints([[[0]], [[0]]], device), out=rows[:32, :512].view(2, 1, 16, 512)),
        lambda: mla.schedule(lengths[1:], out=lengths),
        lambda: mla.load(*batch.paged, count=8, out=rows[:8]),
        lambda: mla.append(rows[:2, None, :512], k_pe, *batch.paged),
        lambda: mla.append(latent, k_pe, *batch.paged, rope=rope, q_pe=q[..., :64], q_pe_out=q[..., 32:96]),
        lambda: mla.append(latent, k_pe, *batch.paged, rope=rope, k_pe_out=latent[..., :64]),
        lambda: prompts.run(budget=8, out=prompts.q[..., :128]),
    ]:
        with pytest.raises(ValueError, match="must not overlap"):
            call()
    assert torch.equal(batch.cache.view(torch.uint8), before.view(torch.uint8))


@pytest.mark.parametrize("keys", [40, 3000])
def test_an_infinite_sink_takes_all_the_weight(cuda, backend, keys):
    batch = Batch((keys, 0), cuda)
    sinks = torch.full((16,), math.inf, device=cuda)
    out, lse = decode(batch.normal(2, 1, 16, 576), batch, sinks=sinks, backend=backend)
    assert not out.any()
    assert (lse == math.inf).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("scale", [1e30, 1e37, 3e38])
def test_a_huge_scale_picks_the_best_key(cuda, backend, scale, sign):
    """The scores are distinct, and all of one sign. The keys are split among many blocks."""
    rows, order = torch.randn(3072, 576, device=cuda).half(), torch.randperm(3072, device=cuda)
    rows[:, 512], rows[:, 513] = order // 64 + 1, order % 64
    q = torch.zeros(1, 1, 16, 576, dtype=torch.float16, device=cuda)
    q[..., 512], q[..., 513] = 64 * sign, sign
    paged = rows.view(48, 64, 1, 576), ints([range(48)], cuda), ints([3072], cuda)
    out = mla.decode(q, *paged, scale=scale, causal=True, backend=backend)
    assert torch.equal(out, rows[(order * sign).argmax(), :512].expand_as(out))


@pytest.mark.parametrize("keys", [2, 3000])
def test_the_largest_fp16_values_stay_finite(cuda, backend, keys):
    rows, q = (torch.randn(*shape, 576, device=cuda).half() for shape in ((47, 64, 1), (1, 1, 128)))
    rows[..., :256], rows[..., 256:512], q[..., :512] = 65504, -65504, 0
    out = mla.decode(
        q, rows, ints([range(47)], cuda), ints([keys], cuda), scale=SCALE, causal=True, backend=backend
    )
    torch.testing.assert_close(out, rows[0, 0, 0, :512].expand_as(out))


def test_a_million_small_fp16_weights_count(cuda, backend):
    """The first key is 14 above the rest."""
    rows = torch.zeros(2, 64, 1, 576, dtype=torch.float16, device=cuda)
    rows[..., :512], rows[0, 0, 0, :512], rows[0, 0, 0, 512] = 1, 0, 14
    q, table = torch.zeros_like(rows[:1, :1]), torch.ones(1, 1 << 14, dtype=torch.int32, device=cuda)
    q[..., 512], table[0, 0] = 1, 0
    options = {"scale": 1.0, "causal": True, "backend": backend}
    out = mla.decode(q, rows, table, ints([1 << 20], cuda), **options)
    exact = 1 / (1 + math.exp(14) / (2**20 - 1))
    assert (out.double() / exact - 1).abs().max() < 0.004


@pytest.mark.parametrize("heads", [8, 24, 40])
@pytest.mark.parametrize("topk", [5, 700])
def test_holes_may_give_nan(device, backend, heads, topk):
    """Only the second and the fourth token have one within their counts."""
    q, cache = (
        torch.randn(4, heads, 512, device=device).bfloat16(),
        torch.zeros(2, 64, 1, 584, device=device).byte(),
    )
    slots = torch.randint(128, (2, 4, topk), dtype=torch.int32, device=device)
    slots[0, 1, 0], slots[1, 2, -1], slots[1, 3, -2] = 128, -1, -1
    extra = {
        "extra_cache": cache,
        "extra_indices": slots[1],
        "extra_counts": torch.full_like(slots[0, :, 0], topk - 1),
    }
    out = mla.sparse(q, cache, slots[0], scale=1.0, rope_dim=0, holes_are_nan=True, backend=backend, **extra)
    assert out[1::2].isnan().all() and not out[::2].any()
