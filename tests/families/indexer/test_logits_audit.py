"""The kernels' own search for bad values, compiled for the host. The CPU path must call the same ones bad."""

import ctypes

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

from attngen import indexer
from attngen._families.indexer.reference.logits import evaluate, paged_call

PAGE, WIDTH, PAGES, DIM = 16, 30, 50, 32
CAPACITY = PAGE * WIDTH
EXTREMES = [-(2**31), -1, 2**31 - 1]

blocks = st.sampled_from([1, 2, 7])
lengths = st.integers(-2, CAPACITY) | st.sampled_from([0, 16, 17, CAPACITY, CAPACITY + 1, *EXTREMES])
entries = st.tuples(st.integers(0, 99), st.integers(0, WIDTH - 1), st.sampled_from([3, PAGES, *EXTREMES]))
changes = st.lists(entries, max_size=2)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = load_probe("families/indexer/audit_probe.cpp", tmp_path_factory, "-O1")

    def call(name, *values):
        getattr(library, name)(*(ctypes.c_void_p(x.data_ptr()) if torch.is_tensor(x) else x for x in values))

    return call


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def table_with(batch, changes):
    table = ints(range(WIDTH)).repeat(batch, 1)
    for row, entry, page in changes:
        table[row % batch, entry] = page
    return table


def blamed(probe, batch):
    found = torch.zeros(batch, dtype=torch.bool)
    probe("take_reports", found)
    return found


def is_refused(call):
    try:
        call()
    except ValueError:
        return True
    return False


def audit(probe, kv_lens, next_n, indices, table, columns, is_whole, blocks, pages=PAGES):
    """The requests that are reported, after checking that just their logits are spoiled."""
    batch = len(kv_lens)
    schedule = indexer.schedule(kv_lens, next_n=next_n, indices=indices, blocks=blocks)
    spoiled = torch.zeros(batch, next_n, columns, dtype=torch.bool)
    sequences, paging = (batch, next_n, kv_lens, kv_lens.ndim == 1, indices), (table, WIDTH, pages)
    probe("audit_paged", *sequences, *paging, columns, is_whole, schedule, blocks, spoiled)
    bad = blamed(probe, batch)

    seen = kv_lens.long().view(batch, -1) + (torch.arange(1 - next_n, 1) if kv_lens.ndim == 1 else 0)
    in_range = torch.arange(columns) < seen.clamp(max=CAPACITY)[..., None]
    assert torch.equal(spoiled, in_range & bad[:, None, None])
    q, weights = indexer.quantize(torch.ones(batch, next_n, 1, DIM)), torch.ones(batch, next_n, 1)
    call = paged_call(q, indexer.new_cache(pages, PAGE, DIM), weights, table, kv_lens, True, columns)
    assert is_refused(lambda: evaluate(**call, indices=indices, whole_ranges=is_whole)) == bad.any()
    return bad


@given(st.data(), st.sampled_from([1, 2, 7]), changes, st.sampled_from([0, 100, 500]), st.booleans(), blocks)
def test_a_request_is_spoiled_whole_or_not_at_all(probe, data, next_n, changes, columns, is_whole, blocks):
    shape = data.draw(st.sampled_from([(2,), (2, next_n)]))
    count = torch.Size(shape).numel()
    kv_lens = ints(data.draw(st.lists(lengths, min_size=count, max_size=count))).view(shape)
    table, longest = table_with(2, changes), kv_lens.view(2, -1).amax(1)
    in_use = torch.arange(WIDTH) * PAGE < longest.clamp(max=columns)[:, None]
    expected = (longest > CAPACITY) | (in_use & ((table < 0) | (table >= PAGES))).any(1)
    expected |= is_whole & (longest > columns)
    assert torch.equal(audit(probe, kv_lens, next_n, None, table, columns, is_whole, blocks), expected)


@given(st.lists(st.tuples(st.integers(0, 1), lengths), min_size=1, max_size=9), changes, blocks)
def test_runs_of_indices_are_judged_as_on_the_cpu(probe, rows, changes, blocks):
    indices, kv_lens = ints(rows).T.contiguous()
    audit(probe, kv_lens, 1, indices, table_with(len(rows), changes), CAPACITY, False, blocks)


def test_a_run_may_hold_junk_past_each_length_but_no_other_page(probe):
    kv_lens, indices, table = ints([0, 20, 400, 300]), ints([4] * 4), table_with(4, [])
    table[0], table[1, 2:] = -5, 999
    assert not audit(probe, kv_lens, 1, indices, table, CAPACITY, False, 3).any()
    table[3, 18] = 3
    assert audit(probe, kv_lens, 1, indices, table, CAPACITY, False, 3).tolist() == [0, 0, 0, 1]


def test_every_page_of_an_empty_cache_is_bad(probe):
    found = audit(probe, ints([0, 5]), 1, None, table_with(2, []), CAPACITY, False, 2, pages=0)
    assert found.tolist() == [False, True]


@given(st.lists(st.tuples(lengths, lengths), min_size=1), st.sampled_from([0, 1, 100, 400]), blocks)
def test_a_packed_range_that_must_fit_and_does_not_is_spoiled(probe, ranges, columns, blocks):
    starts, ends = ints(ranges).T.contiguous()
    spoiled = torch.zeros(len(ranges), 400, dtype=torch.bool)
    probe("audit_packed", len(ranges), 400, columns, starts, ends, blocks, spoiled)
    in_range = (starts[:, None] <= torch.arange(400)) & (torch.arange(400) < ends[:, None])
    bad = in_range.sum(1) > columns
    assert torch.equal(blamed(probe, len(ranges)), bad)
    assert torch.equal(spoiled, in_range & (in_range.cumsum(1) <= columns) & bad[:, None])


@given(st.tuples(lengths, lengths), st.sampled_from([1, 40]), changes)
def test_new_keys_are_placed_and_refused_as_on_the_cpu(probe, kv_lens, tokens, changes):
    kv_lens, table, slots = ints(kv_lens), table_with(2, changes), ints([0] * 2 * tokens).view(2, tokens)
    probe("place_keys", 2, tokens, kv_lens, table, WIDTH, PAGES, slots)
    bad, cache = blamed(probe, 2), indexer.new_cache(PAGES, PAGE, DIM)
    assert torch.equal(bad, (slots == -2).any(1))
    assert (slots[kv_lens > CAPACITY] == -2).all()
    assert is_refused(lambda: indexer.append(torch.ones(2, tokens, DIM), cache, table, kv_lens)) == bad.any()
    written = cache.flatten(1)[:, : PAGE * DIM : DIM].flatten().nonzero().flatten().tolist()
    assert written == ([] if bad.any() else slots[slots >= 0].unique().tolist())
