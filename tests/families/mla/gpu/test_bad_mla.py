"""Bad values in MLA's lengths, pages, offsets, counts, bounds and scales."""

import random
from itertools import accumulate

import pytest
import torch
from tests.support.bad_values import (
    SANITIZED,
    SEEDS,
    above,
    assert_reported,
    bad_scale,
    below,
    guarded_call,
    outside,
    reports_of,
    same_bits,
)
from tests.support.latent_batches import FP8, Batch, Prompts, ints

import attngen
from attngen import mla
from attngen.compat import flash_mla

pytestmark = pytest.mark.parametrize("seed", SEEDS)

SCALE = 192**-0.5
LENGTHS = (200, 64, 700, 5)
FORMATS = (None, FP8, torch.uint8)


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


@pytest.fixture
def batch(rng, seed):
    """On the CPU. Whole steps of a 16-bit cache with pages of 64 come by TMA."""
    return Batch(LENGTHS, cache_dtype=FORMATS[seed % 3], page_size=64 if seed < 3 else 16)


def run_quietly(device, function, arguments):
    result, placed, reports = guarded_call(device, function, arguments)
    assert not reports
    return result, placed


def changed(arguments, name, place, value):
    tensor = arguments[name].clone()
    tensor[place] = value
    return arguments | {name: tensor}


def assert_only_nan_at(place, found, good):
    for after, before in zip(found, good, strict=True):
        assert after[place].isnan().all()
        after[place] = before[place]
        assert same_bits(after, before)


def paged(batch):
    names = ("cache", "page_table", "kv_lens", "cache_scale")
    return {name: getattr(batch, name) for name in names}


def capacity(batch):
    return batch.page_table.shape[1] * batch.page_size


