"""Masks, biases and key lists against PyTorch's own attention, with dense masks made one pair at a time."""

import math
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import attngen
from attngen import Mask, reference
from attngen._families.attention import mask

BATCH, HEADS, KV_HEADS, DIM, PAGE = 2, 4, 2, 8, 8
LENGTHS = [(9, 70), (40, 40), (12, 5)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def inputs(queries, keys):
    return (
        randn(BATCH, queries, HEADS, DIM),
        randn(BATCH, keys, KV_HEADS, DIM),
        randn(BATCH, keys, KV_HEADS, DIM),
    )


def expected(q, k, v, visible=lambda *_: True, bias=lambda *_: 0.0):
    """The two functions take a sequence, a head, a query, its position and a key."""
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    shape = batch, heads, queries, keys
    pairs = [(b, h, i, keys - queries + i, j) for b, h, i, j in product(*map(range, shape))]
    added = [float(bias(*pair)) if visible(*pair) else -math.inf for pair in pairs]
    by_head = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(*by_head, q.new_tensor(added).view(shape), enable_gqa=True).transpose(
        1, 2
    )


def paged(k, v, in_use=lambda b, kv_head, j: True):
    """Cache arguments in which what is not in use holds NaN, and pages wholly out of use are missing."""
    batch, keys = k.shape[:2]
    width = -(-keys // PAGE)
    caches = torch.full((2, batch * width, PAGE, KV_HEADS, DIM), math.nan, dtype=k.dtype)
    table = torch.full((batch, width), -1, dtype=torch.int32)
    for b, h, j in product(range(batch), range(KV_HEADS), range(keys)):
        if in_use(b, h, j):
            table[b, j // PAGE] = page = j // PAGE * batch + b
            caches[:, page, j % PAGE, h] = torch.stack([k[b, j, h], v[b, j, h]])
    return *caches, table, ints([keys] * batch)


def bit(bits, j):
    return int(bits[j // 32]) >> j % 32 & 1


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("size", [1, 7, 32, 1 << 70])
@pytest.mark.parametrize("causal", [False, True])
def test_chunks(lengths, size, causal):
    q, k, v = inputs(*lengths)
    wanted = expected(
        q, k, v, lambda b, h, i, p, j: j // size == p // size and p - 20 <= j <= p + 3 * (not causal)
    )
    torch.testing.assert_close(
        attngen.attention(q, k, v, causal=causal, window=(20, 3), chunk_size=size), wanted
    )


def test_kept_tokens_stay_visible_left_of_a_chunk_and_no_other_key_there_is_read():
    q, k, v = inputs(9, 70)
    cache = paged(k, v, lambda b, h, j: j < 3 or j >= 48)
    out = attngen.paged_attention(q, *cache, causal=True, window=(99, 0), chunk_size=16, kept_tokens=3)
    torch.testing.assert_close(
        out, expected(q, k, v, lambda b, h, i, p, j: j <= p and (j < 3 or j // 16 == p // 16))
    )


def test_chunks_go_by_depth_in_a_tree():
    q, k, v = inputs(4, 19)
    paths = [[0], [0, 1], [2], [2, 3]]
    tree = ints([[[sum(1 << draft for draft in path)] for path in paths]] * BATCH)
    out = attngen.paged_attention(q, *paged(k, v), causal=True, chunk_size=8, tree_mask=tree)
    for draft, path in enumerate(paths):
        keys = [*range(15), *(15 + step for step in path)]
        alone = expected(q[:, [draft]], k[:, keys], v[:, keys], lambda b, h, i, p, j: j // 8 == p // 8)
        torch.testing.assert_close(out[:, [draft]], alone)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_key_ranges_add_to_the_window_and_a_mask_takes_from_both(lengths):
    q, k, v = inputs(*lengths)
    ranges = torch.randint(-5, lengths[1] + 5, (BATCH, lengths[0], 2), dtype=torch.int32)
    dense = torch.rand(BATCH, HEADS, *lengths) < 0.7

    def visible(b, h, i, p, j):
        return dense[b, h, i, j] and (
            ranges[b, i, 0] <= j < ranges[b, i, 1] or (p - 4 <= j <= p and j // 6 == p // 6)
        )

    out = attngen.attention(
        q, k, v, causal=True, window=(4, 0), chunk_size=6, key_ranges=ranges, mask=Mask.from_bool(dense)
    )
    torch.testing.assert_close(out, expected(q, k, v, visible))


@pytest.mark.parametrize("shape", [(1, 1, 1, 70), (2, 1, 40, 70), (1, 4, 40, 1), (2, 4, 50, 90)])
def test_a_boolean_mask_is_broadcast(shape):
    q, k, v = inputs(40, 70)
    dense = torch.rand(shape) < 0.5
    dense[..., :32, :16], dense[..., 16:32] = True, False
    dense[..., 32:, 32:] = True
    whole = dense[..., :40, :70].expand(BATCH, HEADS, 40, 70)
    wanted = expected(q, k, v, lambda b, h, i, p, j: whole[b, h, i, j])
    torch.testing.assert_close(attngen.attention(q, k, v, mask=Mask.from_bool(dense)), wanted)


@pytest.mark.parametrize("has_bits", [False, True])
def test_blocks_of_any_size_overrule_bits(has_bits):
    q, k, v = inputs(20, 70)
    blocks = torch.randint(3, (1, HEADS, 7, 10), dtype=torch.uint8)
    bits = torch.randint(-(2**31), 2**31, (BATCH, 1, 20, 3), dtype=torch.int32) if has_bits else None

    def visible(b, h, i, p, j):
        block = blocks[0, h, i // 3, j // 7]
        return block == 1 or (block == 2 and has_bits and bit(bits[b, 0, i], j))

    torch.testing.assert_close(
        attngen.attention(q, k, v, mask=Mask(blocks, (3, 7), bits)), expected(q, k, v, visible)
    )


def test_a_block_sparse_mask():
    q, k, v = inputs(20, 70)
    blocks = (torch.rand(BATCH, 1, 5, 3) < 0.5).mT
    out = attngen.attention(q, k, v, mask=Mask.from_blocks(blocks, (8, 16)))
    torch.testing.assert_close(out, expected(q, k, v, lambda b, h, i, p, j: blocks[b, 0, i // 8, j // 16]))
    assert Mask.from_blocks(blocks, (8, 16)).blocks.is_contiguous()


@given(tokens=st.integers(0, 40), keys=st.integers(0, 70), share=st.sampled_from([0, 0.002, 0.5, 0.998, 1]))
def test_packing_keeps_every_bit_and_sums_up_every_block(tokens, keys, share):
    dense = (torch.rand(2, 1, keys, tokens, generator=torch.Generator().manual_seed(keys)) < share).mT
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mask, "_PACKED_AT_ONCE", 500)
        blocks, (height, width), bits, _ = mask.in_bits(dense)
    assert (blocks.dtype, bits.dtype, bits.shape) == (
        torch.uint8,
        torch.int32,
        (2, 1, tokens, -(-keys // 32)),
    )
    assert [[bit(row, j) for j in range(keys)] for row in bits[1, 0].tolist()] == dense[1, 0].tolist()
    assert blocks.shape[2] * height >= tokens and blocks.shape[3] * width >= keys
    for row, column in product(*map(range, blocks.shape[2:])):
        shown = dense[1, 0, row * height :, column * width :][:height, :width].sum()
        assert blocks[1, 0, row, column] == {0: 0, width * (1 if tokens == 1 else height): 1}.get(
            int(shown), 2
        )


@pytest.mark.parametrize("shape", [(1, 1, 1, 70), (2, 4, 9, 70), (1, 4, 9, 1)])
def test_a_bias_is_broadcast(shape):
    q, k, v = inputs(9, 70)
    bias = randn(*shape).masked_fill(torch.rand(shape) < 0.2, -math.inf)
    whole = bias.expand(BATCH, HEADS, 9, 70)
    wanted = expected(q, k, v, bias=lambda b, h, i, p, j: whole[b, h, i, j])
    torch.testing.assert_close(attngen.attention(q, k, v, bias=bias), wanted)


def test_biases_come_after_the_cap():
    q, k, v = inputs(9, 20)
    bias, table = 5 * randn(1, 1, 9, 20), 5 * randn(HEADS, 7)
    out = attngen.attention(q, k, v, softcap=1e-9, bias=bias, distance_bias=table)
    wanted = expected(
        0 * q, k, v, bias=lambda b, h, i, p, j: bias[0, 0, i, j] + table[h, 3 + max(-3, min(j - p, 3))]
    )
    torch.testing.assert_close(out, wanted)


def test_indices_count_within_each_sequence_of_a_ragged_batch():
    q, k, v = inputs(9, 30)
    dense, bias = torch.rand(BATCH, HEADS, 9, 30) < 0.7, randn(BATCH, HEADS, 9, 30)
    options = {"mask": Mask.from_bool(dense), "bias": bias, "cu_seqlens_q": ints([0, 4, 13])}
    out = attngen.attention(torch.cat([q[0, :4], q[1]]), k, v, kv_starts=ints([0, 7]), **options)
    for b, rows, start in ((0, out[:4], 0), (1, out[4:], 7)):
        alone = q[[b], : len(rows)], k[[b], start:], v[[b], start:]
        wanted = expected(
            *alone, lambda _, h, i, p, j, b=b: dense[b, h, i, j], lambda _, h, i, p, j, b=b: bias[b, h, i, j]
        )
        torch.testing.assert_close(rows, wanted[0])


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("extent", [0, 7, 100])
def test_a_bias_for_each_query_and_distance(lengths, extent):
    q, k, v = inputs(*lengths)
    tables = randn(*q.shape[:-1], extent)
    wanted = expected(
        q, k, v, bias=lambda b, h, i, p, j: tables[b, i, h, p - j] if 0 <= p - j < extent else 0
    )
    torch.testing.assert_close(attngen.attention(q, k, v, query_distance_bias=tables), wanted)


def test_a_token_s_own_sink_takes_its_share_and_is_not_in_use_in_padding():
    q, k, v = inputs(9, 20)
    sinks = randn(*q.shape[:-1])
    sinks[1, 6:] = math.nan
    options = {"causal": True, "q_lens": ints([9, 6]), "kv_lens": ints([0, 20]), "return_softmax": "lse"}
    plain, plain_lse = attngen.attention(q, k, v, **options)
    out, lse = attngen.attention(q, k, v, sinks=sinks, **options)
    sinks[1, 6:] = -math.inf
    torch.testing.assert_close(out, plain * (plain_lse - sinks).sigmoid().nan_to_num()[..., None])
    torch.testing.assert_close(lse, plain_lse.logaddexp(sinks.float()))


@pytest.mark.parametrize("per_query", [False, True])
@pytest.mark.parametrize("list_heads", [1, KV_HEADS])
@pytest.mark.parametrize("size", [4, 16])
def test_only_listed_blocks_are_read(per_query, list_heads, size):
    q, k, v = inputs(3, 150)
    lists = (torch.rand(BATCH, 3 if per_query else 1, list_heads, 14).argsort()[..., :3] - 2).int()
    whole = lists.expand(BATCH, 3, KV_HEADS, 3)
    option = {"query_key_blocks": lists} if per_query else {"key_blocks": lists[:, 0]}
    cache = paged(k, v, lambda b, h, j: j // size in whole[b, :, h])
    out = attngen.paged_attention(q, *cache, causal=True, key_block_size=size, **option)
    torch.testing.assert_close(
        out, expected(q, k, v, lambda b, h, i, p, j: j <= p and j // size in whole[b, i, h // 2])
    )


@pytest.mark.parametrize("blocks", [[], [-1, -1, 9, 9]])
def test_a_list_without_blocks_gives_no_key(blocks):
    q, k, v = inputs(1, 40)
    options = {"key_blocks": ints([[blocks]] * BATCH), "key_block_size": 16, "return_softmax": "lse"}
    out, lse = attngen.paged_attention(q, *paged(k, v, lambda *_: False), causal=True, **options)
    assert not out.any() and lse.isneginf().all()


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (32, 64), (64, 256), (10, 7), (320, 800)])
def test_t5_bias_is_that_of_transformers(bidirectional, buckets, max_distance):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    table, ahead = torch.randn(buckets, HEADS), torch.arange(-2000, 2000)
    theirs = table[t5.T5Attention._relative_position_bucket(ahead, bidirectional, buckets, max_distance)].T
    ours = attngen.t5_bias(table, max_distance=max_distance, bidirectional=bidirectional)
    assert ours.is_contiguous()
    assert torch.equal(ours[:, max_distance + ahead.clamp(-max_distance, max_distance)], theirs)


LISTS = {"key_blocks": ints([[[0]]] * BATCH), "key_block_size": 16}
RANGES = {"key_ranges": ints([[[0, 1]]] * BATCH)}
TREE = {"tree_mask": ints([[[1]]] * BATCH)}
BLOCKS = torch.ones(1, 1, 1, 1, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("chunk_size must be at least 0, got -1", {"chunk_size": -1}),
        ("key_ranges must have shape", {"key_ranges": ints([[0, 1]])}),
        ("key_ranges and tree_mask", RANGES | TREE),
        ("key_ranges and kept_tokens", RANGES | {"kept_tokens": 1, "window": (4, 0)}),
        ("mask.blocks must be uint8", {"mask": Mask(BLOCKS.bool(), (1, 1))}),
        ("mask.blocks holds 3", {"mask": Mask(3 * BLOCKS, (99, 99))}),
        ("mask.blocks must be on cpu", {"mask": Mask(BLOCKS.to("meta"), (1, 1))}),
        ("mask.bits must have shape", {"mask": Mask(BLOCKS, (1, 1), ints([1]))}),
        ("block_size must be a pair", {"mask": Mask(BLOCKS, (1, 0))}),
        ("bias must have shape", {"bias": torch.zeros(1, 3, 1, 20)}),
        ("distance_bias must have an odd number", {"distance_bias": torch.zeros(HEADS, 4)}),
        ("distance_bias and tree_mask", TREE | {"distance_bias": torch.zeros(HEADS, 3)}),
        ("key_blocks and key_ranges", LISTS | RANGES),
        ("key_blocks and ring_size", LISTS | {"ring_size": 16, "window": (4, 0)}),
        ("key_blocks and query_key_blocks", LISTS | {"query_key_blocks": ints([[[[0]]]] * BATCH)}),
        ("key_block_size must be a positive multiple of 4, got 6", LISTS | {"key_block_size": 6}),
        ("key_block_size needs", {"key_block_size": 16}),
        ("key_blocks lists block 1 twice", LISTS | {"key_blocks": ints([[[1, 0, 1]]] * BATCH)}),
    ],
)
def test_a_bad_option_is_refused(message, options):
    q, k, v = inputs(1, 20)
    with pytest.raises(ValueError, match=message):
        reference.paged_attention(q, *paged(k, v), causal=True, **options)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("dense must be bool", lambda: Mask.from_bool(torch.zeros(1, 1, 4, 4))),
        ("dense must be bool", lambda: Mask.from_bool(torch.ones(4, 4, dtype=torch.bool))),
        ("blocks must be bool", lambda: Mask.from_blocks(BLOCKS, (1, 1))),
        ("block_size must be a pair", lambda: Mask.from_blocks(BLOCKS.bool(), 16)),
        ("at least 4 buckets", lambda: attngen.t5_bias(randn(3, 4), max_distance=9, bidirectional=True)),
        ("above the 16 exact", lambda: attngen.t5_bias(randn(32, 4), max_distance=16, bidirectional=False)),
    ],
)
def test_the_helpers_refuse_bad_arguments(message, call):
    with pytest.raises(ValueError, match=message):
        call()
