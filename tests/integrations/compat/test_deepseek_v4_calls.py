"""The calls that vLLM 0.36 and SGLang 1.0 make of FlashMLA and DeepGEMM for DeepSeek-V4 and V4.1."""

import pytest
import torch

import attngen
from attngen import indexer, mla
from attngen.compat import deep_gemm, flash_mla
from attngen.reference.indexer import dequantize

TOKENS, HEADS, REAL_HEADS, PAGES, SCALE = 3, 64, 16, 4, 512**-0.5


@pytest.fixture
def device():
    """gpu/test_deepseek_v4_calls.py runs the tests that take this on a GPU."""
    torch.manual_seed(0)
    return torch.device("cpu")


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def normal(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def served(function, *args, **options):
    """On the CPU, the library also checks the call as it would on an H100."""
    if not torch.cuda.is_available():
        assert attngen.explain(function, *args, sm=90, **options)
    return function(*args, **options)


def pool(device, page_size, row_bytes, scales_after=None):
    """Both engines pad a page's bytes. Returns the cache and its rows as numbers."""
    padded = torch.zeros(
        PAGES, -(-page_size * row_bytes // 576) * 576 + 576, dtype=torch.uint8, device=device
    )
    cache = padded[:, : page_size * row_bytes].view(PAGES, page_size, 1, row_bytes)
    paging = ints([list(range(PAGES))], device), ints([PAGES * page_size], device)
    mla.append(normal(device, 1, PAGES * page_size, 512), None, cache, *paging, scales_after=scales_after)
    return cache, mla.load(cache, *paging, count=PAGES * page_size, scales_after=scales_after)[0]


def lists(device, rows, width, counts):
    return torch.randint(rows, (TOKENS, 1, width), dtype=torch.int32, device=device), ints(counts, device)


def padded_heads(device):
    """Under tensor parallelism the engines pad a rank's heads to 64, with whatever the memory holds."""
    q, sinks = normal(device, TOKENS, HEADS, 512), torch.randn(HEADS, device=device)
    q[:, REAL_HEADS:], sinks[REAL_HEADS:] = torch.nan, -torch.inf
    return q, sinks


def assert_attends(out, q, sinks, *pools):
    """Each pool is its rows, the tokens' lists and their counts."""
    for token in range(TOKENS):
        keys = torch.cat([rows[listed[token, 0, : counts[token]]] for rows, listed, counts in pools]).float()
        scores = torch.cat([q[token].float() @ keys.T * SCALE, sinks[:, None]], 1)[:REAL_HEADS]
        expected = scores.softmax(1)[:, :-1] @ keys
        torch.testing.assert_close(out[token, :REAL_HEADS].float(), expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("extra_page_size", [None, 64, 2], ids=["sliding", "ratio 4", "ratio 128"])
def test_a_decode_step_of_vllm(device, library_dir, extra_page_size):
    (q, sinks), (window, rows) = padded_heads(device), pool(device, 64, 584)
    pools, extra = [(rows, *lists(device, len(rows), 128, [128, 5, 0]))], [None] * 3
    if extra_page_size:
        cache, rows = pool(device, extra_page_size, 584)
        pools.append((rows, *lists(device, len(rows), 128, [70, 0, 0])))
        extra = [cache, *pools[1][1:]]
    out = torch.empty_like(q)
    served(
        flash_mla.flash_mla_with_kvcache,
        q=q.unsqueeze(1),
        k_cache=window,
        block_table=None,
        head_dim_v=512,
        tile_scheduler_metadata=flash_mla.get_mla_metadata()[0],
        cache_seqlens=None,
        is_fp8_kvcache=True,
        indices=pools[0][1],
        topk_length=pools[0][2],
        softmax_scale=SCALE,
        attn_sink=sinks,
        **dict(zip(("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"), extra, strict=True)),
        out=out.unsqueeze(1),
    )
    assert_attends(out, q, sinks, *pools)


@pytest.mark.parametrize(
    ("row_bytes", "scales_after"), [((584, 584), None), ((528, 288), "page"), ((528, 288), "row")]
)
def test_a_decode_step_of_sglang(device, library_dir, row_bytes, scales_after):
    """It names the layout by the kernels that it asks for, and may have filled the metadata itself."""
    q, sinks = padded_heads(device)
    (window, window_rows), (extra, rows) = (
        pool(device, size, width, scales_after) for size, width in zip((256, 64), row_bytes, strict=True)
    )
    pools = [(x, *lists(device, len(x), 64, [64, 9, 1])) for x in (window_rows, rows)]
    metadata = flash_mla.FlashMLASchedMeta(ints([[7] * 8] * 132, device), ints([7] * (TOKENS + 1), device))
    out, _ = served(
        flash_mla.flash_mla_with_kvcache,
        q=q.unsqueeze(1),
        k_cache=window.view(torch.float8_e4m3fn),
        block_table=None,
        cache_seqlens=None,
        head_dim_v=512,
        tile_scheduler_metadata=metadata,
        softmax_scale=SCALE,
        causal=False,
        is_fp8_kvcache=True,
        indices=pools[0][1],
        attn_sink=sinks,
        extra_k_cache=extra.view(torch.float8_e4m3fn),
        extra_indices_in_kvcache=pools[1][1],
        topk_length=pools[0][2],
        extra_topk_length=pools[1][2],
        use_legacy=scales_after != "row",
        kv_format=None,
        descale_q=None,
        descale_k=None,
    )
    assert_attends(out[:, 0], q, sinks, *pools)


def test_the_prompts_of_both_engines(device, library_dir):
    (q, sinks), rows = padded_heads(device), normal(device, 300, 512)
    listed, counts = lists(device, len(rows), 256, [256, 131, 1])
    call, out = (rows[:, None], listed, SCALE), torch.zeros_like(q)
    heads = {"attn_sink": sinks[:REAL_HEADS], "out": out[:, :REAL_HEADS]}
    served(flash_mla.flash_mla_sparse_fwd, q[:, :REAL_HEADS], *call, topk_length=counts, **heads)
    assert_attends(out, q, sinks, (rows, listed, counts))
    out, _, _ = served(
        flash_mla.flash_mla_sparse_fwd, q, *call, 512, sinks, counts, use_legacy=True, return_log2_lse=True
    )
    assert_attends(out, q, sinks, (rows, listed, counts))


class Keys:
    """200 compressed index keys, packed and in pages of 64 that lie apart, and each token's exact logits."""

    def __init__(self, device, format, weights_dtype=torch.float32):
        keys, self.weights = normal(device, 200, 128), normal(device, TOKENS, 32).to(weights_dtype)
        self.q, self.k = (indexer.quantize(x, format=format) for x in (normal(device, TOKENS, 32, 128), keys))
        row = 132 if format == "fp8" else 68
        pages = torch.zeros(PAGES, 64 * row + 576, dtype=torch.uint8, device=device)
        self.cache, table = pages[:, : 64 * row].view(PAGES, 64, 1, row), ints([[2, 0, 3, 1]], device)
        indexer.append(keys[None], self.cache, table, ints([200], device))
        self.table, self.lengths = table.repeat(TOKENS, 1), ints([200, 77, 0], device)
        products = dequantize(self.q).float() @ dequantize(self.k).float().T
        self.exact = (products.relu() * self.weights.float()[..., None]).sum(1)
        self.by_sequence = tuple(x[:, None] for x in self.q)

    def assert_row(self, found, row, keys):
        torch.testing.assert_close(found.float(), self.exact[row, keys], atol=1.0, rtol=0.02)


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_the_logits_of_both_engines(device, library_dir, format):
    """Ratio 4 leaves a sequence's first tokens without keys."""
    keys, starts = Keys(device, format), ints([0, 50, 9], device)
    lengths, requests = keys.lengths[:, None], ints([0, 0, 0], device)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, 132, indices=requests)
    paged = keys.by_sequence, keys.cache, keys.weights, lengths, keys.table, metadata, 256
    packed = keys.q, keys.k, keys.weights, starts, starts + keys.lengths
    for offsets, logits in [
        (
            [0] * TOKENS,
            served(deep_gemm.fp8_fp4_paged_mqa_logits, *paged, logits_dtype=torch.float32, indices=requests),
        ),
        (
            [0] * TOKENS,
            served(deep_gemm.fp8_fp4_paged_mqa_logits, *paged, False, logits_dtype=torch.bfloat16),
        ),
        (starts, served(deep_gemm.fp8_fp4_mqa_logits, *packed, 200, logits_dtype=torch.float32)),
        (starts, served(deep_gemm.fp8_fp4_mqa_logits, *packed, False, 200, logits_dtype=torch.bfloat16)),
    ]:
        for row, (start, length) in enumerate(zip(offsets, keys.lengths, strict=True)):
            keys.assert_row(logits[row, :length], row, slice(start, start + length))


def test_the_logits_over_candidate_blocks(device, library_dir):
    """A list is padded with its last block, and a packed row's blocks count from the keys' start."""
    keys, starts = Keys(device, "fp4", torch.bfloat16), ints([0, 51, 9], device)
    blocks, form = ints([[0, 7, 24, 24], [1, 2, 9, 9], [0, 0, 0, 0]], device), (torch.int8, 8)
    paged = deep_gemm.get_paged_sparse_mqa_logits_metadata(
        keys.lengths, keys.table, 0 * starts, 64, blocks, *form
    )
    packed = deep_gemm.get_sparse_mqa_logits_metadata(
        starts, starts + keys.lengths, 200, blocks + starts[:, None] // 8, *form, use_unaligned_ks=True
    )
    for offsets, logits in [
        (
            0 * starts,
            served(
                deep_gemm.fp8_fp4_paged_sparse_mqa_logits,
                keys.by_sequence,
                keys.cache,
                keys.weights,
                paged,
                4,
                8,
            ),
        ),
        (
            starts,
            served(
                deep_gemm.fp8_fp4_sparse_mqa_logits,
                keys.q,
                keys.k,
                keys.weights,
                packed,
                4,
                8,
                use_unaligned_ks=True,
            ),
        ),
    ]:
        assert logits.dtype == torch.bfloat16 and logits.shape == (TOKENS, 32)
        for row in range(TOKENS):
            own = (blocks[row, :, None] * 8 + torch.arange(8, device=device)).flatten()
            exists = own < keys.lengths[row]
            keys.assert_row(logits[row, exists], row, own[exists] + offsets[row])


def test_what_cannot_be_told_or_read_is_refused(device):
    keys, (cache, _) = Keys(device, "fp8"), pool(device, 64, 528, "row")
    call = normal(device, 1, 1, 64, 512), cache, None, None, 512, flash_mla.get_mla_metadata()[0]
    with pytest.raises(ValueError, match="scales_after"):
        flash_mla.flash_mla_with_kvcache(*call, is_fp8_kvcache=True, indices=ints([[[0]]], device))
    exponents = keys.by_sequence[0], keys.by_sequence[1].view(torch.int32)  # vLLM's FP8 on SM 100
    metadata = deep_gemm.get_paged_mqa_logits_metadata(keys.lengths[:, None], 64, 132)
    with pytest.raises(ValueError, match="scales"):
        deep_gemm.fp8_fp4_paged_mqa_logits(
            exponents, keys.cache, keys.weights, keys.lengths[:, None], keys.table, metadata, 256
        )
    with pytest.raises(ValueError, match="metadata must have been made by this module"):
        deep_gemm.fp8_fp4_sparse_mqa_logits(keys.q, keys.k, keys.weights, ints([0] * 7, device), 4, 8)


def test_sglangs_call_for_few_heads(device, library_dir):
    (q, sinks), rows = padded_heads(device), normal(device, 300, 512)
    listed, counts = lists(device, len(rows), 128, [128, 31, 1])
    call = q, rows[:, None], listed, SCALE
    out, _, _ = served(flash_mla.flash_mla_sparse_fwd_small_heads, *call, 32, sinks, counts)
    assert out.shape == (TOKENS, 32, 512)
    assert_attends(out, q, sinks, (rows, listed, counts))
    with pytest.raises(ValueError, match="active_heads must be from 1 to q's 64 heads, got 65"):
        flash_mla.flash_mla_sparse_fwd_small_heads(*call, 65)


def test_sglangs_logits_in_bfloat16(device, library_dir):
    keys, starts = Keys(device, "fp8"), ints([0, 50, 9], device)
    (q, scales), ends = keys.q, (starts + keys.lengths).clamp(max=200)
    metadata = deep_gemm.get_mqa_logits_metadata_legacy(starts, ends, 200, 32)
    call = q, keys.k, (keys.weights * scales).bfloat16(), starts, ends, False, 0, torch.bfloat16, metadata
    logits = served(deep_gemm.fp8_fp4_mqa_logits_legacy, *call)
    assert logits.dtype == torch.bfloat16
    for row, own in enumerate(map(slice, starts, ends)):
        keys.assert_row(logits[row, own], row, own)


@pytest.mark.parametrize("is_decode", [False, True])
def test_sglangs_mega_attention(device, is_decode):
    q, sinks, (cache, rows) = (
        normal(device, TOKENS, 16, 512),
        normal(device, 16).float(),
        pool(device, 64, 528, "row"),
    )
    listed, counts = lists(device, len(rows), 64, [64, 9, 1])
    angles, positions = 3 * normal(device, 50, 32).float(), ints([7, 0, 49], device)
    call = {"token_positions": positions, "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], 1)}
    call |= {
        "q": q.view(TOKENS, 16, 32, 16).transpose(1, 2).reshape(q.shape),
        "n_wv_group": 2,
        "rope_dim": 64,
    }
    call |= {"sm_scale": SCALE, "attn_sink": sinks, "topk_length": counts, "use_legacy": False}
    mega = flash_mla.fused_norm_rope_attn_rope_cast
    if is_decode:
        codes, scales, _ = mega.decode(k_cache=cache, indices_in_kvcache=listed[:, 0], **call)
    else:
        codes, scales, _, _ = mega.prefill(kv=rows[:, None], indices=listed, **call)
    assert (
        codes.shape == (TOKENS, 2, 4096)
        and scales.shape == (TOKENS, 2, 32)
        and scales.stride() == (1, 128, 4)
    )

    def turned(x):
        pairs = torch.view_as_complex(x[..., 448:].float().unflatten(-1, (32, 2)).contiguous())
        turns = torch.polar(torch.ones_like(angles), angles)[positions, None]
        return torch.cat([x[..., :448].float(), torch.view_as_real(pairs * turns).flatten(-2)], -1)

    factors = (scales.contiguous().view(torch.uint8) - 127.0).exp2().view(TOKENS, 2, 16, 8, 1)
    out = (codes.float().view(TOKENS, 2, 16, 8, 32) * factors).transpose(2, 3).reshape(q.shape)
    assert codes.float().view(TOKENS, -1, 32).abs().amax(-1).min() >= 224
    for token, count in enumerate(counts):
        keys = rows[listed[token, 0, :count]].float()
        weights = torch.cat([turned(q)[token] @ keys.T * SCALE, sinks[:, None]], 1).softmax(1)[:, :-1]
        torch.testing.assert_close(turned(out)[token], weights @ keys, atol=0.1, rtol=0.07)
    with pytest.raises(ValueError, match="round_sf must be True"):
        mega.prefill(kv=rows[:, None], indices=listed, round_sf=False, **call)
