"""The CPU path against values and loops that owe nothing to the reference."""

import inspect
import math
from operator import attrgetter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import attngen

PAGE, WIDTH = 3, 8


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def slot_of(token, kept, ring):
    return token if not ring or token < kept else kept + (token - kept) % (ring - kept)


rings = st.one_of(st.just((0, 0)), st.tuples(st.integers(0, 3), st.integers(8, 12)))


@pytest.mark.parametrize("name", ["append_kv", "compact_kv", "merge", "move_kv", "rope.rotate"])
def test_the_reference_has_the_same_signature(name):
    ours, twin = (inspect.signature(attrgetter(name)(module)) for module in (attngen, attngen.reference))
    assert ours == twin


@given(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 20)), max_size=4), rings, st.integers(0, 4))
def test_appending_equals_writing_one_token_after_another(lengths, ring, start):
    kept, ring_size = ring
    start = 0 if ring_size else start
    table = torch.randperm(4 * WIDTH, dtype=torch.int32).view(4, WIDTH)[: len(lengths)]
    offsets = ints([1] + [new for new, _ in lengths]).cumsum(0, dtype=torch.int32)
    k = torch.randn(int(offsets[-1]) + 1, 2, 8)
    caches, expected = torch.zeros(2, 4 * WIDTH, PAGE, 2, 8), torch.zeros(4 * WIDTH, PAGE, 2, 8)
    for sequence, (new, total) in enumerate(lengths):
        for index in range(max(new - total, 0), new):
            page, offset = divmod(start + slot_of(total - new + index, kept, ring_size), PAGE)
            expected[table[sequence, page], offset] = k[offsets[sequence] + index]

    where = (
        {"kept_tokens": kept, "ring_size": ring_size}
        if ring_size
        else {"kv_starts": ints([start] * len(table))}
    )
    attngen.append_kv(
        k, -k, *caches, table, ints([total for _, total in lengths]), cu_seqlens_q=offsets, **where
    )
    assert torch.equal(caches, torch.stack([expected, -expected]))


def test_a_slot_mapping_skips_minus_one_but_rotates_every_query():
    k = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1) * torch.tensor([1.0, 0.0])
    q, caches = k.clone(), torch.zeros(2, 2, 2, 1, 2)
    quarter_turn = torch.tensor([[1.0], [0.0]]), torch.tensor([[0.0], [1.0]])
    options = {"slot_mapping": torch.tensor([3, -1, 0]), "rope": quarter_turn, "positions": ints([1, 1, 0])}
    assert attngen.append_kv(k, k, *caches, q=q, **options) is q
    assert q[:, 0].tolist() == [[0, 1], [0, 2], [3, 0]]
    assert caches.view(2, 4, 2).tolist() == [
        [[3, 0], [0, 0], [0, 0], [0, 1]],
        [[3, 0], [0, 0], [0, 0], [1, 0]],
    ]


def test_tokens_rotate_by_their_number_whatever_their_slot_and_padding_stays():
    q, out = torch.tensor([1.0, 0.0]).repeat(1, 3, 1, 1), torch.full((1, 3, 1, 2), 9.0)
    caches = torch.zeros(2, 1, 16, 1, 2)
    options = {"q_lens": ints([2]), "kv_starts": ints([4]), "rope": attngen.rope.plain(2, 16)}
    assert attngen.append_kv(q, q, *caches, ints([[0]]), ints([7]), q=q, q_out=out, **options) is out
    turned = [math.cos(5), math.sin(5), math.cos(6), math.sin(6)]
    assert out.flatten().tolist() == pytest.approx([*turned, 9, 9])
    assert caches[0].flatten().tolist() == pytest.approx([0] * 18 + turned + [0] * 10)


@pytest.mark.parametrize(
    ("dtype", "stored"),
    [
        (torch.bfloat16, [2.5, -3.5, 1000, 18.5]),
        (torch.int8, [2, -4, 127, 18]),
        (torch.float8_e4m3fn, [2.5, -3.5, 448, 18]),
        (torch.float8_e5m2, [2.5, -3.5, 1024, 20]),
    ],
)
def test_the_cache_stores_the_value_over_its_own_scale(dtype, stored):
    k = torch.tensor([5, -7, 2000, 37], dtype=torch.bfloat16).repeat(2, 1, 1, 1)
    k[1] *= 2
    caches, scale = torch.zeros(2, 2, 1, 1, 4, dtype=dtype), torch.tensor([[2.0], [4.0]])
    attngen.append_kv(k, k / 8, *caches, ints([[0], [1]]), ints([1, 1]), k_scale=scale, v_scale=scale / 8)
    assert caches.float().view(4, 4).tolist() == [stored] * 4


