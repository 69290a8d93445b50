"""The packed caches of DeepSeek-V4 and V4.1, against encoders that take one group at a time."""

import math

import pytest
import torch
from tests.support.latent_batches import FP8, assert_accurate, attend, ints

import attngen
from attngen import mla
from attngen.compat import flash_mla

SCALE = 512**-0.5


def encoded_page(rows):
    values, trailers = [], []
    for row in rows.bfloat16():
        for group in row[:448].double().view(7, 64):
            exponent = math.ceil(math.log2(max(group.abs().max().item(), 1e-4) / 448))
            values += (group / 2**exponent).to(FP8).view(torch.uint8).tolist()
            trailers.append(127 + exponent)
        values += row[448:].contiguous().view(torch.uint8).tolist()
        trailers.append(0)
    return torch.tensor(values + trailers, dtype=torch.uint8)


def decoded_page(page):
    size = len(page) // 584
    values, trailers = page[: 576 * size].view(size, 576), page[576 * size :].view(size, 8)
    scales = (trailers[:, :7].double() - 127).exp2().repeat_interleave(64, 1)
    narrow, kept = values[:, :448].contiguous().view(FP8), values[:, 448:].contiguous().view(torch.bfloat16)
    return torch.cat([narrow.double() * scales, kept.double()], 1)


