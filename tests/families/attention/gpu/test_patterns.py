"""Chunks, key ranges, custom masks, biases and key lists, beyond what the matrix shows."""

import math
from operator import itemgetter

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import attngen
from attngen import Mask
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import compare, verify

PAGED = "q_paged_kv"
KEYS = 128


def weights(queries, device, **options):
    """What the last query gives each of KEYS keys, when Q = 0: key j's value is 1 in channel j alone."""
    values = torch.eye(KEYS, dtype=torch.bfloat16, device=device)[:, None].repeat(1, 2, 1)
    cache, table = values.view(-1, 16, 2, KEYS), torch.arange(KEYS // 16, dtype=torch.int32, device=device)
    q = cache.new_zeros(1, queries, 8, KEYS)
    out = attngen.paged_attention(q, cache, cache, table[None], table.new_tensor([KEYS]), **options)
    return out[0, -1].float().cpu()


def shares(by_key):
    row = torch.zeros(KEYS)
    row[list(by_key)] = torch.tensor(list(by_key.values()))
    return row.expand(8, -1)


def equal_shares(*runs):
    keys = [key for run in runs for key in run]
    return shares(dict.fromkeys(keys, 1 / len(keys)))


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_a_chunk_starts_at_a_multiple_of_its_size(device, backend, queries):
    options = {"causal": True, "backend": backend}
    assert weights(queries, device, chunk_size=60, **options).equal(equal_shares(range(120, 128)))
    kept = weights(queries, device, chunk_size=61, window=(50, 0), kept_tokens=2, **options)
    assert kept.equal(equal_shares(range(2), range(122, 128)))


def test_a_key_range_adds_to_the_window_and_the_mask_has_the_last_word(device, backend, queries):
    ranges = indices([10, 16], device).repeat(1, queries, 1)
    options = {"causal": True, "window": (1, 0), "key_ranges": ranges, "backend": backend}
    assert weights(queries, device, **options).equal(equal_shares(range(10, 16), (126, 127)))
    odd = Mask.from_bool(torch.arange(KEYS, device=device).view(1, 1, 1, -1) % 2 == 1)
    assert weights(queries, device, mask=odd, **options).equal(equal_shares((11, 13, 15, 127)))


def test_blocks_hide_show_or_leave_it_to_bits_from_the_lowest_up(device, backend, queries):
    blocks = torch.tensor([[[[2, 0, 1, 2] + [0] * 6]]], dtype=torch.uint8, device=device)
    mask = Mask(blocks, (1000, 13), indices([[[[1 + 2**4 + 2**14, 2**8 + 2**20, -1, -1]]]], device))
    found = weights(queries, device, causal=False, mask=mask, backend=backend)
    assert found.equal(equal_shares((0, 4, 40), range(26, 39)))


@pytest.mark.parametrize("softcap", [None, 0.01])
def test_a_bias_is_neither_scaled_nor_capped(device, backend, queries, softcap):
    bias = torch.full((1, 1, 1, KEYS), -math.inf, device=device)
    bias[..., 5], bias[..., -1] = math.log(3), 0
    found = weights(queries, device, causal=False, bias=bias, scale=7.0, softcap=softcap, backend=backend)
    assert_close(found, shares({5: 0.75, KEYS - 1: 0.25}), rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_lowest_finite_bias_hides_a_key(device, backend, queries, dtype):
    bias = torch.zeros(1, 1, 1, KEYS, dtype=dtype, device=device)
    bias[..., 4:] = torch.finfo(dtype).min
    assert weights(queries, device, causal=False, bias=bias, backend=backend).equal(equal_shares(range(4)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_row_under_the_lowest_finite_bias_survives_a_merge(device, backend, queries, dtype):
    q = torch.randn(1, queries, 8, 128, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, 1, 2100, 2, 128, dtype=torch.bfloat16, device=device)
    bias = torch.full((1, 1, 1, 2100), torch.finfo(dtype).min, dtype=dtype, device=device)
    seen = attngen.attention(q, k, v, bias=bias, return_softmax="lse", backend=backend)
    assert (seen[1] < -3.3e38).all() and seen[1].isfinite().all()
    merged, _ = attngen.merge([seen[0], torch.zeros_like(q)], [seen[1], torch.full_like(seen[1], -math.inf)])
    assert merged.equal(seen[0])


def test_a_distance_bias_counts_from_the_query_and_clamps(device, backend, queries):
    table = torch.tensor([-math.inf, math.log(3), 0, 9, 9], device=device).repeat(8, 1)
    found = weights(queries, device, causal=True, distance_bias=table, backend=backend)
    assert_close(found, shares({KEYS - 2: 0.75, KEYS - 1: 0.25}), rtol=2**-7, atol=0)


def test_a_query_s_own_bias_counts_back_from_it_and_then_is_zero(device, backend, queries):
    tables = torch.zeros(1, queries, 8, KEYS - 1, device=device)
    tables[:, -1] = -math.inf
    tables[:, -1, :, 2] = math.log(3)
    found = weights(queries, device, causal=True, query_distance_bias=tables, backend=backend)
    assert_close(found, shares({KEYS - 3: 0.75, 0: 0.25}), rtol=2**-7, atol=0)


def test_each_token_has_its_own_sink(device, backend, queries):
    sinks = torch.full((1, queries, 8), 50.0, device=device)
    sinks[:, -1] = math.log(KEYS)
    found = weights(queries, device, causal=True, sinks=sinks, backend=backend)
    assert_close(found, equal_shares(range(KEYS)) / 2, rtol=2**-7, atol=0)


@pytest.mark.parametrize("size", [4, 8, 32])
def test_each_kv_head_attends_its_own_blocks(device, backend, queries, size):
    lists = indices([[[3, -1, 0], [99, 2, -5]]], device)
    found = weights(queries, device, causal=True, key_blocks=lists, key_block_size=size, backend=backend)
    assert found[:4].equal(equal_shares(range(size), range(3 * size, 4 * size))[:4])
    assert found[4:].equal(equal_shares(range(2 * size, 3 * size))[:4])


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "pattern",
    [
        {"bias": "same", "aligned_bias": True, "bias_axes": "hq"},
        {"bias": "same", "aligned_bias": True, "bias_axes": "b", "window": (304, 100), "softcap": 9.0},
        {"mask": "bits", "mask_block": (128, 128), "mask_axes": "q", "bits_axes": "bq"},
        {"mask": "blocks", "mask_block": (64, 64)},
        {"distance_reach": 100, "scale": 0.5},
        {"bias": "same", "aligned_bias": True, "window": (301, 7), "distance_reach": 50, "alibi": "head"},
        {"mask": "bits", "mask_block": (128, 128), "window": (301, 7), "key_ranges": "spans", "sinks": True},
    ],
    ids=["shared bias", "key bias", "bits", "fine blocks", "distances", "all biases", "bits in a window"],
)
def test_steps_that_take_a_pattern_s_short_way(device, dim, pattern):
    verify(Call(Case(((700, 1300),) * 3, dim=dim, causal=False, return_softmax="lse", **pattern), device))


@pytest.mark.parametrize(
    "kind",
    [{"dtype": "fp8", "bias": "fp32"}, {"dim": 256}, {"dim": 512}, {"dim": 64, "layout": "separate_q_k_v"}],
    ids=str,
)
def test_an_aligned_bias_whose_last_step_ends_within_a_chunk(device, kind):
    case = Case(((300, 1003), (300, 301)), layout=PAGED, ragged_kv="layout" in kind, window=(333, 0))
    verify(Call(case.but(**{"bias": "same", **kind}, aligned_bias=True), device))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("sink", [None, 0.0])
def test_rows_that_see_their_first_key_late_or_never(device, dim, sink):
    """Prefill starts with the last keys. Of three rows, one sees key 0, one key 900, and one none."""
    q = torch.randn(1, 384, 2, dim, dtype=torch.bfloat16, device=device)
    k, v = torch.randn(2, 1, 1000, 2, dim, dtype=torch.bfloat16, device=device)
    bias = q.new_full((1, 1, 384, 1000), -math.inf)
    bias[..., 0::3, 0] = bias[..., 1::3, 900] = 0
    sinks = None if sink is None else torch.full((2,), sink, device=device)
    out, lse = attngen.attention(q * 0, k, v, bias=bias, sinks=sinks, return_softmax="lse")
    share, lses = (1, [0, 0, -math.inf]) if sink is None else (0.5, [math.log(2), math.log(2), 0])
    assert out.equal(torch.stack([v[:, 0], v[:, 900], v[:, 0] * 0], 1).repeat(1, 128, 1, 1) * share)
    assert_close(lse.cpu(), torch.tensor(lses).repeat(128)[None, :, None].expand(1, -1, 2))


@pytest.mark.parametrize("window", [None, (100, 0)], ids=["causal", "window"])
def test_image_spans_attend_both_ways_in_a_causal_paged_prompt(device, backend, window):
    tokens, images = 900, ((10, 266), (300, 301), (500, 756))
    call = Call(Case(((tokens, tokens),), layout=PAGED, window=window, backend=backend), device)
    ranges = torch.zeros(1, tokens, 2, dtype=torch.int32, device=device)
    visible = torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril()
    visible = visible.triu(-window[0]) if window else visible
    for begin, end in images:
        ranges[0, begin:end] = indices([begin, end], device)
        visible[begin:end, begin:end] = True
    out, _ = call.run(key_ranges=ranges)
    call.options |= {"causal": False, "window": None, "mask": Mask.from_bool(visible[None, None])}
    compare(call, out)


@pytest.mark.parametrize("tokens", [3, 130], ids=["few", "many"])
@pytest.mark.parametrize("form", ["mixed", "rare"])
def test_a_block_mask_over_300k_keys(device, backend, tokens, form):
    """A prefill tile has more steps here than it has bits to note them in."""
    case = Case(((tokens, 300_000),), heads=2, kv_heads=1, return_softmax="lse", backend=backend)
    call = Call(case.but(mask="bits" if form == "mixed" else None, mask_block=(64, 100)), device)
    if form == "rare":
        blocks = torch.zeros(1, 2, 2, 3000, dtype=torch.bool, device=device)
        blocks[0, 0, 0, [0, 1310, 2621, 2999]] = blocks[0, 1, :, 2622] = True
        call.options["mask"] = Mask.from_blocks(blocks, (128, 100))
    verify(call)


@pytest.mark.parametrize(
    "pattern",
    [
        {"mask": "bits", "mask_block": (16, 128)},
        {"key_ranges": "scattered", "window": (50, 0)},
        {"bias": "same", "bias_axes": "bq", "distance_reach": 128},
        {"key_lists": "sequence"},
        {"key_lists": "query"},
    ],
    ids=["mask", "key_ranges", "biases", "key_blocks", "query_key_blocks"],
)
def test_a_graph_follows_masks_and_lists_that_change(cuda, queries, pattern):
    case = Case(((queries, 3000),) * 3, layout=PAGED, return_softmax="lse")
    call = Call(case, cuda)  # every key is in use, so any pattern may be laid over it

    def drawn(seed):
        options = Call(case.but(seed=seed, **pattern), cuda).options
        return {name: value for name, value in options.items() if name not in call.options}

    patterns = [drawn(seed) for seed in range(3)]
    call.options |= patterns[0]
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    for changed in patterns[1:]:
        for old, new in zip(tree_leaves(patterns[0]), tree_leaves(changed), strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)
        graph.replay()
        compare(call, *results)


@pytest.mark.parametrize("lists", ["sequence", "query"])
@pytest.mark.parametrize("page_size", [3, 16])
def test_long_prompts_over_key_lists(device, lists, page_size):
    lengths = ((2100, 6000), (1, 9000), (0, 40), (700, 700))
    case = Case(lengths, layout=PAGED, ragged_q=True, bounded=False, page_size=page_size)
    verify(Call(case.but(key_lists=lists, key_block_size=64, return_softmax="lse"), device))


@pytest.mark.parametrize("lists", ["sequence", "query"])
@pytest.mark.parametrize("entry", [2**31 - 1, -(2**31)])
def test_pages_of_unlisted_blocks_may_be_anything(device, queries, lists, entry):
    case = Case(((queries, 20_000), (queries, 45)), layout=PAGED, key_lists=lists, unused_page=entry)
    verify(Call(case.but(lists_by_head=False), device))


def test_an_empty_list_leaves_no_key(device, queries):
    nothing = torch.zeros(1, 2, 0, dtype=torch.int32, device=device)
    assert not weights(queries, device, causal=True, key_blocks=nothing, key_block_size=16).any()


@pytest.mark.parametrize(
    "pattern",
    [
        {"key_lists": "sequence"},
        {"key_lists": "query"},
        {"mask": "bits"},
        {"key_ranges": "spans", "chunk_size": 700},
    ],
    ids=["key_blocks", "query_key_blocks", "mask", "ranges"],
)
def test_an_invariant_request_has_the_same_bits_alone(cuda, queries, pattern):
    lengths = ((queries, 9000), (queries, 300), (queries, 4000))
    case = Case(lengths, repeat=4, layout=PAGED, batch_invariant=True, return_softmax="lse", **pattern)
    call = Call(case, cuda)
    together = call.run(out=None)
    operation, (q, k, v, *by_sequence), options = call.bind(out=None)
    for sequence in (0, 4, 11):
        own_q, own_rest, own_options = tree_map_only(
            torch.Tensor, itemgetter(slice(sequence, sequence + 1)), (q, by_sequence, options)
        )
        for alone, among_others in zip(
            operation(own_q, k, v, *own_rest, **own_options), together, strict=True
        ):
            assert torch.equal(alone[0], among_others[sequence]), sequence


def test_cross_attention_over_cached_encoder_keys(device, backend):
    """The encoder's keys are cached once, for a prompt longer than some of them and for single steps."""
    lengths = (1500, 7, 130)
    k, v = torch.randn(2, 3, max(lengths), 8, 64, dtype=torch.bfloat16, device=device)
    caches = torch.full((2, 3 * 94, 16, 8, 64), math.nan, dtype=torch.bfloat16, device=device)
    table, kv_lens = torch.randperm(3 * 94, device=device).int().view(3, 94), indices(lengths, device)
    attngen.append_kv(k, v, *caches, table, kv_lens, q_lens=kv_lens)
    for tokens in (300, 1):
        case = Case(tuple((tokens, keys) for keys in lengths), heads=8, kv_heads=8, dim=64, causal=False)
        call = Call(case.but(backend=backend), device)
        call.k, call.v = k, v
        compare(call, attngen.paged_attention(call.q, *caches, table, kv_lens, causal=False, backend=backend))


@pytest.mark.parametrize("storage", [{}, {"layout": PAGED}, {"layout": PAGED, "out_dtype": "nvfp4"}], ids=str)
def test_size_512_in_a_mixed_batch(device, backend, storage):
    lengths = ((1, 5000), (300, 900), (0, 0), (4, 2000))
    case = Case(lengths, ragged_q=True, dim=512, sinks=True, return_softmax="stats", **storage)
    verify(Call(case.but(backend=backend), device))
