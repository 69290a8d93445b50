"""The reference's paged attention, against the same keys laid out in one plain tensor."""

import math

import pytest
import torch
from torch.testing import assert_close

from attngen import reference
from attngen._core.formats import FP8, dequantize, quantize

HEADS, KV_HEADS, DIM = 4, 2, 32


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def sequences(batch, q_len, slots, dtype=torch.float64):
    torch.manual_seed(0)
    k, v = torch.randn(2, batch, slots, KV_HEADS, DIM, dtype=dtype)
    return torch.randn(batch, q_len, HEADS, DIM, dtype=dtype), k, v


def paged(k, v, page_size):
    """Caches that hold k and v in shuffled pages, and their page table."""
    order = torch.randperm(k.shape[:2].numel() // page_size)
    k_cache, v_cache = (x.reshape(-1, page_size, *x.shape[2:])[order] for x in (k, v))
    return k_cache, v_cache, order.argsort().view(len(k), -1).int()


@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_unused_slots_and_table_entries_are_never_read(page_size):
    q, k, v = sequences(3, 2, 48)
    options = {"causal": True, "window": (9, 0), "kv_starts": ints([0, 5, 2])}
    kv_lens = ints([1, 17, 45])
    expected = reference.attention(q, k, v, kv_lens=kv_lens, **options)
    used = torch.zeros(3, 48, dtype=torch.bool)
    used[0, :1] = used[1, 11:22] = used[2, 36:47] = True
    k[~used] = v[~used] = math.nan
    k_cache, v_cache, table = paged(k, v, page_size)
    table[~used.view(3, -1, page_size).any(-1)] = -1
    assert_close(reference.paged_attention(q, k_cache, v_cache, table, kv_lens, **options), expected)


@pytest.mark.parametrize("shape", [(), (KV_HEADS,), (3, KV_HEADS)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8, torch.int8, torch.uint8, torch.float4_e2m1fn_x2])
def test_scales_turn_stored_values_into_real_ones(dtype, shape):
    q, k, v = sequences(3, 2, 16)
    (k, k_blocks), (v, v_blocks) = quantize(8 * k, dtype), quantize(8 * v, dtype)
    k_scale, v_scale = 0.1 * torch.rand(shape), 1 + torch.rand(shape)
    real_k, real_v = (
        dequantize(x, None, blocks, torch.float64) * scale.expand(3, KV_HEADS)[:, None, :, None]
        for x, blocks, scale in ((k, k_blocks, k_scale), (v, v_blocks, v_scale))
    )
    scales = {"k_scale": k_scale, "v_scale": v_scale, "k_block_scales": k_blocks, "v_block_scales": v_blocks}
    cache = k.view(dtype), v.view(dtype), ints([[0], [1], [2]]), ints([16] * 3)
    out = reference.paged_attention(q, *cache, causal=True, **scales)
    assert_close(out, reference.attention(q, real_k, real_v, causal=True))


@pytest.mark.parametrize("dtype", [FP8, torch.uint8])
def test_quantised_output_comes_from_the_rounded_result(dtype):
    q, k, v = sequences(2, 3, 16, torch.bfloat16)
    arguments, scale = (q, *paged(k, v, 4), ints([9, 16])), torch.tensor(0.03)
    expected, expected_blocks = quantize(reference.paged_attention(*arguments, causal=True), dtype, scale)
    blocks = None if expected_blocks is None else torch.empty_like(expected_blocks)
    for output in ({"out_dtype": dtype}, {"out": torch.empty_like(expected)}):
        out = reference.paged_attention(
            *arguments, causal=True, out_scale=scale, out_block_scales=blocks, **output
        )
        assert out.dtype == dtype
        assert torch.equal(dequantize(out, None, blocks), dequantize(expected, None, expected_blocks))


@pytest.mark.parametrize("options", [{}, {"window": (2, 0)}, {"window": (1, 0), "kept_tokens": 5}])
@pytest.mark.parametrize(("prefix", "drafts"), [(0, 5), (3, 40), (9, 7)])
def test_each_draft_of_a_tree_equals_decoding_its_own_path(prefix, drafts, options):
    q, k, v = sequences(1, drafts, prefix + drafts)
    paths = [[0]]
    for draft in range(1, drafts):
        paths.append([*paths[int(torch.randint(max(0, draft - 4), draft, ()))], draft])
    bits = torch.tensor([sum(1 << draft for draft in path) for path in paths])
    mask = torch.stack([bits, bits >> 32], dim=-1).int()[None]
    options = {**options, "causal": True, "alibi_slopes": torch.rand(HEADS)}
    out = reference.paged_attention(q, *paged(k, v, 1), ints([prefix + drafts]), tree_mask=mask, **options)
    for draft, path in enumerate(paths):
        keys = [*range(prefix), *(prefix + step for step in path)]
        cache = paged(k[:, keys], v[:, keys], 1)
        assert_close(
            out[:, [draft]], reference.paged_attention(q[:, [draft]], *cache, ints([len(keys)]), **options)
        )


def test_drafts_at_negative_positions_are_not_kept_tokens():
    q, k, v = sequences(1, 6, 8)
    only_first_and_last_three = torch.full((1, 6, 1), 0b111001, dtype=torch.int32)
    options = {"causal": True, "window": (0, 0), "tree_mask": only_first_and_last_three}
    out = reference.paged_attention(q, *paged(k, v, 8), ints([3]), **options)
    assert_close(out[0, 5], v[0, 2].repeat_interleave(HEADS // KV_HEADS, dim=0))


def test_a_request_longer_than_its_tree_mask_is_causal():
    q, k, v = sequences(1, 33, 40)
    mask = torch.zeros(1, 33, 1, dtype=torch.int32)
    out = reference.paged_attention(q, *paged(k, v, 8), ints([40]), causal=True, tree_mask=mask)
    assert_close(out, reference.attention(q, k, v, causal=True))


def test_kept_tokens_stay_visible():
    q, k, v = sequences(1, 1, 32)
    out = reference.paged_attention(q, *paged(k, v, 8), ints([32]), causal=True, window=(3, 0), kept_tokens=2)
    keys = [0, 1, 28, 29, 30, 31]
    assert_close(out, reference.attention(q, k[:, keys], v[:, keys]))


@pytest.mark.parametrize("kept", [0, 3])
@pytest.mark.parametrize("length", [2, 11, 12, 40])
def test_a_ring_equals_an_unbounded_cache(kept, length):
    q, k, v = sequences(1, 2, 40)
    options = {"causal": True, "window": (6, 0), "kept_tokens": kept, "alibi_slopes": torch.rand(HEADS)}
    ring = torch.full((2, 1, 12, KV_HEADS, DIM), math.nan, dtype=q.dtype)
    slot = 0
    for token in range(length):
        ring[0, 0, slot], ring[1, 0, slot] = k[0, token], v[0, token]
        slot = slot + 1 if slot < 10 else kept
    out = reference.paged_attention(q, *paged(*ring, 4), ints([length]), ring_size=11, **options)
    assert_close(out, reference.paged_attention(q, *paged(k, v, 4), ints([length]), **options))


def test_beams_equal_gathered_caches():
    q, k, v = sequences(6, 1, 12)
    indirection, kv_lens = torch.randint(3, (2, 3, 12), dtype=torch.int32), ints([12] * 3 + [7] * 3)
    out = reference.paged_attention(q, *paged(k, v, 4), kv_lens, causal=True, cache_indirection=indirection)
    picks = indirection.long()[..., None, None].expand(-1, -1, -1, KV_HEADS, DIM)
    k, v = (x.unflatten(0, (2, 3)).gather(1, picks).flatten(0, 1) for x in (k, v))
    assert_close(out, reference.attention(q, k, v, kv_lens=kv_lens))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("page_table", {"page_table": ints([[0, 4], [1, 2]])}),
        ("page_table", {"page_table": ints([[0, -1], [1, 2]])}),
        ("kv_lens", {"kv_lens": ints([9, 1])}),
        ("kv_lens", {"kv_lens": None}),
        ("k_scale", {"k_scale": torch.ones(3)}),
        ("v_block_scales", {"v_block_scales": torch.ones(4, 4, 2, 2).to(FP8)}),
        ("out_scale", {"out_scale": torch.ones(1)}),
        ("out_dtype", {"out_dtype": torch.int8}),
        ("out_block_scales", {"out_dtype": torch.uint8}),
        ("tree_mask", {"tree_mask": ints([[[1]], [[1]]]), "causal": False}),
        ("cache_indirection", {"cache_indirection": ints([[[0] * 8] * 3])}),
        ("cache_indirection", {"cache_indirection": ints([[[2] * 8] * 2])}),
        ("cache_indirection", {"cache_indirection": ints([[[0] * 7] * 2])}),
        ("kept_tokens", {"kept_tokens": 2}),
        ("ring_size", {"ring_size": 8}),
        ("ring_size", {"ring_size": 9, "window": (2, 0)}),
        ("ring_size", {"ring_size": 4, "window": (2, 0), "kept_tokens": 2}),
        ("kv_starts", {"ring_size": 8, "window": (2, 0), "kv_starts": ints([0, 0])}),
    ],
)
def test_bad_input_is_refused_by_name(name, options):
    q, k, v = sequences(2, 1, 8)
    k_cache, v_cache, table = paged(k, v, 4)
    arguments = {"page_table": table, "kv_lens": ints([8, 3]), "causal": True, **options}
    with pytest.raises((TypeError, ValueError), match=name):
        reference.paged_attention(q, k_cache, v_cache, **arguments)