def padded_cache(pages, size):
    """As vLLM has it: pages lie a multiple of 576 bytes apart."""
    memory = torch.full((pages, -(-584 * size // 576) * 576), 255, dtype=torch.uint8)
    return memory[:, : 584 * size].view(pages, size, 1, 584)


def filled(pages, size):
    """A cache, and its real rows."""
    cache = padded_cache(pages, size)
    for page in cache:
        page.view(-1).copy_(encoded_page(torch.randn(size, 512)))
    return cache, torch.cat([decoded_page(page.flatten()) for page in cache])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("latent_dim", [512, 448])
def test_append_writes_the_documented_bytes(dtype, size, latent_dim):
    rows = torch.randn(2 * size, 8, 64) * torch.randint(-9, 9, (2 * size, 8, 1)).exp2()
    rows[0, :3] = torch.tensor([0, 448, 448.5])[:, None]
    rows, cache = rows.flatten(1).to(dtype), padded_cache(3, size)
    paged = cache, ints([[2, 0]]), ints([2 * size])
    mla.append(rows[None, :, :latent_dim], rows[None, :, latent_dim:] if latent_dim < 512 else None, *paged)
    pages = [encoded_page(part) for part in rows.split(size)]
    assert torch.equal(cache[[2, 0]].flatten(1), torch.stack(pages)) and (cache[1] == 255).all()
    assert torch.equal(mla.load(*paged, count=2 * size)[0].double(), torch.cat([*map(decoded_page, pages)]))


def test_a_window_and_compressed_rows_share_a_softmax():
    (window, recent), (pool, compressed) = filled(3, 4), filled(4, 2)
    q, sinks = torch.randn(1, 1, 8, 512).bfloat16(), torch.randn(8)
    slots, extra = ints([[[11, -1, 0, 5]]]), ints([[[7, 2]]])
    keys = torch.cat([recent[[11, 0, 5]], compressed[[7, 2]]])[:, None]
    exact, plain = (
        attend(x[0], y, y, SCALE, sinks=sinks)[0] for x, y in ((q.double(), keys), (q, keys.bfloat16()))
    )

    pools = {"extra_cache": pool, "extra_indices": extra}
    found = mla.sparse(q, window, slots, scale=SCALE, rope_dim=0, sinks=sinks, **pools)
    assert_accurate(found[0], exact, plain)
    pools = {"indices": slots, "extra_k_cache": pool, "extra_indices_in_kvcache": extra}
    call = q, window, None, None, 512, flash_mla.FlashMLASchedMeta()
    dropped_in, _ = flash_mla.flash_mla_with_kvcache(*call, is_fp8_kvcache=True, attn_sink=sinks, **pools)
    assert_accurate(dropped_in[0], exact, plain)


@pytest.mark.parametrize(
    ("view", "message"),
    [
        (lambda cache: cache.flatten(0, 1), "an axis of pages"),
        (lambda cache: cache[:, ::2], "must be contiguous"),
    ],
)
@pytest.mark.parametrize("is_planned", [False, True], ids=["cpu", "library"])
def test_a_view_that_parts_rows_from_their_exponents_is_refused(library_dir, view, message, is_planned):
    cache = view(torch.zeros(2, 4, 1, 584, dtype=torch.uint8))
    call, options = (torch.zeros(1, 8, 512).bfloat16(), cache, ints([[0]])), {"scale": SCALE, "rope_dim": 0}
    with pytest.raises(ValueError, match=message):
        attngen.explain(mla.sparse, *call, **options, sm=90) if is_planned else mla.sparse(*call, **options)


FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def fp8_row(row):
    """Its values' bytes, its scales' bytes, and what they stand for."""
    values, scales, real = [], [], []
    for group in row.double().view(16, 32):
        exponent = math.ceil(math.log2(max(group.abs().max().item(), 1e-4) / 448))
        codes = (group / 2**exponent).to(FP8)
        values += codes.view(torch.uint8).tolist()
        scales.append(127 + exponent)
        real += (codes.double() * 2**exponent).tolist()
    return values, scales, real


def fp4_row(row):
    nibbles, scales, real = [], [], []
    for group in row.double().view(32, 16).tolist():
        scale = torch.tensor(min(max(max(map(abs, group)) / 6, 2**-9), 448)).to(FP8)
        scales.append(scale.view(torch.uint8).item())
        for x in group:
            magnitude = abs(x) / scale.item()
            code = min(range(8), key=lambda code: (abs(FP4_VALUES[code] - magnitude), code % 2))
            nibbles.append(code + 8 * (math.copysign(1, x) < 0))
            real.append(math.copysign(FP4_VALUES[code] * scale.item(), x))
    return [low + 16 * high for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)], scales, real


def v41_cache(rows, size, scales_after):
    """Pages of two rows, and what those stand for."""
    encoded, stored = [(fp8_row if size == 528 else fp4_row)(row) for row in rows.bfloat16()], []
    for (values, scales, _), (next_values, next_scales, _) in zip(encoded[::2], encoded[1::2], strict=True):
        stored += (
            values + (scales + next_values if scales_after == "row" else next_values + scales) + next_scales
        )
    real = torch.tensor([row[2] for row in encoded], dtype=torch.float64)
    return torch.tensor(stored, dtype=torch.uint8).view(-1, 2, 1, size), real


@pytest.mark.parametrize("scales_after", ["row", "page"])
@pytest.mark.parametrize("size", [528, 288])
@pytest.mark.parametrize("latent_dim", [512, 448])
def test_append_writes_the_documented_bytes_of_v41(size, scales_after, latent_dim):
    rows = torch.randn(4, 32, 16) * torch.randint(-14, 14, (4, 32, 1)).exp2()
    rows[0, 0], rows[0, 2, :8] = 0, torch.tensor([6, 0.25, 0.75, -1.25, 1.75, 2.5, -3.5, 5])
    rows[0, 2, 8:], rows = 0, rows.view(1, 4, 512)
    expected, real = v41_cache(rows[0], size, scales_after)
    paged = torch.zeros_like(expected), ints([[0, 1]]), ints([4])
    k_pe = rows[..., latent_dim:] if latent_dim < 512 else None
    mla.append(rows[..., :latent_dim], k_pe, *paged, scales_after=scales_after)
    assert torch.equal(paged[0], expected)
    assert torch.equal(mla.load(*paged, count=4, scales_after=scales_after)[0].double(), real)


@pytest.mark.parametrize("scales_after", ["row", "page"])
def test_an_fp8_window_and_fp4_rows_share_a_softmax(scales_after):
    (window, recent), (pool, compressed) = (
        v41_cache(torch.randn(4, 512), n, scales_after) for n in (528, 288)
    )
    q, slots, extra = torch.randn(1, 1, 8, 512).bfloat16(), ints([[[3, 0]]]), ints([[[1, -1, 2]]])
    keys = torch.cat([recent[[3, 0]], compressed[[1, 2]]])[:, None]
    exact, plain = (attend(x[0], y, y, SCALE)[0] for x, y in ((q.double(), keys), (q, keys.bfloat16())))

    pools = {"extra_cache": pool, "extra_indices": extra, "scales_after": scales_after}
    assert_accurate(mla.sparse(q, window, slots, scale=SCALE, rope_dim=0, **pools)[0], exact, plain)
    pools = {
        "indices": slots,
        "extra_k_cache": pool,
        "extra_indices_in_kvcache": extra,
        "is_fp8_kvcache": True,
    }
    call = q, window, None, None, 512, flash_mla.FlashMLASchedMeta()
    assert_accurate(
        flash_mla.flash_mla_with_kvcache(*call, **pools, scales_after=scales_after)[0][0], exact, plain
    )
    with pytest.raises(ValueError, match="two layouts"):
        flash_mla.flash_mla_with_kvcache(*call, **pools)


@pytest.mark.parametrize(
    ("sizes", "scales_after", "message"),
    [
        ((528, 528), None, "two layouts"),
        ((584, 584), "row", "scales are after the page"),
        ((584, 288), "page", "share a call with no others"),
        ((528, 528), "rows", 'must be "row" or "page"'),
    ],
)
@pytest.mark.parametrize("is_planned", [False, True], ids=["cpu", "library"])
def test_a_layout_is_never_guessed(library_dir, sizes, scales_after, message, is_planned):
    cache, extra = (torch.zeros(2, 4, 1, size, dtype=torch.uint8) for size in sizes)
    call, options = (torch.zeros(1, 8, 512).bfloat16(), cache, ints([[0]])), {"scale": SCALE, "rope_dim": 0}
    options |= {"extra_cache": extra, "extra_indices": ints([[0]]), "scales_after": scales_after}
    with pytest.raises(ValueError, match=message):
        attngen.explain(mla.sparse, *call, **options, sm=90) if is_planned else mla.sparse(*call, **options)