def bad_length_or_page(rng, batch, argument, request):
    """Where to put what."""
    if argument == "kv_lens":
        return request, above(rng, capacity(batch) + 1)
    return (request, rng.randrange(LENGTHS[request]) // batch.page_size), outside(rng, 0, len(batch.cache))


def attending(rng, batch, backend, *tokens):
    q = batch.normal(*tokens, rng.choice([16, 72]), 576)
    softmax = rng.choice(["lse", "stats"])
    return {
        "q": q,
        "out": torch.zeros_like(q[..., :512]),
        "scale": SCALE,
        "softcap": rng.choice([None, 2.5]),
        "return_softmax": softmax,
        "backend": backend,
    }


def decoding(rng, batch, backend, *tokens):
    """With one schedule, a request's bits do not depend on the others' lengths."""
    options = {"causal": False, "schedule": mla.schedule(batch.kv_lens)}
    return attending(rng, batch, backend, *tokens) | paged(batch) | options


def ragged_decoding(rng, batch, backend):
    offsets = {"cu_seqlens_q": ints([1, 3, 6, 7, 9]), "max_seqlen_q": 3, "causal": True}
    return decoding(rng, batch, backend, 10) | offsets


def listing(rng, batch, backend, tokens):
    def indices(count):
        return batch.slots(2).int()[torch.randint(LENGTHS[2], (tokens, count))]

    first = {"cache": batch.cache, "indices": indices(130), "counts": ints([70] * tokens)}
    extra = {"extra_cache": batch.cache, "extra_indices": indices(40), "extra_counts": ints([40] * tokens)}
    return attending(rng, batch, backend, tokens) | first | extra | {"cache_scale": batch.cache_scale}


@pytest.mark.parametrize("argument", ["page_table", "kv_lens"])
def test_decode_with_a_bad_page_or_length(cuda, backend, rng, batch, argument):
    call, request = decoding(rng, batch, backend, 4, 2), rng.randrange(4)
    place, value = bad_length_or_page(rng, batch, argument, request)
    good, _ = run_quietly(cuda, mla.decode, call)
    found, _, reports = guarded_call(cuda, mla.decode, changed(call, argument, place, value))
    assert_reported(reports, argument, request, value)
    assert_only_nan_at(request, found, good)


def test_decode_makes_a_schedule_for_any_lengths(cuda, backend, rng, batch):
    call = decoding(rng, batch, backend, 4, 1) | {"schedule": None, "return_softmax": "lse"}
    (out, lse), _, reports = guarded_call(cuda, mla.decode, changed(call, "kv_lens", 3, 2**31 - 1))
    assert_reported(reports, "kv_lens", 3, 2**31 - 1)
    assert out[3].isnan().all()
    batch.check_decode((out[:3].cpu(), lse[:3].cpu()), call["q"][:3], SCALE, softcap=call["softcap"])


def test_decode_is_right_whatever_its_schedule_holds(cuda, backend, rng, batch):
    call = decoding(rng, batch, backend, 4, 1) | {"return_softmax": "lse"}
    one_entry = changed(call, "schedule", rng.randrange(5), outside(rng, 0, 9))["schedule"]
    anything = ints([rng.randrange(-(2**31), 2**31) for _ in range(5)])
    ascending = ints(list(accumulate([rng.randrange(4, 200_000) for _ in range(4)], initial=0)))
    for schedule in (one_entry, anything, ascending, ints([0] * 5)):
        found, _ = run_quietly(cuda, mla.decode, call | {"schedule": schedule})
        batch.check_decode([x.cpu() for x in found], call["q"], SCALE, softcap=call["softcap"])


def sharing(rng, seed, backend):
    """Five requests share 320 keys."""
    batch = Batch((330, 400, 321, 700, 350), cache_dtype=FORMATS[seed % 3], page_size=64 if seed < 3 else 16)
    claims, q = batch.share_prefixes([0] * 5, [320]), batch.normal(5, 1, 16, 576)
    changes = {
        "q": q,
        "out": torch.zeros_like(q[..., :512]),
        "return_softmax": "lse",
        "shared_prefixes": claims,
    }
    return batch, decoding(rng, batch, backend, 5, 1) | changes


def test_decode_is_right_whatever_its_shared_prefixes_hold(cuda, backend, rng, seed):
    batch, call = sharing(rng, seed, backend)
    one_entry = changed(call, "shared_prefixes", (rng.randrange(5), rng.randrange(2)), outside(rng, 0, 5))
    anything = ints([[rng.randrange(-(2**31), 2**31) for _ in range(2)] for _ in range(5)])
    too_long = [ints([[rng.randrange(5), keys]] * 5) for keys in (321, 384, above(rng, 700))]
    for claims in (one_entry["shared_prefixes"], anything, *too_long):
        found, _ = run_quietly(cuda, mla.decode, call | {"shared_prefixes": claims})
        batch.check_decode([x.cpu() for x in found], call["q"], SCALE, softcap=call["softcap"])


@pytest.mark.parametrize("fault", ["shared page", "own page", "length"])
def test_a_bad_member_of_a_group_spoils_no_other(cuda, backend, rng, seed, fault):
    (batch, call), request = sharing(rng, seed, backend), rng.randrange(5)
    argument, place, value = {
        "shared page": ("page_table", (request, rng.randrange(5)), outside(rng, 0, len(batch.cache))),
        "own page": ("page_table", (request, 320 // batch.page_size), outside(rng, 0, len(batch.cache))),
        "length": ("kv_lens", request, above(rng, capacity(batch) + 1)),
    }[fault]
    (out, lse), _, reports = guarded_call(cuda, mla.decode, changed(call, argument, place, value))
    assert_reported(reports, argument, request, value)
    assert out[request].isnan().all() and lse[request].isnan().all()
    others = [other for other in range(5) if other != request]
    keys = [batch.rows(batch.slots(other)) for other in others]
    batch.check(
        (out[others].cpu(), lse[others].cpu()), call["q"][others], keys, SCALE, softcap=call["softcap"]
    )


def test_decode_ignores_junk_that_is_not_in_use(device, backend, rng, batch):
    call = changed(ragged_decoding(rng, batch, backend), "cu_seqlens_q", 3, 6)  # request 2 has no query
    good, _ = run_quietly(device, mla.decode, changed(call, "kv_lens", 0, 0))
    for place in (0, 2, (3, slice(1, None))):
        call = changed(call, "page_table", place, outside(rng, 0, len(batch.cache)))
    call = changed(changed(call, "kv_lens", 0, below(rng)), "kv_lens", 2, 2**31 - 1)
    found, _ = run_quietly(device, mla.decode, call)
    assert all(map(same_bits, found, good))


@pytest.mark.parametrize(
    ("place", "request_", "rows"), [(0, 0, slice(0, 3)), (1, 0, slice(1, 6)), (4, 3, slice(7, 10))]
)
def test_decode_with_an_offset_outside_q(cuda, backend, rng, batch, place, request_, rows):
    call, value = ragged_decoding(rng, batch, backend), above(rng, 11) if place else below(rng)
    good, _ = run_quietly(cuda, mla.decode, call)
    found, _, reports = guarded_call(cuda, mla.decode, changed(call, "cu_seqlens_q", place, value))
    assert_reported(reports, "cu_seqlens_q", request_, value)
    assert_only_nan_at(rows, found, good)


def test_decode_with_a_request_longer_than_its_bound(cuda, backend, rng, batch):
    call = ragged_decoding(rng, batch, backend) | {"max_seqlen_q": 2, "return_softmax": "lse"}
    (out, lse), _, reports = guarded_call(cuda, mla.decode, call)
    assert_reported(reports, "max_seqlen_q", 1, 2)
    assert out[3:6].isnan().all() and lse[3:6].isnan().all()
    others, keys = [1, 2, 6, 7, 8], [batch.rows(batch.slots(request)) for request in (0, 2, 3)]
    queries = call["q"][others].split([2, 1, 2])
    batch.check(
        (out[others].cpu(), lse[others].cpu()), queries, keys, SCALE, causal=True, softcap=call["softcap"]
    )


@pytest.mark.parametrize("argument", ["counts", "extra_counts"])
def test_sparse_with_a_count_past_its_list(cuda, backend, rng, seed, batch, argument):
    tokens = (3, 150)[seed % 2]
    call, request, value = listing(rng, batch, backend, tokens), rng.randrange(tokens), above(rng, 131)
    good, _ = run_quietly(cuda, mla.sparse, call)
    found, _, reports = guarded_call(cuda, mla.sparse, changed(call, argument, request, value))
    assert_reported(reports, argument, request, value)
    assert_only_nan_at(request, found, good)


def test_sparse_skips_indices_outside_the_cache_and_negative_counts(device, backend, rng, batch):
    call, slots = listing(rng, batch, backend, 3), len(batch.cache) * batch.page_size

    def with_junk(index, count):
        return changed(changed(call, "indices", (0, slice(5, 50)), index), "counts", 1, count)

    good, _ = run_quietly(device, mla.sparse, with_junk(-1, 0))
    found, _ = run_quietly(device, mla.sparse, with_junk(outside(rng, 0, slots), below(rng)))
    assert all(map(same_bits, found, good))


def test_a_bad_cache_scale(cuda, backend, rng):
    batch, value = Batch(LENGTHS, cache_dtype=FP8), bad_scale(rng)
    batch.cache_scale = torch.tensor([value])
    for function, call in [
        (mla.decode, decoding(rng, batch, backend, 4, 1)),
        (mla.sparse, listing(rng, batch, backend, 3)),
        (mla.load, paged(batch) | {"count": 9}),
    ]:
        found, _, reports = guarded_call(cuda, function, call)
        assert_reported(reports, "cache_scale", None, value)
        assert found[0].isnan().all()
    latent, k_pe = batch.new_tokens(4, 1)
    _, placed, reports = guarded_call(cuda, mla.append, paged(batch) | {"latent": latent, "k_pe": k_pe})
    assert_reported(reports, "cache_scale", None, value)
    assert same_bits(placed["cache"].cpu(), batch.cache)


@pytest.mark.skipif(SANITIZED, reason="a graph needs the caching allocator")
def test_a_replayed_graph_of_the_drop_in_reports(cuda, rng):
    batch = Batch(LENGTHS, cuda)
    q, graph = batch.normal(4, 1, 16, 576), torch.cuda.CUDAGraph()

    def attend():
        return flash_mla.flash_mla_with_kvcache(q, *batch.paged, 512, *flash_mla.get_mla_metadata())

    good = attend()
    with torch.cuda.graph(graph):
        found = attend()
    place, value = bad_length_or_page(rng, batch, "page_table", 2)
    batch.page_table[place] = value
    assert_reported(reports_of(graph.replay)[1], "page_table", 2, value)
    assert_only_nan_at(2, found, good)


@pytest.mark.parametrize("argument", ["page_table", "kv_lens"])
def test_load_with_a_bad_page_or_length(cuda, rng, batch, argument):
    call = paged(batch) | {"count": 2000, "out": torch.ones(2000, 576, dtype=torch.bfloat16)}
    request = rng.randrange(4)
    place, value = bad_length_or_page(rng, batch, argument, request)
    (good, _), _ = run_quietly(cuda, mla.load, call)
    (found, offsets), _, reports = guarded_call(cuda, mla.load, changed(call, argument, place, value))
    assert_reported(reports, argument, request, value)
    *sequences, rest = found.tensor_split(offsets[1:].tolist())
    for sequence, (after, before) in enumerate(
        zip(sequences, good[: sum(LENGTHS)].split(LENGTHS), strict=True)
    ):
        if sequence != request:
            assert same_bits(after, before)
        elif argument == "kv_lens":
            assert after.isnan().all()
        else:
            assert_only_nan_at(
                slice(place[1] * batch.page_size, (place[1] + 1) * batch.page_size), [after], [before]
            )
    assert not rest.any()


@pytest.mark.parametrize("argument", ["page_table", "kv_lens", "slot_mapping", "positions", "q_lens"])
def test_append_with_a_bad_value(cuda, rng, batch, argument):
    request, (latent, k_pe) = rng.randrange(4), batch.new_tokens(4, 1)
    slots = torch.stack([batch.slots(sequence)[-1:] for sequence in range(4)])
    call = paged(batch) | {"latent": latent, "k_pe": k_pe, "k_pe_out": torch.zeros_like(k_pe)}
    call |= {"q_pe": batch.normal(4, 1, 16, 64), "rope": attngen.rope.plain(64, 32)}
    call |= {"positions": ints([[3], [0], [31], [7]]), "q_lens": ints([1] * 4)}
    if argument == "slot_mapping":
        call |= {"page_table": None, "kv_lens": None, "slot_mapping": slots}
    place, value = {
        "page_table": (
            (request, (LENGTHS[request] - 1) // batch.page_size),
            outside(rng, 0, len(batch.cache)),
        ),
        "kv_lens": (request, above(rng, capacity(batch) + 1)),
        "slot_mapping": (request, outside(rng, -1, len(batch.cache) * batch.page_size)),
        "positions": (request, outside(rng, 0, 32)),
        "q_lens": (request, above(rng, 2)),
    }[argument]
    _, good = run_quietly(cuda, mla.append, call)
    _, found, reports = guarded_call(cuda, mla.append, changed(call, argument, place, value))
    assert_reported(reports, argument, request, value)
    assert_only_nan_at(request, *([x["q_pe"], x["k_pe_out"]] for x in (found, good)))
    expected, before = (cache.view(torch.uint8).flatten(0, 1).cpu() for cache in (good["cache"], batch.cache))
    expected[slots[request]] = before[slots[request]]
    assert same_bits(found["cache"].view(torch.uint8).flatten(0, 1).cpu(), expected)


def prefilling(batch, **changes):
    prompts = Prompts(batch, (3, 40, 2, 9))
    tensors = {
        "q": prompts.q,
        "latent": prompts.latent,
        "k_pe": prompts.k_pe,
        "up_projection": prompts.weight,
    }
    return tensors | prompts.options | {"budget": 400, "return_softmax": "lse"} | changes


def assert_prefill_spoils(device, good_call, bad_call, requests):
    """Returns the reports. The others' prefixes may move to other rounds, which changes their rounding."""
    good, _ = run_quietly(device, mla.prefill, good_call)
    found, _, reports = guarded_call(device, mla.prefill, bad_call)
    owners = torch.repeat_interleave(good_call["cu_seqlens_q"].diff().long())
    is_bad = torch.isin(owners, torch.tensor(requests)).to(device)
    for after, before in zip(found, good, strict=True):
        assert after[is_bad].isnan().all()
        torch.testing.assert_close(after[~is_bad], before[~is_bad], atol=2e-2, rtol=2e-2)
    return reports


@pytest.mark.parametrize("fault", ["page", "too long", "too short"])
def test_prefill_with_a_bad_page_or_length(cuda, rng, batch, fault):
    call, request = prefilling(batch), rng.randrange(4)
    argument, place, value = {
        "page": ("page_table", *bad_length_or_page(rng, batch, "page_table", request)),
        "too long": ("kv_lens", request, above(rng, capacity(batch) + 41)),
        "too short": ("kv_lens", request, 1),
    }[fault]
    reports = assert_prefill_spoils(cuda, call, changed(call, argument, place, value), [request])
    assert_reported(reports, argument, request, value)


def test_prefill_with_too_small_a_bound(cuda, rng, seed, batch):
    bound, requests = [(0, [0, 1, 2, 3]), (264, [2, 3]), (964, [3])][seed % 3]
    call = prefilling(batch, budget=1000)
    reports = assert_prefill_spoils(cuda, call, call | {"max_prefix_tokens": bound}, requests)
    found = [(report.argument, report.request, report.value) for report in reports]
    assert sorted(set(found)) == [("max_prefix_tokens", request, bound) for request in requests]


def test_prefill_takes_a_length_of_0_or_less_for_no_prefix(device, rng, batch):
    call = changed(prefilling(batch), "page_table", 1, -1)
    good, _ = run_quietly(device, mla.prefill, changed(call, "kv_lens", 1, 40))
    found, _ = run_quietly(device, mla.prefill, changed(call, "kv_lens", 1, below(rng, 1)))
    assert all(map(same_bits, found, good))
