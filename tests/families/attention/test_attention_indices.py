"""The attention kernels' own index arithmetic, compiled for the host."""

import ctypes
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.support.probes import load_probe

UNBOUNDED = 2**29
ROUND_KEYS = 64

sides = st.integers(0, 70) | st.just(UNBOUNDED)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = load_probe("families/attention/attention_probe.cpp", tmp_path_factory)
    library.decode_minifloat.restype = ctypes.c_float
    library.slots_below.restype = ctypes.c_uint64
    library.tma_offset.restype = ctypes.c_int64
    return library


def ints(values):
    return (ctypes.c_int * len(values))(*values)


def records(buffer, count, width):
    return [tuple(buffer[i * width : (i + 1) * width]) for i in range(count)]


@given(st.integers(0, 2**31 - 1), st.integers(1, 300) | st.integers(1, 2**31 - 1))
def test_division_by_multiplying(probe, n, divisor):
    for near in (n, n - n % divisor, max(n - n % divisor - 1, 0), 2**31 - 1):
        assert probe.quotient(near, divisor) == near // divisor


def test_e4m3_rounds_as_pytorch_does_and_saturates(probe):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).float()
    values = values[~values.isnan()]
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    codes = [probe.encode(8, ctypes.c_float(x)) for x in values.tolist()]
    assert codes == expected.view(torch.uint8).tolist()
    assert [probe.decode_minifloat(8, code) for code in codes] == expected.float().tolist()


def test_e5m2_rounds_as_pytorch_does_saturates_and_keeps_nan(probe):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).float()
    codes = torch.tensor([probe.encode_e5m2(ctypes.c_float(x)) for x in values.tolist()], dtype=torch.uint8)
    expected = values.clamp(-57344, 57344).to(torch.float8_e5m2).float()
    torch.testing.assert_close(
        codes.view(torch.float8_e5m2).float(), expected, rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("wide", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_every_pair_of_finite_fp8_codes_is_widened_exactly(probe, narrow, wide):
    constants = (ctypes.c_uint32 * 3)()
    probe.fp8_widening(narrow == torch.float8_e5m2, wide == torch.float16, constants)
    shifter, mask, factors = constants
    codes = torch.arange(2**16).to(torch.int16).view(torch.int8)
    moved = codes.short().view(torch.int32).long() * shifter & mask
    found = moved.int().view(wide) * torch.full_like(moved, factors).int().view(wide)
    expected = codes.view(narrow).to(wide)
    assert torch.equal(found[expected.isfinite()], expected[expected.isfinite()])


def test_eight_e2m1_codes_at_once_are_those_of_each_alone(probe):
    values = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).float()
    near = torch.arange(-32, 32) / 4
    values = torch.cat([values, near.nextafter(near + 1), near.nextafter(near - 1)])
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
    for eight in values[order].view(-1, 8).tolist():
        expected = sum(probe.encode(4, ctypes.c_float(x)) << 4 * i for i, x in enumerate(eight))
        assert probe.pack_eight_e2m1((ctypes.c_float * 8)(*eight)) % 2**32 == expected


def test_e2m1_ties_go_to_the_even_code(probe):
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 100, -5.01]
    codes = [probe.encode(4, ctypes.c_float(x)) for x in ties]
    assert [probe.decode_minifloat(4, code) for code in codes] == [0, 1, 1, 2, 2, 4, 4, 6, -6]


