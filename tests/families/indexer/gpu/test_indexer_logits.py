"""The indexer's logits in serving: graphs, large caches, negative scales, and beside DeepGEMM."""

import math

import pytest
import torch

from attngen import indexer
from attngen._families.indexer.cases.indexer import PackedCase, PagedCase
from attngen.compat import deep_gemm
from attngen.reference import indexer as reference

FORMATS = pytest.mark.parametrize("format", ["fp8", "fp4"])
BACKENDS = pytest.mark.parametrize("backend", [None, "portable"])


def ints(values, device):
    return torch.as_tensor(values, device=device).int()


def difference(found, expected):
    """DeepGEMM's measure, over the logits that `expected` has."""
    x, y = (logits[expected > -math.inf].double() for logits in (found, expected))
    return float(1 - 2 * (x * y).sum() / (x * x + y * y).sum())


def assert_same_logits(found, expected):
    assert torch.equal(found == -math.inf, expected == -math.inf)
    assert difference(found, expected) < 1e-7


def paged_inputs(device, batch, next_n, keys, format="fp8", heads=64, dim=128):
    """q, cache, weights and page_table, with `keys` cached for each sequence."""
    table = torch.randperm(batch * keys // 64, device=device).int().view(batch, -1)
    cache = indexer.new_cache(table.numel(), 64, dim, format=format, device=device)
    indexer.append(torch.randn(batch, keys, dim, device=device), cache, table, ints([keys] * batch, device))
    q = indexer.quantize(torch.randn(batch, next_n, heads, dim, device=device), format=format)
    return q, cache, torch.randn(batch * next_n, heads, device=device), table


@FORMATS
@BACKENDS
def test_long_rows(cuda, format, backend):
    PackedCase(format, backend, queries=820, keys=9000).check(cuda)
    for next_n in (1, 4, 6):
        PagedCase(format, backend, batch=4, next_n=next_n, longest=70000, blocks=7).check(cuda)


@FORMATS
def test_a_logits_bits_depend_on_nothing_but_its_query_and_key(cuda, format):
    q, cache, weights, table = paged_inputs(cuda, 9, 5, 4096, format)
    kv_lens = ints([4096] * 9, cuda)
    first = indexer.paged_logits(q, cache, weights, table, kv_lens)
    for blocks in range(1, 200, 10):
        schedule = indexer.schedule(kv_lens, next_n=5, blocks=blocks)
        assert torch.equal(indexer.paged_logits(q, cache, weights, table, kv_lens, schedule=schedule), first)
    keys = indexer.gather(cache, table[-1:], ints([0, 4096], cuda), 4096, format=format)
    alone = indexer.logits([part[-1, -1:] for part in q], keys, weights[-1:], ints([0], cuda), kv_lens[:1])
    assert torch.equal(alone, first[-1:])


@pytest.mark.parametrize(("next_n", "heads"), [(1, 64), (2, 64), (4, 20)])
def test_a_small_call_has_the_bits_of_a_large_one(cuda, next_n, heads):
    """One block cannot hold 24 steps of keys. Two just can, which makes the call small."""
    arguments = *paged_inputs(cuda, 1, next_n, 24 * 64, heads=heads), ints([24 * 64 - 5], cuda)
    large, *small = (
        indexer.paged_logits(
            *arguments, schedule=indexer.schedule(arguments[-1], next_n=next_n, blocks=blocks)
        )
        for blocks in (1, 2, 5, 132)
    )
    assert all(torch.equal(logits, large) for logits in small)


@FORMATS
def test_a_captured_step_follows_new_lengths(cuda, format):
    q, cache, weights, table = paged_inputs(cuda, 3, 2, 1024, format)
    k, kv_lens = torch.randn(3, 2, 128, device=cuda), ints([2, 2, 2], cuda)

    def step(module, cache):
        module.append(k, cache, table, kv_lens)
        return module.paged_logits(q, cache, weights, table, kv_lens)

    step(indexer, cache)
    twin, graph = cache.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = step(indexer, cache)
    for lengths in ([1024, 0, 65], [3, 700, 1]):
        kv_lens.copy_(ints(lengths, cuda))
        k.normal_()
        graph.replay()
        assert_same_logits(found, step(reference, twin))
        assert torch.equal(cache, twin)


def test_a_compiled_step_equals_the_eager_one(device):
    q, *arguments = paged_inputs(device, 3, 2, 256)

    def step(kv_lens):
        return indexer.paged_logits(q, *arguments, kv_lens)

    kv_lens = ints([256, 1, 70], device)
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(kv_lens), step(kv_lens))


@BACKENDS
def test_pages_past_four_gigabytes(cuda, backend):
    q, small, weights, table = paged_inputs(cuda, 1, 2, 128)
    large = torch.empty((520_000, *small.shape[1:]), dtype=torch.uint8, device=cuda)
    k, kv_lens, far_table = torch.randn(1, 100, 128, device=cuda), ints([100], cuda), table + len(large) - 2
    indexer.append(k, small, table, kv_lens)
    indexer.append(k, large, far_table, kv_lens)
    found = indexer.paged_logits(q, large, weights, far_table, kv_lens, backend=backend)
    assert torch.equal(found, indexer.paged_logits(q, small, weights, table, kv_lens, backend=backend))


