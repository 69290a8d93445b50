"""MLA as a server uses it. test_matrix.py checks each kernel on its own."""

import math

import pytest
import torch
from latent_batches import FP8, Batch, Prompts, ints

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


def test_pages_and_lengths_out_of_range_reach_nothing(cuda):
    """Without ATTNGEN_CHECK, the cache's kernels skip such tokens."""
    memory = torch.zeros(4, 16, 1, 576, dtype=torch.bfloat16, device=cuda)
    paged = memory[1:3], ints([[2], [-1], [1]], cuda), ints([1, 1, 17], cuda)
    mla.append(*torch.ones_like(memory[:3, :1, 0]).split([512, 64], -1), *paged)
    assert not memory.any()
    memory.fill_(1)
    rows, offsets = mla.load(*paged, count=20)
    assert offsets.tolist() == [0, 1, 2, 18]
    assert rows.any(-1).tolist() == [False] * 2 + [True] * 16 + [False] * 2


def test_values_on_the_device_are_checked_on_request(device, monkeypatch):
    batch = Batch((70, 3), device)
    q, prompts = batch.normal(2, 1, 16, 576), Prompts(batch, (2, 2))
    indices, bad_pages = ints([[[0]], [[0]]], device), (batch.cache, batch.page_table + 4, batch.kv_lens)
    monkeypatch.setattr("attngen._operation.CHECK_VALUES", True)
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
