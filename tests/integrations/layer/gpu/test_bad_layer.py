"""Bad values that pass through a layer, a pool or a drop-in on their way to a kernel."""

import random

import pytest
import torch
from tests.integrations.layer.layer_oracle import PAGE_SIZE, heads_layer, ints, latent_layer
from tests.support.bad_values import SEEDS, Bands, above, below, outside, reports_of, same_bits

import attngen
from attngen.compat.flash_attn_interface import flash_attn_with_kvcache

PAGES, WIDTH, LENGTHS = 9, 3, [20, 37, 5]
SLOTS = WIDTH * PAGE_SIZE


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def table():
    return torch.arange(PAGES, dtype=torch.int32).view(-1, WIDTH)


def assert_contained(run, given, spoil, request, device):
    """`run(tensors)` gives an output and caches, whose pages are the requests' in order."""
    (expected, *expected_caches), reports = reports_of(lambda: run(Bands(device).place(given)))
    assert not reports
    spoil(given)
    bands = Bands(device)
    (out, *caches), reports = reports_of(lambda: run(bands.place(given)))
    assert reports and bands.hold()
    assert out[request].isnan().all()
    others = [other for other in range(len(LENGTHS)) if other != request]
    torch.testing.assert_close(out[others], expected[others], atol=2**-7, rtol=2**-7)  # the splits may move
    pages = table()[others].flatten().tolist()
    assert all(same_bits(a[pages], b[pages]) for a, b in zip(caches, expected_caches, strict=True))
    return reports


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["page_table", "kv_lens", "positions"])
@pytest.mark.parametrize("make", [heads_layer, latent_layer])
def test_a_layer(cuda, make, name, seed):
    rng, layer = random.Random(seed), make(cuda)
    request, data = rng.randrange(3), randn(*layer.new_pool(PAGES, PAGE_SIZE).data.shape)
    given = {"page_table": table(), "kv_lens": ints(LENGTHS, "cpu"), "positions": ints(LENGTHS, "cpu") - 1}
    given |= {"data": data, "qkv": randn(3, sum(layer.qkv_widths))}
    place, value = {
        "page_table": ((request, 0), outside(rng, 0, PAGES)),
        "kv_lens": (request, above(rng, SLOTS + 1)),
        "positions": (request, above(rng, len(layer.rope[0]))),
    }[name]

    def run(x):
        batch = attngen.Batch(x["page_table"], x["kv_lens"], positions=x["positions"])
        return layer(x["qkv"], batch, attngen.KVPool(x["data"])), x["data"]

    reports = assert_contained(run, given, lambda x: x[name].__setitem__(place, value), request, cuda)
    assert (name, request, value) in [(report.argument, report.request, report.value) for report in reports]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["page_table", "cache_seqlens", "cache_batch_idx", "cache_leftpad"])
@pytest.mark.parametrize("has_qv", [False, True])
def test_flash_attn_with_kvcache(cuda, has_qv, name, seed):
    rng, dim_v = random.Random(seed), 512 if has_qv else 64
    request = rng.randrange(3)
    given = {"q": randn(3, 1, 4, 64), "k": randn(3, 1, 1, 64), "v": randn(3, 1, 1, dim_v)}
    given |= {"k_cache": randn(PAGES, PAGE_SIZE, 1, 64), "v_cache": randn(PAGES, PAGE_SIZE, 1, dim_v)}
    given |= {"page_table": table(), "cache_seqlens": ints(LENGTHS, "cpu")}
    given |= {"cache_batch_idx": ints([0, 1, 2], "cpu"), "cache_leftpad": ints([1, 0, 2], "cpu")}
    given["qv"] = randn(3, 1, 4, dim_v) if has_qv else None
    place, value = {
        "page_table": ((request, 0), outside(rng, 0, PAGES)),
        "cache_seqlens": (request, above(rng, SLOTS)),
        "cache_batch_idx": (request, outside(rng, 0, 3)),
        "cache_leftpad": (request, below(rng)),
    }[name]

    def run(x):
        return flash_attn_with_kvcache(**x), x["k_cache"], x["v_cache"]

    reports = assert_contained(run, given, lambda x: x[name].__setitem__(place, value), request, cuda)
    assert {report.request for report in reports} == {request}


@pytest.mark.parametrize("length", [SLOTS, 2**31 - 1])
@pytest.mark.parametrize("paged", [False, True])
def test_flash_attn_with_kvcache_where_the_kernel_counts_the_new_keys(cuda, paged, length):
    cache = (PAGES, PAGE_SIZE, 1, 64) if paged else (3, SLOTS, 1, 64)
    given = {"q": randn(3, 1, 4, 64), "k": randn(3, 1, 1, 64), "v": randn(3, 1, 1, 64)}
    given |= {"k_cache": randn(*cache), "v_cache": randn(*cache), "cache_seqlens": ints(LENGTHS, "cpu")}
    given["page_table"] = table() if paged else None

    def run(x):
        out = flash_attn_with_kvcache(**x)
        return out, x["k_cache"].reshape(PAGES, -1), x["v_cache"].reshape(PAGES, -1)

    reports = assert_contained(run, given, lambda x: x["cache_seqlens"].__setitem__(1, length), 1, cuda)
    assert {(report.argument, report.request) for report in reports} == {("kv_lens", 1)}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", ["sources", "targets"])
def test_copy_pages(cuda, name, seed):
    bands, before = Bands(cuda), randn(5, 2, 2, 2, PAGE_SIZE, 64)
    pool, value = attngen.KVPool(bands.place(before)), above(random.Random(seed), 5)
    pages = {"sources": ints([0, 2, -1], "cpu"), "targets": ints([1, 3, 2**31 - 1], "cpu")}
    pages[name][1] = value
    _, reports = reports_of(lambda: pool.copy_pages(**bands.place(pages)))
    assert [(report.request, report.value) for report in reports] == [(1, value)]
    assert bands.hold() and same_bits(pool.data.cpu(), before[[0, 0, 2, 3, 4]])
