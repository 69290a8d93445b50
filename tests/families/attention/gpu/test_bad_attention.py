"""Bad lengths, offsets, pages, beams, lists and scales in attention."""

import functools
import itertools
import math
import random

import pytest
import torch
from tests.support.bad_values import (
    SANITIZED,
    SEEDS,
    Bands,
    above,
    assert_reported,
    bad_scale,
    below,
    outside,
    reports_of,
)

import attngen

PAGE, HEADS, KV_HEADS, DIM = 16, 8, 2, 128
FP8 = torch.float8_e4m3fn

# Queries and keys of each request.
BATCHES = {
    "short steps": [(1, 40), (1, 100), (1, 17)],
    "long steps": [(2, 3000), (2, 700), (2, 1500)],
    "prompts": [(300, 300), (300, 700), (300, 450)],
    "chunks over long keys": [(70, 6000), (70, 5000), (70, 5500)],
    "mixed": [(1, 500), (200, 400), (3, 90)],
}
if SANITIZED:
    BATCHES = {name: BATCHES[name] for name in ("short steps", "mixed")}


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def offsets(lengths):
    return ints([0, *itertools.accumulate(lengths)])


@functools.cache
def noise():
    return torch.randn(1 << 23, generator=torch.Generator().manual_seed(0)).bfloat16()


def randn(*shape):
    """Drawing each tensor anew would be most of these tests' time."""
    count = math.prod(shape)
    first = int(torch.randint(len(noise()) - count, ()))
    return noise()[first : first + count].view(shape).clone()


def paged(lengths):
    queries, keys = zip(*lengths, strict=True)
    width = max(keys) // PAGE + 2
    pages = len(lengths) * width
    return {
        "q": randn(sum(queries), HEADS, DIM),
        "k_cache": randn(pages, PAGE, KV_HEADS, DIM),
        "v_cache": randn(pages, PAGE, KV_HEADS, DIM),
        "page_table": torch.randperm(pages).int().view(-1, width),
        "kv_lens": ints(keys),
        "cu_seqlens_q": offsets(queries),
        "max_seqlen_q": max(queries),
    }


def ragged(lengths):
    queries, keys = zip(*lengths, strict=True)
    return {
        "q": randn(sum(queries), HEADS, DIM),
        "k": randn(sum(keys), KV_HEADS, DIM),
        "v": randn(sum(keys), KV_HEADS, DIM),
        "cu_seqlens_q": offsets(queries),
        "cu_seqlens_k": offsets(keys),
        "max_seqlen_q": max(queries),
    }


def padded(lengths):
    keys = [n for _, n in lengths]
    call = ragged(lengths) | {name: randn(len(keys), max(keys) + 9, KV_HEADS, DIM) for name in "kv"}
    return call | {"cu_seqlens_k": None, "kv_lens": ints(keys), "kv_starts": ints([5] * len(keys))}


def stored_in_fp8(call, *names, dtype=FP8):
    return call | {name: call[name].to(dtype) for name in names}


def attend(call, device, backend):
    """The output, the LSE and the reports, once the guard bands are seen to hold."""
    bands = Bands(device)
    out = torch.zeros_like(call["q"], dtype=call.get("out_dtype", torch.bfloat16))
    arguments = bands.place(call | {"out": out})
    if mask := call.get("mask"):
        arguments["mask"] = mask._replace(blocks=bands.place(mask.blocks))
    operation = attngen.paged_attention if "page_table" in call else attngen.attention
    (out, lse), reports = reports_of(
        lambda: operation(**arguments, causal=True, return_softmax="lse", backend=backend)
    )
    assert bands.hold()
    return out.float().cpu(), lse.cpu(), reports


# Each of these yields a valid call, spoils a request in it, and yields what is to be reported.


def page(rng, lengths, victim):
    yield (call := paged(lengths))
    value = outside(rng, 0, len(call["k_cache"]))
    call["page_table"][
        victim, rng.choice([0, rng.randrange(lengths[victim][1]), lengths[victim][1] - 1]) // PAGE
    ] = value
    yield "page_table", victim, value