def test_nvfp4_stores_even_channels_in_low_nibbles_and_a_scale_for_each_16():
    k = torch.zeros(1, 1, 32, dtype=torch.float16)
    k[..., :4] = torch.tensor([24, -2, 10, 5])
    caches, blocks = (
        torch.ones(2, 1, 1, 1, 16, dtype=torch.uint8),
        torch.ones(2, 1, 1, 1, 2, dtype=torch.uint8),
    )
    options = {"k_block_scales": blocks[0], "v_block_scales": blocks[1], "k_scale": torch.tensor(0.5)}
    attngen.append_kv(k, k, *caches, slot_mapping=ints([0]), **options)
    assert blocks.view(torch.float8_e4m3fn).float().flatten().tolist() == [8, 0, 4, 0]
    assert caches.view(2, 16).tolist() == [[0x97, 0x24] + [0] * 14] * 2  # 6, -0.5, 2 and 1


@given(st.integers(0, 15), st.lists(st.integers(-1, 4), max_size=5), rings)
def test_moving_reads_every_source_first_and_a_shared_cache_once(prefix, accepted, ring):
    kept, ring_size = ring
    table = torch.randperm(WIDTH, dtype=torch.int32)
    cache = torch.randn(2, WIDTH, PAGE, 1, 4)
    before = cache[:, table].flatten(1, 2)
    expected = before.clone()
    for rank, draft in enumerate(accepted):
        if draft >= 0:
            expected[:, slot_of(prefix + rank, *ring)] = before[:, slot_of(prefix + draft, *ring)]
    attngen.move_kv(
        [cache, cache], table[None], ints([prefix]), ints([accepted]), kept_tokens=kept, ring_size=ring_size
    )
    assert torch.equal(cache[:, table].flatten(1, 2), expected)


@given(st.lists(st.sets(st.integers(0, 15)), min_size=1, max_size=3), st.integers(0, 4))
def test_compacting_puts_each_heads_tokens_first_and_leaves_the_rest(kept_by_head, start):
    table = torch.randperm(WIDTH, dtype=torch.int32)
    cache = torch.randn(2, WIDTH, PAGE, len(kept_by_head), 4)
    expected = cache[:, table].flatten(1, 2)
    for head, kept in enumerate(kept_by_head):
        for rank, token in enumerate(sorted(kept)):
            expected[:, start + rank, head] = expected[:, start + token, head]
    chosen = ints([[sorted(kept) + [-1] * (16 - len(kept)) for kept in kept_by_head]])
    attngen.compact_kv([cache, cache], table[None], chosen, kv_starts=ints([start]))
    assert torch.equal(cache[:, table].flatten(1, 2), expected)


@pytest.mark.parametrize("mode", ["lse", "stats"])
@pytest.mark.parametrize("cuts", [[5], [0, 3, 3, 30], list(range(1, 30))])
def test_merged_chunks_equal_one_softmax(mode, cuts):
    scores, values = 20 * torch.randn(4, 2, 30).double(), torch.randn(30, 8).double()

    def attend(scores, values):
        top = scores.amax(-1) if len(values) else torch.full(scores.shape[:-1], -math.inf).double()
        stats = torch.stack([top, (scores - top[..., None]).exp().sum(-1)], -1)
        out = scores.softmax(-1) @ values if len(values) else torch.full((4, 2, 8), math.nan).double()
        return out, stats if mode == "stats" else scores.logsumexp(-1)

    outs, softmaxes = zip(*map(attend, scores.tensor_split(cuts, -1), values.tensor_split(cuts)), strict=True)
    expected = attend(scores, values)
    torch.testing.assert_close(attngen.merge(outs, softmaxes), expected)
    torch.testing.assert_close(attngen.merge(torch.stack(outs), softmaxes), expected)
    attngen.merge(outs, softmaxes, out=outs[1], softmax_out=softmaxes[0])
    torch.testing.assert_close((outs[1], softmaxes[0]), expected)