@BACKENDS
def test_empty_contexts_and_empty_calls(device, backend):
    q, cache, weights, table = paged_inputs(device, 32, 1, 64)
    none = ints([0] * 32, device)
    for pages in (cache, cache[:0]):
        assert (indexer.paged_logits(q, pages, weights, table, none, backend=backend) == -math.inf).all()
    no_batch = indexer.paged_logits(q[0][:0], cache, weights[:0], table[:0], none[:0], backend=backend)
    assert no_batch.shape == (0, 64)
    no_keys = indexer.quantize(torch.ones(0, 128, device=device))
    found = indexer.logits(q[0][:, 0], no_keys, weights, none, none + 5, max_keys=3, backend=backend)
    assert found.shape == (32, 3) and (found == -math.inf).all()


@BACKENDS
@pytest.mark.parametrize("heads", [20, 64])
@pytest.mark.parametrize("queries", [1, 13])
def test_a_scales_sign_counts_as_its_rows(device, backend, heads, queries):
    def with_some_signs_moved(values, scales):
        moves = torch.rand_like(scales) < 0.1
        negated = values.view(torch.uint8) ^ (moves[..., None] * 128).to(torch.uint8)
        return negated.view(values.dtype), torch.where(moves, -scales, scales)

    def small_integers(*rows):  # which every path sums exactly
        values = torch.randint(-2, 3, (*rows, 128), device=device).float().to(torch.float8_e4m3fn)
        return values, torch.randint(1, 3, rows, device=device).float()

    pairs = small_integers(queries, heads), small_integers(700)
    rest = (
        torch.ones(queries, heads, device=device),
        ints([3] * queries, device),
        ints([690] * queries, device),
    )
    found = indexer.logits(*(with_some_signs_moved(*pair) for pair in pairs), *rest, backend=backend)
    assert torch.equal(found, reference.logits(*pairs, *rest))


def test_what_is_written_may_not_overlap_what_is_read(device):
    q, cache, weights, table = paged_inputs(device, 2, 1, 64)
    kv_lens = ints([[64, 64], [64, 64]], device)
    with pytest.raises(ValueError, match="out is written, so it must not overlap weights"):
        indexer.paged_logits(q, cache, weights, table, kv_lens[0], out=weights)
    with pytest.raises(ValueError, match="out is written, so it must not overlap kv_lens"):
        indexer.schedule(kv_lens, out=kv_lens)
    with pytest.raises(ValueError, match="cache is written, so it must not overlap k"):
        indexer.append(cache.flatten()[:1024].view(torch.float32).view(2, 1, 128), cache, table, kv_lens[0])


def aligned_stride(logits):
    """DeepGEMM's older releases align rows to less than its 1,024 bytes."""
    multiple = 1024 // logits.element_size()
    return -(-logits.stride(0) // multiple) * multiple, 1


@pytest.fixture
def peer(cuda):
    return pytest.importorskip("deep_gemm")


@pytest.mark.parametrize(
    ("heads", "dim", "width", "dtype"), [(64, 128, 0, torch.float32), (32, 64, 900, torch.bfloat16)]
)
def test_packed_logits_match_deepgemm(cuda, peer, heads, dim, width, dtype):
    q, _ = indexer.quantize(torch.randn(512, heads, dim, device=cuda))
    kv, weights = indexer.quantize(torch.randn(2048, dim, device=cuda)), torch.randn(512, heads, device=cuda)
    ends = ints(range(1537, 2049), cuda)
    starts = ends - torch.randint_like(ends, 900)
    arguments = (q, None), kv, weights, starts, ends, not width, width, dtype
    ours, theirs = (module.fp8_fp4_mqa_logits(*arguments) for module in (deep_gemm, peer))
    assert (ours.shape, ours.stride(), ours.dtype) == (theirs.shape, aligned_stride(theirs), theirs.dtype)
    if width:
        theirs[torch.arange(width, device=cuda) >= (ends - starts)[:, None]] = -math.inf
        assert difference(ours, theirs) < 1e-7
    else:
        assert_same_logits(ours, theirs)
        assert_same_logits(*(module.fp8_mqa_logits(q, *arguments[1:6]) for module in (deep_gemm, peer)))


def test_paged_logits_match_deepgemm(cuda, peer):
    (q, _), cache, weights, table = paged_inputs(cuda, 16, 2, 4096)
    lengths = torch.randint(2, 4097, (16, 1), device=cuda).int() - ints([1, 0], cuda)

    def run(module):
        metadata = module.get_paged_mqa_logits_metadata(lengths, 64, peer.get_num_sms())
        return metadata.shape, module.fp8_paged_mqa_logits(q, cache, weights, lengths, table, metadata, 5000)

    (our_shape, ours), (their_shape, theirs) = run(deep_gemm), run(peer)
    assert (our_shape, ours.shape, ours.stride()) == (their_shape, theirs.shape, theirs.stride())
    theirs[torch.arange(5000, device=cuda) >= lengths.view(-1, 1)] = -math.inf
    assert difference(ours, theirs) < 1e-7


def test_fp4_is_quantised_to_deepgemms_bytes(cuda, peer):
    x = torch.randn(4096, 128, device=cuda).bfloat16()
    values, scales = indexer.quantize(x, format="fp4")
    theirs = peer.utils.per_token_cast_to_fp4(x, use_ue8m0=True, gran_k=32, use_packed_ue8m0=True)
    assert torch.equal(values.view(torch.int8), theirs[0]) and torch.equal(scales, theirs[1].flatten())