def page_that_a_window_leaves_behind(rng, lengths, victim):
    yield (call := paged(lengths) | {"window": (10, 0)})
    queries, keys = lengths[victim]
    call["page_table"][victim, max(keys - queries - 10, 0) // PAGE] = value = below(rng)
    yield "page_table", victim, value


def page_of_an_fp8_cache(rng, lengths, victim):
    names = rng.choice([(), ("q",)])
    dtype = FP8 if names else rng.choice([FP8, torch.float8_e5m2])
    yield (call := stored_in_fp8(paged(lengths), "k_cache", "v_cache", *names, dtype=dtype))
    call["page_table"][victim, 0] = value = outside(rng, 0, len(call["k_cache"]))
    yield "page_table", victim, value


def length_past_the_table(rng, lengths, victim):
    yield (call := paged(lengths))
    call["kv_lens"][victim] = value = above(rng, call["page_table"].shape[1] * PAGE + 1)
    yield "kv_lens", victim, value


def length_past_the_tensor(rng, lengths, victim):
    yield (call := padded(lengths))
    call["kv_lens"][victim] = value = above(rng, call["k"].shape[1] - 4)
    yield "kv_lens", victim, value


def start(rng, lengths, victim):
    yield (call := padded(lengths))
    call["kv_starts"][victim] = value = outside(rng, 0, call["k"].shape[1] + 1)
    yield "kv_starts", victim, value


def real_queries(rng, lengths, victim):
    yield (call := paged(lengths) | {"q_lens": ints([n for n, _ in lengths])})
    call["q_lens"][victim] = value = above(rng, lengths[victim][0] + 1)
    yield "q_lens", victim, value


def offset(name, tensor):
    def spoil(rng, lengths, victim):
        """An offset ends one request and starts the next, so only the outer ones spoil a single request."""
        yield (call := ragged(lengths))
        is_first = victim == 0
        value = below(rng) if is_first else above(rng, len(call[tensor]) + 1)
        call[name][0 if is_first else -1] = value
        yield name, 0 if is_first else len(lengths) - 1, value

    spoil.__name__ = name
    return spoil


def beam(rng, lengths, victim):
    call, batch = paged(lengths), len(lengths)
    slots = call["page_table"].shape[1] * PAGE
    call["cache_indirection"] = torch.randint(batch, (1, batch, slots), dtype=torch.int32)
    yield call
    call["cache_indirection"][0, victim, rng.randrange(lengths[victim][1])] = value = outside(rng, 0, batch)
    yield "cache_indirection", victim, value


def cache_scale(rng, lengths, victim):
    name = rng.choice(["k_scale", "v_scale"])
    call = stored_in_fp8(paged(lengths), "k_cache", "v_cache") | {name: torch.ones(len(lengths), KV_HEADS)}
    yield call
    call[name][victim] = value = bad_scale(rng)
    yield name, victim, value


def query_scale(rng, lengths, victim):
    yield (call := stored_in_fp8(padded(lengths), *"qkv") | {"q_scale": torch.ones(len(lengths), HEADS)})
    call["q_scale"][victim] = value = bad_scale(rng)
    yield "q_scale", victim, value


def keys_past_a_pattern(rng, lengths, victim):
    call, longest = paged(lengths), max(n for _, n in lengths)
    name = rng.choice(["bias", "mask"])
    visible = torch.ones(1, 1, 1, longest, dtype=torch.bool)
    call[name] = randn(1, 1, 1, longest) if name == "bias" else attngen.Mask.from_bool(visible)
    if name == "mask":
        call["mask"] = call["mask"]._replace(blocks=torch.ones_like(call["mask"].blocks), bits=None)
    yield call
    call["kv_lens"][victim] = longest + 1
    yield name, victim, longest + 1


def queries_past_the_ring(rng, lengths, victim):
    lengths = [(queries + 8 * (i == victim), keys) for i, (queries, keys) in enumerate([lengths[0]] * 3)]
    fitting = lengths[victim][0] - 8
    call = paged(lengths) | {"window": (9, 0), "ring_size": 9 + fitting, "max_seqlen_q": fitting}
    yield call | {"q_lens": ints([fitting] * 3)}
    yield "ring_size", victim, fitting + 8, call


def mask_entry(rng, lengths, victim):
    blocks = torch.ones(len(lengths), 1, 1, 1, dtype=torch.uint8)
    yield paged(lengths) | {"mask": attngen.Mask(blocks, (10_000, 10_000))}
    blocks[victim] = value = rng.choice([3, 128, 255])
    yield "mask.blocks", victim, value


def with_lists(spoiler, name):
    """The same call, with lists that hold every block."""

    def spoil(rng, lengths, victim):
        steps = spoiler(rng, lengths, victim)
        call = next(steps)
        rows = len(lengths) if name == "key_blocks" else len(call["q"])
        blocks = max(keys for _, keys in lengths) // 128 + 1
        call |= {name: torch.rand(rows, 1, blocks).argsort().int(), "key_block_size": 128}
        yield call
        yield from steps

    spoil.__name__ = f"{spoiler.__name__}_with_{name}"
    return spoil


SPOILERS = [
    *(
        with_lists(spoiler, name)
        for spoiler in (length_past_the_table, real_queries)
        for name in ("key_blocks", "query_key_blocks")
    ),
    page,
    page_that_a_window_leaves_behind,
    page_of_an_fp8_cache,
    length_past_the_table,
    length_past_the_tensor,
    start,
    real_queries,
    offset("cu_seqlens_q", "q"),
    offset("cu_seqlens_k", "k"),
    beam,
    cache_scale,
    query_scale,
    keys_past_a_pattern,
    queries_past_the_ring,
    mask_entry,
]


def check_spoiled(spoiler, rng, lengths, device, backend):
    steps = spoiler(rng, lengths, rng.randrange(len(lengths)))
    call = next(steps)
    bounds = call["cu_seqlens_q"].tolist()
    *clean, reports = attend(call, device, backend)
    assert not reports and not clean[0].isnan().any()
    argument, victim, value, *other_call = next(steps)
    *spoiled, reports = attend(other_call[0] if other_call else call, device, backend)

    assert_reported(reports, argument, victim, value)
    own = torch.zeros(bounds[-1], dtype=torch.bool)
    own[bounds[victim] : bounds[victim + 1]] = True
    for before, after in zip(clean, spoiled, strict=True):
        assert after[own].isnan().all()
        # Decode shares its work out by the lengths, so sums may be taken in another order.
        torch.testing.assert_close(after[~own], before[~own], rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("spoiler", SPOILERS, ids=lambda spoiler: spoiler.__name__)
def test_a_bad_value_spoils_its_request_alone(cuda, spoiler, backend):
    for seed, name in itertools.product(SEEDS[:3], BATCHES):
        print("seed", seed, name)
        check_spoiled(spoiler, random.Random(f"{seed} {name}"), BATCHES[name], cuda, backend)


@pytest.mark.parametrize("name", ["key_blocks", "query_key_blocks"])
def test_a_block_that_is_listed_twice(cuda, name):
    def twice(rng, lengths, victim):
        rows = len(lengths) if name == "key_blocks" else sum(n for n, _ in lengths)
        lists = ints([[rng.sample(range(-20, 300), 200)] for _ in range(rows)])
        lists[lists == 1] = -1
        yield (call := paged(lengths) | {name: lists, "key_block_size": 16})
        own = victim if name == "key_blocks" else slice(*call["cu_seqlens_q"][victim : victim + 2].tolist())
        for place in rng.sample(range(200), 2):
            lists[own, 0, place] = 1
        yield name, victim, 1

    for seed in SEEDS:
        check_spoiled(twice, random.Random(seed), [(2, 3000), (2, 700), (2, 1500)], cuda, None)


@pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)
def test_a_scale_that_all_share(cuda, lengths):
    for seed in SEEDS:
        value = bad_scale(random.Random(seed))
        call = paged(lengths) | {"out_dtype": FP8, "out_scale": torch.tensor(value)}
        out, _, reports = attend(call, cuda, None)
        assert_reported(reports, "out_scale", None, value)
        assert out.isnan().all()


@pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)
def test_an_offset_in_the_middle(cuda, backend, lengths):
    for seed in SEEDS:
        rng, call = random.Random(seed), paged(lengths + lengths[:1])
        _, second, _, fourth, total = call["cu_seqlens_q"].tolist()
        clean, _, _ = attend(call, cuda, backend)
        call["cu_seqlens_q"][2] = value = outside(rng, 0, total + 1)
        out, _, reports = attend(call, cuda, backend)
        assert_reported(reports, "cu_seqlens_q", 1 if value > 0 else 2, value)
        assert out[second:fourth].isnan().all()
        for rows in (slice(second), slice(fourth, None)):
            torch.testing.assert_close(out[rows], clean[rows], rtol=2**-7, atol=2e-3)


