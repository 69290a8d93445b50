"""Layers with `shared_kv` or an indexer: padding, pools, stages and refusals."""

from dataclasses import replace

import pytest
import torch

import attngen
from attngen import AttentionLayer, Batch, BlockIndexer, Compressor, RowIndexer
from attngen._layer import block_choice

KINDS = "sliding", "compressed", "indexed", "blocks"
PAGE, PAGES = 16, 8


@pytest.fixture
def device():
    """gpu/test_sparse_layers.py runs the tests that take this on a GPU."""
    return torch.device("cpu")


def layer_of(kind, device="cpu"):
    common = {"norm_eps": 1e-6, "rope": attngen.rope.plain(64, PAGE * PAGES, device=device), "index": 1}
    if kind == "blocks":
        return AttentionLayer(heads=8, kv_heads=2, head_dim=128, indexer=BlockIndexer(128, 16, 2), **common)
    return AttentionLayer(
        heads=8,
        head_dim=512,
        shared_kv=True,
        kv_dtype=torch.uint8,
        rope_interleaved=True,
        window=(7, 0),
        compressor=None if kind == "sliding" else Compressor(4, kind == "indexed", rewind=1),
        indexer=RowIndexer(8, 128, 4) if kind == "indexed" else None,
        **common,
    )


def pool_of(layer, device="cpu"):
    room = {"compressed_pages": 4 * PAGES, "sequences": 4} if layer.compressor else {}
    return layer.new_pool(4 * PAGES, PAGE, layers=2, device=device, **room)


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def tables(sequences, device="cpu"):
    """Those of sequence -1 are junk."""
    pages = ints([[i * PAGES + j for j in range(PAGES)] for i in sequences], device)
    return {
        "page_table": pages,
        "compressed_page_table": pages.flip(1),
        "state_slots": ints(sequences, device),
    }


def inputs(layer, tokens, device="cpu"):
    generator = torch.Generator().manual_seed(tokens)
    return torch.randn(tokens, sum(layer.qkv_widths), generator=generator).to(device, layer.dtype)


def prompted(layer, device="cpu", first=50, second=39):
    """A pool in which sequences 0 and 1 have so many tokens."""
    pool, lengths = pool_of(layer, device), [first, second]
    batch = Batch.from_lengths(kv_lens=lengths, prompt_lens=lengths, **tables([0, 1], device))
    layer(inputs(layer, first + second, device), batch, pool)
    return pool


def mixed(device="cpu", **more):
    return Batch.from_lengths(
        kv_lens=[71, 41], prompt_lens=[21], generation_tokens=2, **tables([0, 1], device), **more
    )


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_padding_gives_zeros_and_changes_nothing(device, kind):
    layer = layer_of(kind, device)
    qkv = inputs(layer, 23, device)
    expected = layer(qkv, mixed(device), prompted(layer, device))
    padded = Batch(
        kv_lens=ints([71, 9999, 0, 41], device),
        cu_seqlens_q=ints([0, 21, 21], device),
        prompt_tokens=24,
        generation_tokens=2,
        **tables([0, -1, -1, 1], device),
    )
    junk = torch.full_like(qkv[:5], torch.nan)
    found = layer(torch.cat([qkv[:21], junk, qkv[21:]]), padded, prompted(layer, device))
    assert_close(torch.cat([found[:21], found[26:]]), expected)
    assert not found[21:26].any()
    attngen.check()


@pytest.mark.parametrize("kind", KINDS)
def test_the_stages_in_a_workspace_give_the_result_of_the_call(device, library_dir, kind):
    layer, batch = layer_of(kind, device), mixed(device)
    qkv, pool = inputs(layer, 23, device), prompted(layer, device)
    size, _ = layer.workspace_layout(qkv, batch, pool, sm=90 if device.type == "cpu" else None)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    given = qkv.clone()
    found = layer.attend(layer.preprocess(qkv, batch, pool, workspace=workspace), batch, workspace=workspace)
    assert_close(found, layer(qkv, batch, prompted(layer, device)))
    assert qkv.equal(given)


def test_blocks_are_the_same_if_their_scores_come_in_parts(device, monkeypatch):
    layer = layer_of("blocks", device)
    batch = Batch.from_lengths(kv_lens=[71, 70], prompt_lens=[21, 31], **tables([0, 1], device))
    qkv, pool = inputs(layer, 52, device), prompted(layer, device)
    whole = layer.preprocess(qkv, batch, pool).chosen
    monkeypatch.setattr(block_choice, "_BUDGET", 9 * 2 * PAGES * 4)
    assert layer.preprocess(qkv, batch, pool).chosen.equal(whole)


def test_copied_pages_have_their_index_keys():
    layer = layer_of("blocks")
    qkv, pool = inputs(layer, 1), prompted(layer)
    pool.copy_pages(torch.arange(PAGES), torch.arange(PAGES) + 2 * PAGES)
    first, copy = (layer(qkv, Batch(kv_lens=ints([51]), **tables([i])), pool) for i in (0, 2))
    assert first.equal(copy)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("sliding", {"window": None}, "shared_kv needs rope_interleaved, a window"),
        ("sliding", {"norm_eps": None}, "shared_kv needs norm_eps"),
        ("sliding", {"chunk_size": 8}, "chunk_size excludes shared_kv"),
        ("sliding", {"kv_dtype": torch.float8_e4m3fn}, "kv_dtype must be dtype with shared_kv"),
        ("sliding", {"indexer": RowIndexer(8, 128, 4)}, "indexer needs a compressor"),
        ("compressed", {"compressor": Compressor(0)}, "the compressor's ratio must be"),
        ("compressed", {"indexer": BlockIndexer(128, 16, 2)}, "indexer must be a RowIndexer"),
        ("blocks", {"compressor": Compressor(4)}, "compressor needs shared_kv"),
        ("blocks", {"indexer": BlockIndexer(128, 16, 0)}, "the indexer's topk must be"),
        ("blocks", {"causal": False}, "indexer needs norm_eps, rope and causal"),
    ],
)
def test_settings_are_refused_by_name(kind, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        replace(layer_of(kind), **changes)


def test_calls_are_refused_by_name_and_write_nothing():
    layer, plain = layer_of("indexed"), layer_of("compressed")
    qkv, pool = inputs(layer, 23), prompted(layer)
    before = [x.clone() for x in (pool.data, pool.compressed.data)]
    hasty = replace(layer, compressor=layer.compressor._replace(rewind=0))
    wrong_bias = replace(layer, indexer=layer.indexer._replace(gate_bias=torch.zeros(4, 8)))
    for message, call in {
        "rewind must cover the batch's 1 drafts": lambda: hasty(qkv, mixed(), pool),
        "needs the batch's compressed_page_table": lambda: layer(
            qkv, replace(mixed(), state_slots=None), pool
        ),
        "positions excludes shared_kv": lambda: layer(qkv, mixed(positions=ints([0] * 23)), pool),
        "must have compressed and states": lambda: layer(qkv, mixed(), replace(pool, states=None)),
        "pool.compressed must have index_keys": lambda: layer(qkv, mixed(), pool_of(plain)),
        "gate_bias": lambda: wrong_bias(qkv, mixed(), pool),
        "shared_kv excludes keep": lambda: layer(qkv, mixed(), pool, keep=ints([[[0]]])),
        "compressed_pages must be": lambda: layer.new_pool(4, PAGE),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert pool.data.equal(before[0]) and pool.compressed.data.equal(before[1])