@given(st.sampled_from([128, 176]), st.integers(0, 31), st.integers(-5, 200) | st.integers(-(2**30), 2**30))
def test_a_lanes_slots_below_a_column(probe, columns, lane, limit):
    mine = [column for column in range(columns) if column % 8 // 2 == lane % 4]
    assert probe.slots_below(columns, lane, limit) == sum(1 << i for i, c in enumerate(mine) if c < limit)


@given(st.integers(0, 31), st.lists(st.integers(0, 2**32 - 1), max_size=8), st.integers(0, 200))
def test_a_lanes_slots_of_a_bit_mask(probe, lane, words, first):
    bits = sum(word << 32 * i for i, word in enumerate(words)) >> first
    mine = [column for column in range(128) if column % 8 // 2 == lane % 4]
    found = probe.slots_of_bits(lane, (ctypes.c_uint32 * len(words))(*words), len(words), first)
    assert found % 2**32 == sum((bits >> column & 1) << i for i, column in enumerate(mine))


def test_the_swizzle_and_steps_through_it(probe):
    for row, chunk, rows, chunks in itertools.product(range(16), range(8), (0, 4, 8, 20), range(0, 24, 2)):
        if chunks % 8 == 0 or chunk < chunks & -chunks:
            r, c = row + rows, chunk + chunks
            assert (
                probe.swizzled(row, chunk, rows, chunks) == c // 8 * 80 * 128 + r * 128 + (c % 8 ^ r % 8) * 16
            )


@given(st.sampled_from([16, 256, 2**20]), st.integers(0, 64), st.integers(0, 2**20), st.integers(0, 128))
def test_a_tma_box_reads_its_tokens_and_nothing_else(probe, unit, token_step, token, count):
    found = [
        probe.tma_offset(ctypes.c_uint64(unit), token_step, 3, token, count, 5, row) for row in range(128)
    ]
    assert found == [((token + row) * token_step + 15) * unit if row < count else -1 for row in range(128)]


def visible_keys(position, kv_len, left, right, kept, chunk):
    first, last = position - left, position + right
    if chunk:
        start = position - position % chunk
        first, last = max(first, start), min(last, start + chunk - 1)
    return {key for key in range(kv_len) if key <= last and (key >= first or key < kept)}


@given(st.data(), st.integers(1, 90), st.integers(0, 200), sides, sides, st.integers(0, 40), st.booleans())
def test_a_walk_reads_the_visible_keys_once_and_masks_where_rows_differ(
    probe, data, q_len, kv_len, left, right, kept, tree
):
    width, right = 16, 0 if tree else right
    chunk = data.draw(st.just(0) | st.integers(1, 60))
    begin = data.draw(st.integers(0, q_len + 3))
    end = begin + data.draw(st.integers(1, 40))
    out = ints([0] * 300)
    parts = data.draw(st.integers(1, 4))
    count = probe.walk(q_len, kv_len, left, right, kept, chunk, tree, begin, end, width, out, parts)
    steps = records(out, count, 3)

    # In a tree, a draft may be at any depth up to its index.
    tokens = range(0 if tree and begin < q_len else begin, min(end, q_len))
    positions = [kv_len - q_len + token for token in tokens]
    seen = [visible_keys(p, kv_len, left, right, kept, chunk) for p in positions]
    read = [key for first, stop, _ in steps for key in range(first, min(first + width, stop))]
    assert read == sorted(set().union(*seen))
    assert len(steps) == 1 or all(first < stop for first, stop, _ in steps)
    for first, _, needs_mask in steps:
        assert needs_mask or (seen and all(set(range(first, first + width)) <= keys for keys in seen))


@given(st.data(), st.integers(1, 400), st.integers(0, 300), sides, st.booleans())
def test_a_walk_keeps_in_line_with_a_mask_or_a_bias_but_reads_no_unused_key(
    probe, data, q_len, prefix, left, has_mask
):
    begin, width, out = data.draw(st.integers(0, q_len - 1)), 64, ints([0] * 3)
    end = min(begin + 32, q_len)
    probe.walk_in_line(q_len, prefix + q_len, left, has_mask, begin, end, width, out)
    in_use, seen, seen_by_all = (max(prefix + token - left, 0) for token in (0, begin, end - 1))
    assert out[:2] == [max(seen - seen % (width if has_mask else 8), in_use), prefix + end]
    assert seen_by_all <= out[2] < seen_by_all + width


def test_a_causal_walk_masks_only_its_last_step(probe):
    out = ints([0] * 30)
    steps = records(out, probe.walk(512, 512, UNBOUNDED, 0, 0, 0, False, 288, 320, 128, out, 1), 3)
    assert steps == [(0, 320, False), (128, 320, False), (256, 320, True)]


@given(st.lists(st.integers(0, 500), min_size=1, max_size=4), st.integers(1, 20), st.data())
def test_prefill_tiles_hold_each_query_once(probe, kv_lens, tokens, data):
    kv_heads, packs, packed, tile_tokens = (data.draw(st.integers(1, 4)) for _ in range(4))
    shape = (len(kv_lens), tokens, kv_heads, packs, packed, tile_tokens, data.draw(st.integers(0, 3000)))
    out = ints([0] * 4 * len(kv_lens) * kv_heads * packs * packed * (tokens + tile_tokens))
    rows = records(out, probe.prefill_rows(*shape, ints(kv_lens), out) * packed * tile_tokens, 4)
    group = packs * packed
    queries = itertools.product(range(len(kv_lens)), range(kv_heads * group), range(tokens))
    assert sorted(row for row in rows if row[3] < tokens) == [(b, h // group, h, t) for b, h, t in queries]


@given(st.integers(1, 140), st.integers(1, 6))
def test_dealing_back_and_forth_gives_out_each_ticket_once_and_evenly(probe, blocks, waves):
    hands = [[block] for block in range(blocks)]
    for hand, _ in itertools.product(hands, range(2 * waves - 1)):
        hand.append(probe.dealt_after(hand[-1], blocks))
    assert sorted(itertools.chain(*hands)) == list(range(2 * waves * blocks))
    assert len({sum(hand) for hand in hands}) == 1


@given(st.integers(1, 1000), st.integers(1, 2000), st.integers(0, 2000), st.integers(1, 200))
def test_parts_are_never_too_short_or_too_many(probe, tiles, shortest, more, blocks):
    parts = probe.best_part_count(tiles, shortest, shortest + more, blocks)
    assert parts == 1 or (4 * parts <= shortest + more and tiles * parts <= 4 * blocks)


@pytest.mark.parametrize(
    ("tiles", "shortest", "longest", "parts"),
    [
        (32, 512, 512, 4),
        (80, 256, 256, 3),
        (128, 256, 256, 1),
        (32, 8, 8, 1),
        (140, 1, 64, 2),
        (250, 1, 64, 1),
        (64, 1, 64, 4),
    ],
)
def test_keys_are_split_where_that_fills_the_chip(probe, tiles, shortest, longest, parts):
    assert probe.best_part_count(tiles, shortest, longest, 132) == parts


@given(st.integers(1, 2**36), st.integers(64, 400), st.integers(2, 5000))
def test_the_decode_stretches_cover_the_batch_with_little_to_spare(probe, total, teams, tile_cost):
    even = -(-total // teams)
    assert even <= probe.decode_quota(ctypes.c_int64(total), teams, tile_cost) <= 1.05 * even


def test_equal_decode_tiles_stay_whole_if_that_costs_little(probe):
    assert probe.decode_quota(ctypes.c_int64(64 * 65), 33, 65) == 2 * 65
    assert probe.decode_quota(ctypes.c_int64(50 * 65), 33, 65) == 99


def assert_whole_tile(segments, kv_len):
    rounds = max(-(-kv_len // ROUND_KEYS), 1)
    assert [i for first, end, *_ in segments for i in range(first, end)] == list(range(rounds))
    assert all(first < end for first, end, *_ in segments)
    assert [segment[2:] for segment in segments] == [(len(segments), part) for part in range(len(segments))]


def segment(function, *arguments):
    out = ints([0] * 4)
    function(*arguments, out)
    return tuple(out)


@given(st.integers(0, 5000), st.integers(1, 40), st.integers(0, 39))
def test_balanced_segments_make_up_their_tile(probe, kv_len, quota, lead):
    overhead, rounds = 1, max(-(-kv_len // ROUND_KEYS), 1)
    offsets = [x for x in range(-(lead % quota), overhead + rounds, quota) if x + quota > overhead]
    assert_whole_tile([segment(probe.balanced_segment, kv_len, offset, quota) for offset in offsets], kv_len)


@given(st.integers(0, 100_000), st.integers(1, 40) | st.just("invariant"))
def test_the_blocks_of_a_tile_make_it_up(probe, kv_len, blocks):
    is_invariant, blocks = (True, 16) if blocks == "invariant" else (False, blocks)
    segments = [
        segment(probe.own_segment, kv_len, block, blocks, is_invariant, False) for block in range(blocks)
    ]
    assert_whole_tile(segments[: segments[0][2]], kv_len)
    assert not any(parts for _, _, parts, _ in segments[segments[0][2] :])


@given(st.integers(0, 3000), st.integers(2, 8))
def test_every_block_of_a_cluster_takes_part(probe, kv_len, blocks):
    segments = [segment(probe.own_segment, kv_len, block, blocks, False, True) for block in range(blocks)]
    rounds = [i for first, end, *_ in segments for i in range(first, end)]
    assert rounds == list(range(max(-(-kv_len // ROUND_KEYS), 1)))
    assert all(parts == blocks for _, _, parts, _ in segments)


@pytest.mark.parametrize(
    ("batch", "tokens", "longest", "group", "expected"),
    [
        pytest.param(256, 5000, 512, 1, (96, 4, 768), id="long ones are left to the usual tiles"),
        pytest.param(255, 20000, 96, 1, (20000, 1, 3060), id="with none, it takes every request"),
        pytest.param(255, 3000, 512, 4, (24, 2, 384), id="a group's heads count as rows"),
        pytest.param(256, 20000, 512, 1, (0, 0, 0), id="too few are short"),
        pytest.param(16, 300, 20, 1, (0, 0, 0), id="too few tiles"),
        pytest.param(0, 300, 20, 1, (0, 0, 0), id="no request"),
    ],
)
def test_which_batches_share_tiles(probe, batch, tokens, longest, group, expected):
    plan = ints([0] * 3)
    probe.plan_sharing(batch, tokens, longest, group, plan)
    assert tuple(plan) == expected


@given(st.integers(0, 5), st.integers(0, 9), st.integers(0, 40), st.integers(0, 30))
def test_the_runs_of_a_ring_are_its_slots(probe, kept, cycle, first, count):
    slots = ints([0] * count)
    probe.ring_runs(kept, cycle, first, first + count, slots)
    tokens = range(first, first + count)
    assert list(slots) == [kept + (n - kept) % cycle if cycle and n >= kept else n for n in tokens]