def test_a_request_wholly_past_the_tensor_is_reported(cuda, backend):
    call = paged([(4, 20), (0, 20)]) | {"cu_seqlens_q": ints([0, 4, 12])}
    out, _, reports = attend(call, cuda, backend)
    assert_reported(reports, "cu_seqlens_q", 1, 12)
    assert not out.isnan().any()


@pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)
def test_junk_that_is_not_in_use(cuda, backend, lengths):
    for seed in SEEDS:
        rng = random.Random(seed)
        call = stored_in_fp8(paged([*lengths, (1, 1), (0, 1)]), "k_cache", "v_cache")
        call |= {"kv_starts": ints([0] * 5), "k_scale": torch.ones(5, KV_HEADS)}
        call["kv_lens"][3] = 0
        clean, _, _ = attend(call, cuda, backend)
        for row, keys in zip(call["page_table"], [*call["kv_lens"].tolist()[:4], 0], strict=True):
            row[-(-keys // PAGE) :] = outside(rng, 0, len(call["k_cache"]))
        call["kv_lens"][3:] = ints([below(rng), above(rng, 10**6)])
        call["kv_starts"][3:] = outside(rng, 0, 10**6)
        call["k_scale"][3:] = bad_scale(rng)
        call["cu_seqlens_q"][-1] = rng.choice([0, -1])
        out, _, reports = attend(call, cuda, backend)
        assert not reports and torch.equal(out, clean)


@pytest.mark.parametrize("keys", [20, 200, 5000])
@pytest.mark.parametrize("queries", [3, 70])
def test_max_seqlen_q_is_a_hint(cuda, queries, keys):
    call = paged([(1, keys), (queries, queries + keys), (1, keys)])
    right = attngen.reference.paged_attention(**call, causal=True).float()
    out, _, reports = attend(call | {"max_seqlen_q": 1}, cuda, None)
    assert not reports
    torch.testing.assert_close(out, right, rtol=2**-6, atol=1e-2)

    out, _, reports = attend(call | {"max_seqlen_q": 1, "batch_invariant": True}, cuda, None)
    assert_reported(reports, "max_seqlen_q", 1, queries)
    assert out[1:-1].isnan().all() and not out[[0, -1]].isnan().any()


@pytest.mark.parametrize("bounds", [[2, 3, 4], [0, 150, 290], [5, 200, 200, 0], [7, 7], [9]], ids=str)
@pytest.mark.parametrize("dim_v", [128, 320])
def test_rows_of_no_request_hold_nothing_earlier(cuda, backend, bounds, dim_v):
    batch, dim = len(bounds) - 1, 128 if dim_v == 128 else 512
    q, k, v = (
        randn(*shape).to(cuda) for shape in ((300, 8, dim), (batch, 50, 2, dim), (batch, 50, 2, dim_v))
    )
    longest = max([1, *(end - begin for begin, end in itertools.pairwise(bounds))])
    options = {"cu_seqlens_q": ints(bounds).to(cuda), "max_seqlen_q": longest, "backend": backend}
    for shape, dtype in (((300, 8, dim_v), q.dtype), ((300, 8), torch.float32)):
        torch.full(shape, 7, dtype=dtype, device=cuda)  # whose memory the results will get
    out, lse = attngen.attention(q, k, v, return_softmax="lse", **options)
    unused = torch.ones(300, dtype=torch.bool, device=cuda)
    unused[bounds[0] : max(bounds)] = False
    assert not out[unused].any() and lse[unused].isneginf().all()
    assert out[~unused].any(-1).all() and lse[~unused].isfinite().all()
